"""CUDA graphs for steps of decode spans, whose kernels are too brief to be launched one by one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import to_device
from latentserve.runner.inputs import Shape, StepInputs
from latentserve.runner.recording import recording

_MOST_TOKENS = 1024


class Graph(NamedTuple):
    shape: Shape
    packed: Tensor  # its input
    hidden: Tensor  # its output, valid until any graph is replayed again
    graph: torch.cuda.CUDAGraph


class Loaded(NamedTuple):
    """A step whose inputs are on their way to the device."""

    inputs: StepInputs
    shape: Shape
    packed: Tensor
    graph: Graph | None

    def columns(self) -> list[Tensor]:
        """Each token's id, position and slot."""
        return [self.packed[section] for section in self.shape.sections()[:3]]


def load(inputs: StepInputs, graphs: list[Graph], device: torch.device, least_tokens: int = 0) -> Loaded:
    """Into the smallest graph that fits, if there is one."""
    tokens = max(inputs.shape.tokens, least_tokens)
    graph = None if inputs.prefill_spans else next((each for each in graphs if each.shape.tokens >= tokens), None)
    if graph is None:
        shape = inputs.shape if inputs.spans else Shape(1, 1)  # an idle replica still serves the others' experts
        return Loaded(inputs, shape, to_device(inputs.pack(shape), device), None)
    graph.packed.copy_(torch.from_numpy(inputs.pack(graph.shape)).pin_memory(), non_blocking=True)
    return Loaded(inputs, graph.shape, graph.packed, graph)


def graph_shapes(most_tokens: int, most_spans: int) -> list[Shape]:
    """Ascending. Few sizes do, because padding reads neither experts nor cache."""
    most_tokens = min(most_tokens, _MOST_TOKENS)
    sizes = [size for size in (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, *range(192, most_tokens, 64)) if size < most_tokens]
    return [Shape(size, min(size, most_spans)) for size in (*sizes, most_tokens)]


def padding(shape: Shape, device: torch.device) -> Tensor:
    """The packed inputs of a step without work."""
    return torch.from_numpy(StepInputs([]).pack(shape)).to(device)


def capture(shapes: list[Shape], forward: Callable[[Tensor, Shape], Tensor], device: torch.device) -> list[Graph]:
    graphs = []
    with recording() as begin:
        for shape in reversed(shapes):
            packed = padding(shape, device)
            forward(packed, shape)
            graph = begin()
            graphs.append(Graph(shape, packed, forward(packed, shape), graph))
            graph.capture_end()
    return graphs[::-1]
