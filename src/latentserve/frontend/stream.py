"""One request's choices, between the engine that advances them and the task that reads them."""

import asyncio
import time
from dataclasses import dataclass

from latentserve.frontend.choice import Choice
from latentserve.protocol.request import TokenLogprobs


@dataclass(slots=True)
class Progress:
    """What a choice has gained since it was last read. A copy, so that any thread can format it."""

    index: int
    first: bool
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: str | None
    stop_reason: int | str | None


class Generation:
    """A slow reader holds nobody up: it gets more at each read."""

    def __init__(self, choices: list[Choice], streamed: bool, arrived: float | None = None) -> None:
        self.choices = choices
        self.arrived = time.monotonic() if arrived is None else arrived
        self.unfinished = len(choices)
        self._streamed = streamed
        self._changed: set[int] = set()
        self._read: dict[int, tuple[int, int]] = {}  # by choice: how many tokens and pieces
        self._error: Exception | None = None
        self._ready = asyncio.Event()

    def advanced(self, index: int) -> None:
        self._changed.add(index)
        self.unfinished -= self.choices[index].finish_reason is not None
        if self._streamed or not self.unfinished:
            self._ready.set()

    def fail(self, error: Exception) -> None:
        if self.unfinished and self._error is None:
            self._error = error
            self._ready.set()

    async def read(self) -> list[Progress]:
        """Waits for news, or if not streamed for the end. Empty once everything has been read."""
        if self.unfinished:
            await self._ready.wait()
        if self._error is not None:
            raise self._error
        self._ready.clear()
        changed, self._changed = self._changed, set()
        return [self._progress(index) for index in sorted(changed)]

    def _progress(self, index: int) -> Progress:
        choice, first = self.choices[index], index not in self._read
        tokens, pieces = (0, 0) if first else self._read[index]
        self._read[index] = len(choice.token_ids), len(choice.pieces)
        text, token_ids, logprobs = "".join(choice.pieces[pieces:]), choice.token_ids[tokens:], choice.logprobs[tokens:]
        return Progress(index, first, text, token_ids, logprobs, choice.finish_reason, choice.stop_reason)
