"""Reading text that is still arriving. Each method is a generator that yields when it needs more.

What a method passes on and returns depends on the text alone, never on how it was cut into pieces.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from latentserve.text.tokenizer.markers import partial_match_length

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_JSON_STRUCTURE = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)


class EndOfText(Exception):
    """The text ended first. What might have begun a marker is left in `Reader.text`."""


class Reader:
    def __init__(self) -> None:
        self.text = ""  # arrived and not yet read
        self.ended = False

    def until(self, markers: Sequence[str], sink: Sink | None = None) -> Reading[str]:
        """Passes on the text before the first of the markers, and returns that marker."""
        while not (found := [(start, marker) for marker in markers if (start := self.text.find(marker)) >= 0]):
            self._pass(len(self.text) - partial_match_length(self.text, markers), sink)
            yield from self._more()
        start, marker = min(found)
        self._pass(start, sink)
        self._pass(len(marker))
        return marker

    def collect(self, markers: Sequence[str]) -> Reading[tuple[str, str]]:
        """The text before the first of the markers, and that marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def skip(self, prefix: str) -> Reading[bool]:
        """Reads the prefix if it comes next."""
        while len(self.text) < len(prefix) and prefix.startswith(self.text) and not self.ended:
            yield
        found = self.text.startswith(prefix)
        self._pass(len(prefix) if found else 0)
        return found

    def spaces(self) -> Reading[str]:
        while not self.text.strip() and not self.ended:
            yield
        found = self.text[: len(self.text) - len(self.text.lstrip())]
        self._pass(len(found))
        return found

    def peek(self) -> Reading[str]:
        while not self.text:
            yield from self._more()
        return self.text[0]

    def json_container(self, sink: Sink) -> Reading[None]:
        """Passes on one object or array. Its strings may hold brackets and markers."""
        depth, in_string = 0, False
        while True:
            safe = len(self.text)
            for match in _JSON_STRUCTURE.finditer(self.text):
                if match[0] == "\\":  # what it escapes has not arrived
                    safe -= 1
                elif match[0] == '"':
                    in_string = not in_string
                elif not in_string and len(match[0]) == 1:
                    depth += 1 if match[0] in "{[" else -1
                    if depth <= 0:
                        self._pass(match.end(), sink)
                        return
            self._pass(safe, sink)
            yield from self._more()

    def _pass(self, length: int, sink: Sink | None = None) -> None:
        if length and sink:
            sink(self.text[:length])
        self.text = self.text[length:]

    def _more(self) -> Reading[None]:
        if self.ended:
            raise EndOfText
        yield
