"""CUDA graphs for steps of short spans, whose kernels are too brief to be launched one by one."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.runner.inputs import Shape, StepInputs

_MOST_TOKENS = 1024


class Graph(NamedTuple):
    shape: Shape
    packed: Tensor  # its input
    hidden: Tensor  # its output, valid until any graph is replayed again
    graph: torch.cuda.CUDAGraph


def graph_shapes(most_tokens: int, most_spans: int) -> list[Shape]:
    """Ascending. Few sizes do, because padding reads neither experts nor cache."""
    most_tokens = min(most_tokens, _MOST_TOKENS)
    sizes = [size for size in (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, *range(192, most_tokens, 64)) if size < most_tokens]
    return [Shape(size, min(size, most_spans)) for size in (*sizes, most_tokens)]


def capture(shapes: list[Shape], forward: Callable[[Tensor, Shape], Tensor], device: torch.device) -> list[Graph]:
    """The graphs share one memory pool, which the largest sizes first."""
    graphs, pool, stream = [], torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    torch.cuda.synchronize()
    gc.collect()
    gc.disable()  # collecting an earlier engine's graphs in the middle of a capture would break it
    try:
        with torch.cuda.stream(stream):
            for shape in reversed(shapes):
                packed = torch.from_numpy(StepInputs([]).pack(shape)).to(device)
                forward(packed, shape)  # libraries set themselves up on first use, which cannot be captured
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                hidden = forward(packed, shape)
                graph.capture_end()
                graphs.append(Graph(shape, packed, hidden, graph))
    finally:
        gc.enable()
    torch.cuda.synchronize()
    return graphs[::-1]
