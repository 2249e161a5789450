"""Ending a text that is still arriving at the first of its stop strings."""

from collections.abc import Sequence

from latentserve.text.tokenizer.markers import partial_match_length


class StopStrings:
    def __init__(self, strings: Sequence[str] = (), include: bool = False) -> None:
        self.found: str | None = None  # the one that ended the text
        self.active = True  # not until `min_tokens`
        self._strings = [string for string in strings if string]
        self._include = include
        self._held = ""  # may be the start of one

    def push(self, text: str) -> str:
        """The text that nothing later can take back."""
        if not self._strings or self.found is not None:
            return "" if self._strings else text
        text = self._held + text
        if self.active and (match := self._first(text)):
            end, start, self.found = match
            self._held = ""
            return text[: end if self._include else start]
        safe = len(text) - partial_match_length(text, self._strings)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """The text that was held back."""
        held, self._held = self._held, ""
        return held

    def _first(self, text: str) -> tuple[int, int, str] | None:
        """(end, start, string) of the match that ends first. One that ended in the held text came too early."""
        starts = [(text.find(string, max(0, len(self._held) - len(string) + 1)), string) for string in self._strings]
        return min(((start + len(string), start, string) for start, string in starts if start >= 0), default=None)
