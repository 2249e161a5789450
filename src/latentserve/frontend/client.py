"""The requests that a server has in the engine process."""

import time
from dataclasses import dataclass
from typing import Protocol

from latentserve.engine.workers.engine_process import EngineProcess
from latentserve.errors import EngineError, RequestError
from latentserve.frontend.choice import Choice
from latentserve.frontend.stream import Generation
from latentserve.protocol.request import Update


@dataclass(slots=True)
class Flight:
    """A choice that the core is working on. Times are those of `time.monotonic`."""

    generation: Generation
    index: int
    choice: Choice
    first_token_at: float | None = None
    last_token_at: float | None = None


class Observer(Protocol):
    def tokens(self, flight: Flight, count: int, now: float) -> None:
        """Called before the flight's times are updated."""

    def finished(self, flight: Flight, reason: str, now: float) -> None: ...


class AsyncEngine:
    """Updates become text as they arrive, so a stop string ends its sequence however slow the reader is."""

    def __init__(self, process: EngineProcess, observer: Observer | None = None) -> None:
        self.connection = process
        process.subscribe(self._take, self.fail_requests)
        self._observer = observer
        self._flights: dict[int, Flight] = {}

    @property
    def num_sequences(self) -> int:
        return len(self._flights)

    def submit(self, generation: Generation) -> None:
        """The caller aborts the generation when it stops reading, for whatever reason."""
        self.connection.check()
        for index, choice in enumerate(generation.choices):
            self._flights[choice.request.id] = Flight(generation, index, choice)
        self.connection.add([choice.request for choice in generation.choices])

    def abort(self, generation: Generation, error: Exception | None = None) -> None:
        if not generation.unfinished:
            return
        generation.fail(error or RequestError("The request was cancelled."))
        if ids := [choice.request.id for choice in generation.choices if choice.request.id in self._flights]:
            for sequence_id in ids:
                self._land(sequence_id, "abort" if error is None else "error")
            self.connection.abort(ids)

    def fail_requests(self, error: EngineError) -> None:
        for generation in {flight.generation for flight in self._flights.values()}:
            self.abort(generation, EngineError(str(error)))

    def _take(self, updates: list[Update]) -> None:
        now = time.monotonic()
        for update in updates:
            if (flight := self._flights.get(update.id)) is not None:  # else aborted while this was on its way
                self._advance(flight, update, now)

    def _advance(self, flight: Flight, update: Update, now: float) -> None:
        choice = flight.choice
        before = len(choice.token_ids)
        try:
            choice.advance(update)
        except Exception as error:  # the other requests in this report go on
            self.abort(flight.generation, error)
            return
        if self._observer is not None:
            self._observer.tokens(flight, len(choice.token_ids) - before, now)
        flight.first_token_at, flight.last_token_at = flight.first_token_at or now, now
        if choice.finish_reason is not None:
            self._land(update.id, choice.finish_reason)
            if update.finish_reason is None:
                self.connection.abort([update.id])
        flight.generation.advanced(flight.index)

    def _land(self, sequence_id: int, reason: str) -> None:
        flight = self._flights.pop(sequence_id)
        if self._observer is not None:
            self._observer.finished(flight, reason, time.monotonic())
