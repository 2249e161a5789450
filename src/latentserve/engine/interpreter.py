"""Settings of the Python interpreter that runs the engine: its log format, its signals and its cycle collector."""

import gc
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

LOG_FORMAT, LOG_TIME_FORMAT = "%(levelname)s %(asctime)s %(message)s", "%m-%d %H:%M:%S"
_THRESHOLD = 20_000  # objects: more than the steps in flight hold


def show_logs() -> None:
    """For the commands. `LLM` leaves logging to the program that uses it."""
    logger = logging.getLogger("latentserve")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(LOG_FORMAT, LOG_TIME_FORMAT))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


def exit_on_sigterm() -> None:
    """Stopping a service that is still starting is no failure. Raising ends the processes that it has started."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


@contextmanager
def rare_collections() -> Iterator[None]:
    """A step makes no cycles, but in a large batch it makes enough objects to set off the collector.

    Those of the step in flight survive, so full collections follow, and each walks over every waiting prompt.
    """
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _THRESHOLD), *before[1:])  # 0 means off
    try:
        yield
    finally:
        gc.set_threshold(*before)
