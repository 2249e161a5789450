"""Recording CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def recording() -> Iterator[Callable[[], torch.cuda.CUDAGraph]]:
    """Gives a function that begins a graph. The graphs share a memory pool: record the largest first.

    Run the work once beforehand: libraries set themselves up on first use, which cannot be captured.
    """
    pool = torch.cuda.graph_pool_handle()

    def begin() -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        return graph

    torch.cuda.synchronize()
    gc.collect()
    gc.disable()  # collecting an earlier engine's graphs in the middle of a capture would break it
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield begin
    finally:
        gc.enable()
    torch.cuda.synchronize()
