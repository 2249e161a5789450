"""Keeping Python's cycle collector out of the step loop."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 20_000  # objects: more than the steps in flight hold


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
