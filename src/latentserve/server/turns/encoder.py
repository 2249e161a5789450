"""The event stream as blocks that open, grow and close, one at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.json import encode

from latentserve.frontend.events import CallArguments, CallStart, Event, Finish, Reasoning, Text, Usage
from latentserve.server.service import Failure, Json

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    name: str  # of the tool
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockEncoder(ABC):
    """For a request with one choice. A whole reply takes the same steps as a stream, so the two cannot differ."""

    def __init__(self, streams: bool) -> None:
        self.usage = Usage(0, 0, 0, 0)
        self.finish: Finish | None = None
        self._streams = streams
        self._frames: list[bytes] = []
        self._block: Block | None = None
        self._count = 0
        self._begun = False

    def whole(self, events: list[Event]) -> Json:
        self._take(events)
        return self.conclude()

    def stream(self, events: list[Event]) -> bytes:
        self._take(events)
        return self._flush()

    def end(self, failure: Failure | None) -> bytes:
        if failure is None:
            self.conclude()
        else:
            self.fail(failure, self._begun)
        return self._flush()

    def emit(self, kind: str, /, **fields: Any) -> None:
        if self._streams:
            self._frames.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields})))

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def open(self, block: Block) -> None: ...

    @abstractmethod
    def grow(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def close(self, block: Block, is_cut: bool) -> None: ...

    @abstractmethod
    def conclude(self) -> Json:
        """Emits the last events, and returns the whole reply."""

    @abstractmethod
    def fail(self, failure: Failure, has_begun: bool) -> None: ...

    def _flush(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def _take(self, events: list[Event]) -> None:
        if not self._begun:
            self.usage, self._begun = next(event for event in events if isinstance(event, Usage)), True
            self.begin()
        for event in events:
            match event:
                case Text():
                    self._add("text", event.text)
                case Reasoning():
                    self._add("reasoning", event.text)
                case CallArguments():
                    self._add("call", event.arguments)
                case CallStart():
                    self._open("call", event.name)
                    self._add("call", event.arguments)
                case Usage():
                    self.usage = event
                case Finish():
                    self.finish = event
                    if self._block:
                        self.close(self._block, event.reason == "length")

    def _open(self, kind: Kind, name: str = "") -> Block:
        if self._block:
            self.close(self._block, False)
        self._block = Block(self._count, kind, name)
        self._count += 1
        self.open(self._block)
        return self._block

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            block = self._block if self._block and self._block.kind == kind else self._open(kind)
            block.pieces.append(text)
            self.grow(block, text)
