"""The engine process as an event loop sees it."""

import asyncio
import logging
from collections.abc import Callable

from latentserve.engine.workers.channel import Command, frame
from latentserve.engine.workers.engine_process import EngineProcess
from latentserve.errors import EngineError
from latentserve.protocol.control import EngineStats
from latentserve.protocol.request import CoreRequest, Update

logger = logging.getLogger("latentserve")

ENGINE_TIMEOUT = 120.0
_WATCH_INTERVAL = 0.25


class EngineConnection(asyncio.Protocol):
    def __init__(
        self, process: EngineProcess, on_updates: Callable[[list[Update]], None], on_end: Callable[[EngineError], None]
    ) -> None:
        """`on_end` is called when the engine fails or the connection is closed."""
        self.stats = EngineStats()
        self.failure: EngineError | None = None
        self.failed = asyncio.Event()
        self._process, self._on_updates, self._on_end = process, on_updates, on_end
        self._silence = 0.0
        self._closed = False

    async def connect(self, timeout: float = ENGINE_TIMEOUT) -> None:
        """The engine counts as hung once it has been silent for `timeout` seconds."""
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._process.channel)
        self._watchdog = loop.create_task(self._watch(timeout))

    def close(self) -> None:
        self._closed = True
        self._on_end(EngineError("The server is shutting down."))
        self._watchdog.cancel()
        self._transport.abort()

    def check(self) -> None:
        if self.failure is not None or self._closed:
            raise EngineError(str(self.failure or "The server is shutting down."))

    def add(self, requests: list[CoreRequest]) -> None:
        self._send(Command(add=requests))

    def abort(self, ids: list[int]) -> None:
        self._send(Command(abort=ids))

    async def reset_prefix_cache(self) -> None:
        """Commands are obeyed in order, so no later request can hit the old cache."""
        self.check()
        self._send(Command(reset_prefix_cache=True))

    def data_received(self, data: bytes) -> None:
        self._silence = 0.0
        for report in self._process.reader.feed(data):
            self._on_updates(report.updates)
            if report.stats is not None:
                self.stats = report.stats
            if report.failure is not None:
                self._fail(report.failure)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("The engine process has died.")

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
            self._on_end(self.failure)
            self._process.kill()
            self.failed.set()
