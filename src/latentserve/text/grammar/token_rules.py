"""The parts of a constraint that count or ban tokens, which no grammar over text can. Masks are uint32 words."""

import copy
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from latentserve.text.grammar.constraint import ThinkingBudget

_PARTIAL_CHARACTER = re.compile(rb"([\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")
_TAIL_BYTES = 64  # more than any marker has


def has_bit(words: np.ndarray, token: int) -> bool:
    return bool(int(words[token // 32]) >> token % 32 & 1)


def set_bit(words: np.ndarray, token: int, value: bool) -> None:
    words[token // 32] = int(words[token // 32]) & ~(1 << token % 32) | value << token % 32


class Bans:
    """`allowed_token_ids` and `bad_words`."""

    def __init__(self, allowed: Sequence[int] | None, bad_words: Iterable[Sequence[int]], vocab_size: int) -> None:
        self._banned_after: dict[tuple[int, ...], list[int]] = {}
        for *start, last in bad_words:
            self._banned_after.setdefault(tuple(start), []).append(last)
        flags = np.full(-(-vocab_size // 32) * 32, allowed is None)
        flags[list(allowed or ())] = True
        flags[self._banned_after.pop((), [])] = False
        self._always = np.packbits(flags, bitorder="little").view(np.uint32)
        self._lengths = {len(start) for start in self._banned_after}

    def apply(self, words: np.ndarray, output: list[int]) -> bool:
        """False, with nothing changed, if no token would be left."""
        left = words & self._always
        for length in self._lengths:
            for token in self._banned_after.get(tuple(output[-length:]), ()):
                set_bit(left, token, False)
        if left.any():
            words[:] = left
        return bool(left.any())


class _Place(NamedTuple):
    phase: str  # "before", "reasoning" or "after"
    tail: bytes = b""  # of the output
    spent: int = 0  # tokens of reasoning
    closed: int = 0  # tokens of the closing that the output ends with


class Budget:
    """Closes the reasoning when its tokens are spent."""

    def __init__(self, budget: ThinkingBudget, token_bytes: Callable[[int], bytes]) -> None:
        self._budget = budget
        self._token_bytes = token_bytes
        self._ends = [end.encode() for end in budget.ends]
        self._places = [_Place("reasoning" if budget.is_open else "before")]  # at the start, and after each token

    def copy(self) -> "Budget":
        twin = copy.copy(self)
        twin._places = list(self._places)
        return twin

    def forced(self) -> int | None:
        """The token that must come next. A character that is under way is finished first."""
        phase, tail, spent, closed = self._places[-1]
        if phase != "reasoning" or spent < self._budget.tokens or closed == len(self._budget.closing):
            return None
        # Three more bytes end any character, unless each token begins another.
        waits = _PARTIAL_CHARACTER.search(tail) and spent < self._budget.tokens + 16
        return None if waits else self._budget.closing[closed]

    def accept(self, token: int) -> None:
        place, piece, closing = self._places[-1], self._token_bytes(token), self._budget.closing
        if self._budget.element_ids and token not in self._budget.element_ids:
            piece = piece.replace(b"|", b" ")  # a marker that is spelled out ends nothing
        text = place.tail + piece
        if place.phase == "before":
            opening = self._budget.opening.encode()
            phase = "reasoning" if text.startswith(opening) else "before" if opening.startswith(text) else "after"
            place = place._replace(phase=phase, tail=text)
        elif place.phase == "reasoning":
            phase = "after" if any(end in text for end in self._ends) else "reasoning"
            # The budget may run out while the model is in the middle of its own closing.
            closed = place.closed + 1 if token in closing[place.closed : place.closed + 1] else int(token == closing[0])
            place = place._replace(phase=phase, tail=text[-_TAIL_BYTES:], spent=place.spent + 1, closed=closed)
        self._places.append(place)

    def rollback(self, count: int) -> None:
        del self._places[len(self._places) - count :]
