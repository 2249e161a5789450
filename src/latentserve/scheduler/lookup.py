"""Drafts from the sequence itself: what followed its last few tokens before."""

from itertools import cycle, islice


class Lookup:
    """The tokens are kept as characters, so that `str.rfind` does the search."""

    def __init__(self, tokens: list[int], shortest: int, longest: int) -> None:
        self._tokens = tokens  # grows
        self._lengths = range(shortest, longest + 1)
        self._text = ""

    def guess(self, count: int) -> list[int]:
        """What followed the latest of the longest matches, repeated if it runs into the end; or nothing."""
        self._text = text = self._text + "".join([chr(token & 0xFFFFF) for token in self._tokens[len(self._text) :]])
        end, found = len(text) - 1, False
        for length in self._lengths:
            start = text.rfind(text[-length:], 0, end)  # a longer match ends no later than a shorter one
            if start < 0:
                break
            end, found = start + length, True
        return list(islice(cycle(self._tokens[end : end + count]), count)) if found else []
