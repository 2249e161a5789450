"""Requests on their way in: from the first byte of a body until it has been prepared."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import Request

from latentserve.errors import EngineError

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20  # of all bodies together
STALL_SECONDS = 20.0  # without a byte of the body
UPLOAD_SECONDS = 300.0
_TRIFLE_BYTES = 64 << 10  # uvicorn holds as much for any connection
_CLOSE = {"Connection": "close"}  # the rest of the body is not waited for


@dataclass(eq=False)
class _Arrival:
    limit: asyncio.Timeout
    heard_at: float | None  # None once the body is whole
    size: int = 0
    error: Exception | None = None


class Intake:
    """When bodies fill their share of memory, the upload that has been silent longest gives way to the others."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._arrivals: set[_Arrival] = set()
        self._refusal: str | None = None

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """The body counts as held until the block ends, and `fail` interrupts the block."""
        if self._refusal is not None:
            raise EngineError(self._refusal)
        arrival = _Arrival(asyncio.timeout(STALL_SECONDS), time.monotonic())
        try:
            async with arrival.limit:
                self._arrivals.add(arrival)
                yield await self._read(request, arrival)
            if arrival.error:  # the block ended just before its interruption
                raise arrival.error
        except TimeoutError:
            message = f"The body stopped for {STALL_SECONDS:g} s, or took over {UPLOAD_SECONDS:g} s. Send it again."
            raise arrival.error or HTTPException(408, message, _CLOSE) from None
        finally:
            self._release(arrival)

    def fail(self, error: EngineError, only_uploads: bool = False) -> None:
        """Later requests are refused too."""
        self._refusal = str(error)
        for arrival in [each for each in self._arrivals if each.heard_at is not None or not only_uploads]:
            self._end(arrival, EngineError(self._refusal))

    async def _read(self, request: Request, arrival: _Arrival) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        chunks, loop = [], asyncio.get_running_loop()
        deadline = loop.time() + UPLOAD_SECONDS
        try:
            async for chunk in request.stream():
                if arrival.error:
                    raise arrival.error
                chunks.append(chunk)
                arrival.size, arrival.heard_at = arrival.size + len(chunk), time.monotonic()
                self.held_bytes += len(chunk)
                _check_size(arrival.size)
                arrival.limit.reschedule(min(loop.time() + STALL_SECONDS, deadline))
                self._make_room()
            if arrival.error:
                raise arrival.error
            arrival.heard_at = None
            arrival.limit.reschedule(None)
            return b"".join(chunks)
        finally:
            chunks.clear()  # or an error's traceback would keep them until the next full collection

    def _make_room(self) -> None:
        while self.held_bytes > MAX_HELD_BYTES:
            uploads = [each for each in self._arrivals if each.heard_at is not None and each.size > _TRIFLE_BYTES]
            if not uploads:
                return
            message = f"The server holds over {MAX_HELD_BYTES >> 20} MiB of request bodies. Try again later."
            stalest = min(uploads, key=lambda each: each.heard_at or 0)
            self._end(stalest, HTTPException(429, message, {"Retry-After": "1"}))

    def _end(self, arrival: _Arrival, error: Exception) -> None:
        self._release(arrival)
        arrival.error = error
        if not arrival.limit.expired():
            arrival.limit.reschedule(0)

    def _release(self, arrival: _Arrival) -> None:
        if arrival in self._arrivals:
            self._arrivals.remove(arrival)
            self.held_bytes -= arrival.size


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at a time.")
