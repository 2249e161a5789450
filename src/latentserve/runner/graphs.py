"""CUDA graphs for steps of decode spans, whose kernels are too brief to be launched one by one."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.batch import cut_graph
from latentserve.ops.runtime.branch import branching
from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.sampling.acceptance import Frontier, resume
from latentserve.runner.inputs import SampleRows, Shape, StepInputs

_MOST_TOKENS = 1024
_FEWEST_BRANCHING = 3  # the GEMVs of fewer tokens overlap by PDL, which a branch would interrupt

Forward = Callable[[Tensor, Shape], Tensor]  # from packed inputs to hidden states


class Pieces:
    """A step's graph. It is in one piece, unless a layer has cut it with `Batch.on_host`."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], None]] = []

    def capture(self, begin: Callable[[], torch.cuda.CUDAGraph], forward: Callable[[], Tensor]) -> Tensor:
        piece = begin()

        def cut(work: Callable[[], None]) -> None:
            nonlocal piece
            piece.capture_end()
            self._calls += [piece.replay, work]
            piece = begin()

        token = cut_graph.set(cut)
        try:
            hidden = forward()
        finally:
            cut_graph.reset(token)
        piece.capture_end()
        self._calls.append(piece.replay)
        return hidden

    def replay(self) -> None:
        for call in self._calls:
            call()


class Graph(NamedTuple):
    shape: Shape
    packed: Tensor  # its input
    hidden: Tensor  # its output, valid until any graph is replayed again
    graph: Pieces


class LoadedStep(NamedTuple):
    """A step whose inputs are on their way to the device."""

    inputs: StepInputs
    shape: Shape
    packed: Tensor
    graph: Graph | None

    def columns(self) -> list[Tensor]:
        """Each token's id, position and slot."""
        return [self.packed[section] for section in self.shape.sections()[:3]]

    def resume(self, frontier: Frontier, lookahead: int) -> None:
        """Correct the spans that were planned before it was known how many drafts their sequences accept."""
        token_ids, positions, _ = self.columns()
        resume(token_ids, positions, self.packed[self.shape.sections()[3]].view(-1, 4), frontier, lookahead)

    def last_rows(self) -> SampleRows:
        """The last row of each span that samples."""
        work = self.inputs.sampled_work
        rows, slots, positions = (self.packed[section][: len(work)] for section in self.shape.sections()[4:])
        return SampleRows(work, rows, slots, positions)

    def verified_rows(self) -> SampleRows:
        """With speculation: also the row before each draft. Their positions are known only on the device."""
        rows: list[int] = []
        owners, runs = [], []
        for work, span in zip(self.inputs.work, self.inputs.spans, strict=True):
            if work.samples:
                end, count = span.row + span.length, 1 + work.drafts
                runs.append((work.slot, len(rows), count, end - count))
                rows += range(end - count, end)
                owners += [work] * count
        index = to_device(rows, self.packed.device)
        token_ids, positions, slots = (column.index_select(0, index) for column in self.columns())
        return SampleRows(owners, index, slots, positions, token_ids, runs)


def load(inputs: StepInputs, graphs: list[Graph], device: torch.device) -> LoadedStep:
    """Into the smallest graph that fits it and its peers, if there is one."""
    tokens = max(inputs.peer_tokens, default=inputs.shape.tokens)
    graph = None if inputs.prefill_spans else next((each for each in graphs if each.shape.tokens >= tokens), None)
    if graph is None:
        shape = inputs.shape if inputs.spans else Shape(1, 1)  # an idle replica still serves the others' experts
        return LoadedStep(inputs, shape, to_device(inputs.pack(shape), device), None)
    graph.packed.copy_(torch.from_numpy(inputs.pack(graph.shape)).pin_memory(), non_blocking=True)
    return LoadedStep(inputs, graph.shape, graph.packed, graph)


def graph_shapes(most_tokens: int, most_spans: int) -> list[Shape]:
    """Ascending. Few sizes do, because padding reads neither experts nor cache."""
    most_tokens = min(most_tokens, _MOST_TOKENS)
    sizes = [size for size in (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, *range(192, most_tokens, 64)) if size < most_tokens]
    return [Shape(size, min(size, most_spans)) for size in (*sizes, most_tokens)]


def padding(shape: Shape, device: torch.device) -> Tensor:
    """The packed inputs of a step without work."""
    return torch.from_numpy(StepInputs([]).pack(shape)).to(device)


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
        with torch.cuda.stream(torch.cuda.Stream()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # as a piece after the last cut may be
            yield begin
    finally:
        gc.enable()
    torch.cuda.synchronize()


def capture(
    shapes: list[Shape], forward: Forward, device: torch.device, rehearse: Forward | None = None
) -> list[Graph]:
    """`rehearse` is a quicker way to make the same calls to libraries."""
    graphs, branch = [], torch.cuda.Stream()
    with recording() as begin:
        for shape in reversed(shapes):
            packed, pieces = padding(shape, device), Pieces()
            with branching(branch) if shape.tokens >= _FEWEST_BRANCHING else nullcontext():
                (rehearse or forward)(packed, shape)
                graphs.append(Graph(shape, packed, pieces.capture(begin, partial(forward, packed, shape)), pieces))
    return graphs[::-1]
