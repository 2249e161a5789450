"""The engine process as an event loop sees it."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Protocol

from latentserve.engine.choice import Choice
from latentserve.engine.generation import Generation
from latentserve.engine.process import EngineProcess
from latentserve.engine.wire import Command, frame
from latentserve.errors import EngineError, RequestError
from latentserve.messages import EngineStats, Update

logger = logging.getLogger("latentserve")

ENGINE_TIMEOUT = 120.0
_WATCH_INTERVAL = 0.25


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


class AsyncEngine(asyncio.Protocol):
    """Updates become text as they arrive, so a stop string ends its sequence however slow the reader is."""

    def __init__(self, process: EngineProcess, observer: Observer | None = None) -> None:
        self.stats = EngineStats()
        self.failure: EngineError | None = None
        self.failed = asyncio.Event()
        self._process = process
        self._observer = observer
        self._flights: dict[int, Flight] = {}
        self._silence = 0.0
        self._closed = False

    async def connect(self, timeout: float = ENGINE_TIMEOUT) -> None:
        """The engine counts as hung once it has been silent for `timeout` seconds."""
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._process.channel)
        self._watchdog = loop.create_task(self._watch(timeout))

    def close(self) -> None:
        self._closed = True
        self.fail_requests(EngineError("The server is shutting down."))
        self._watchdog.cancel()
        self._transport.abort()

    @property
    def num_sequences(self) -> int:
        return len(self._flights)

    def check(self) -> None:
        if self.failure is not None or self._closed:
            raise EngineError(str(self.failure or "The server is shutting down."))

    def submit(self, generation: Generation) -> None:
        """The caller aborts the generation when it stops reading, for whatever reason."""
        self.check()
        for index, choice in enumerate(generation.choices):
            self._flights[choice.request.id] = Flight(generation, index, choice)
        self._send(Command(add=[choice.request for choice in generation.choices]))

    def abort(self, generation: Generation, error: Exception | None = None) -> None:
        if not generation.unfinished:
            return
        generation.fail(error or RequestError("The request was cancelled."))
        if ids := [choice.request.id for choice in generation.choices if choice.request.id in self._flights]:
            for sequence_id in ids:
                self._land(sequence_id, "abort" if error is None else "error")
            self._send(Command(abort=ids))

    def fail_requests(self, error: EngineError) -> None:
        for generation in {flight.generation for flight in self._flights.values()}:
            self.abort(generation, EngineError(str(error)))

    def reset_prefix_cache(self) -> None:
        """Commands are obeyed in order, so no later request can hit the old cache."""
        self.check()
        self._send(Command(reset_prefix_cache=True))

    def data_received(self, data: bytes) -> None:
        self._silence, now = 0.0, time.monotonic()
        for report in self._process.reader.feed(data):
            for update in report.updates:
                if (flight := self._flights.get(update.id)) is not None:  # else aborted while this was on its way
                    self._advance(flight, update, now)
            if report.stats is not None:
                self.stats = report.stats
            if report.failure is not None:
                self._fail(report.failure)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("The engine process has died.")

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
                self._send(Command(abort=[update.id]))
        flight.generation.advanced(flight.index)

    def _land(self, sequence_id: int, reason: str) -> None:
        flight = self._flights.pop(sequence_id)
        if self._observer is not None:
            self._observer.finished(flight, reason, time.monotonic())

    def _send(self, command: Command) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(command))

    async def _watch(self, timeout: float) -> None:
        # Counted in ticks, not by the clock: a suspended machine or a stalled server is not a hung engine.
        while self._silence < timeout:
            await asyncio.sleep(_WATCH_INTERVAL)
            self._silence += _WATCH_INTERVAL
        self._fail(f"The engine has been silent for {timeout:g} s. If a step takes that long, raise --engine-timeout.")

    def _fail(self, message: str) -> None:
        if self.failure is None and not self._closed:
            logger.error(message)
            self.failure = EngineError(message)
            self.fail_requests(self.failure)
            self._process.kill()
            self.failed.set()
