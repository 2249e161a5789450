"""Threads for the work that grows with a request's size."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


class Lanes:
    """Work waits only behind work of its own size.

    A lane has few threads, because each one that runs Python lengthens the event loop's every wait for the GIL.
    """

    def __init__(self, name: str, threads_by_size: dict[int, int]) -> None:
        """Each key is the largest size that its lane takes, in rising order. One more thread takes the rest."""
        counts = threads_by_size | {sys.maxsize: 1}
        self._lanes = {size: ThreadPoolExecutor(count, name) for size, count in counts.items()}

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        lane = next(lane for largest, lane in self._lanes.items() if size <= largest)
        return await asyncio.wrap_future(lane.submit(work))

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.shutdown(wait=False, cancel_futures=True)
