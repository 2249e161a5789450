"""The requests that a server has in the engine process."""

import time
from dataclasses import dataclass

from latentserve.engine.process import EngineProcess
from latentserve.errors import EngineError, RequestError
from latentserve.frontend.generation import Choice, Generation
from latentserve.protocol.request import Update


@dataclass
class TokenLimit:
    """On the output of all a generation's choices together. Past it, the generation fails."""

    remaining: int
    error: RequestError


class Observer:
    def started(self, generation: Generation) -> None: ...

    def tokens(self, generation: Generation, choice: Choice, count: int, now: float) -> None:
        """A step has added `count` tokens to the choice."""

    def finished(self, generation: Generation, choice: Choice, reason: str, now: float) -> None: ...


class AsyncEngine:
    """Updates become text as they arrive, so a stop string ends its sequence however slow the reader is."""

    def __init__(self, process: EngineProcess, *observers: Observer) -> None:
        self.connection = process
        process.subscribe(self._take, self.fail_requests)
        self._observers = observers
        self._running: dict[int, tuple[Generation, int]] = {}  # by sequence id: its generation and choice
        self._limits: dict[Generation, TokenLimit] = {}

    @property
    def num_sequences(self) -> int:
        return len(self._running)

    def submit(self, generation: Generation, limit: TokenLimit | None = None) -> None:
        """The caller aborts the generation when it stops reading, for whatever reason."""
        self.connection.check()
        if limit is not None:
            self._limits[generation] = limit
        for index, choice in enumerate(generation.choices):
            self._running[choice.request.id] = generation, index
        self.connection.add([choice.request for choice in generation.choices])
        for observer in self._observers:
            observer.started(generation)

    def abort(self, generation: Generation, error: Exception | None = None) -> None:
        self._limits.pop(generation, None)
        if not generation.unfinished:
            return
        generation.fail(error or RequestError("The request was cancelled."))
        if ids := [choice.request.id for choice in generation.choices if choice.request.id in self._running]:
            for sequence_id in ids:
                self._retire(sequence_id, "abort" if error is None else "error")
            self.connection.abort(ids)

    def fail_requests(self, error: EngineError) -> None:
        for generation in {generation for generation, _ in self._running.values()}:
            self.abort(generation, EngineError(str(error)))

    def _take(self, updates: list[Update]) -> None:
        now = time.monotonic()
        for update in updates:
            if update.id not in self._running:  # aborted while this was on its way
                continue
            generation, index = self._running[update.id]
            choice = generation.choices[index]
            before = len(choice.token_ids)
            try:
                if self._limits and (limit := self._limits.get(generation)):
                    limit.remaining -= len(update.token_ids)
                    if limit.remaining < 0:
                        raise limit.error
                generation.advance(index, update)
            except Exception as error:  # the other requests in this report go on
                self.abort(generation, error)
                continue
            for observer in self._observers:
                observer.tokens(generation, choice, len(choice.token_ids) - before, now)
            if choice.finish_reason is not None:
                self._retire(update.id, choice.finish_reason)
                if update.finish_reason is None:
                    self.connection.abort([update.id])

    def _retire(self, sequence_id: int, reason: str) -> None:
        generation, index = self._running.pop(sequence_id)
        for observer in self._observers:
            observer.finished(generation, generation.choices[index], reason, time.monotonic())
