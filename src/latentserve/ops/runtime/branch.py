"""A second branch in decode graphs. Their kernels are too small to fill the GPU, so independent ones can overlap."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch


@dataclass
class _Branch:
    stream: torch.cuda.Stream
    is_open: bool = False


_branch: ContextVar[_Branch | None] = ContextVar("branch", default=None)


@contextmanager
def branching(stream: torch.cuda.Stream) -> Iterator[None]:
    """Outside this block, `aside` and `rejoin` do nothing."""
    token = _branch.set(_Branch(stream))
    try:
        yield
    finally:
        _branch.reset(token)


@contextmanager
def aside() -> Iterator[None]:
    """Launch on the branch, which sees its own results and those from before its first `aside`.

    Until `rejoin`, keep alive what it reads, and leave alone what it writes. It must hold no collective.
    """
    if (branch := _branch.get()) is None:
        yield
        return
    if not branch.is_open:
        branch.stream.wait_stream(torch.cuda.current_stream())
        branch.is_open = True
    with torch.cuda.stream(branch.stream):
        yield


def rejoin() -> None:
    """What is launched from here on sees the branch's results."""
    if (branch := _branch.get()) is not None and branch.is_open:
        torch.cuda.current_stream().wait_stream(branch.stream)
        branch.is_open = False
