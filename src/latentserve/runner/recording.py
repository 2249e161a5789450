"""Recording CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Record = Callable[[Callable[[], Tensor]], tuple[Tensor, torch.cuda.CUDAGraph]]


@contextmanager
def recording() -> Iterator[Record]:
    """Gives a function that records one piece of work. The graphs share a memory pool: record the largest first."""
    pool = torch.cuda.graph_pool_handle()

    def record(work: Callable[[], Tensor]) -> tuple[Tensor, torch.cuda.CUDAGraph]:
        work()  # libraries set themselves up on first use, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        out = work()
        graph.capture_end()
        return out, graph

    torch.cuda.synchronize()
    gc.collect()
    gc.disable()  # collecting an earlier engine's graphs in the middle of a capture would break it
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield record
    finally:
        gc.enable()
    torch.cuda.synchronize()
