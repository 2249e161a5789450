"""Routed experts that are divided between the card and pinned host memory. Each is in one of the two.

Layers whose experts are alike share a pool of slots on the card: two halves of staging, which the layers take in turn,
and then each layer's own slots. See `ops.expert_cache` for how an expert's slot says where it lives.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.expert_cache.reference import Misses, Regions, copy_misses, find_misses
from latentserve.ops.moe.reference import Experts
from latentserve.ops.runtime.pinned import host_bytes, pin
from latentserve.ops.weight import Weight

# A step with more tokens needs nearly every expert, and computes for long enough to hide much of their transfer.
# Up to here, steps may be graphs, in which nothing may be left running on another stream.
ON_DEMAND_TOKENS = 4096
_ALIGNMENT = 512  # of a region, in bytes


class ExpertShape(NamedTuple):
    """What the layers of a pool have in common."""

    routed: int
    shared: int  # stacked after the routed ones, and always on the card
    widths: tuple[int, ...]  # an expert's bytes in each tensor of `gate_up`, and then of `down`
    encodings: Hashable

    @classmethod
    def of(cls, experts: Experts) -> "ExpertShape":
        weights = experts.gate_up, experts.down
        widths = tuple(each.nbytes // experts.number for weight in weights for each in weight.stacked().values())
        encodings = tuple(getattr(weight, "encoding", None) for weight in weights)
        return cls(experts.number - experts.shared, experts.shared, widths, encodings)


class PoolPlan(NamedTuple):
    shape: ExpertShape
    layers: Sequence[str]  # their prefixes, in the order in which they run
    away: int  # how many of each layer's experts are in host memory

    @property
    def host_bytes(self) -> int:
        return len(self.layers) * self.away * sum(self.shape.widths)

    @property
    def staging_bytes(self) -> int:
        return 2 * self.away * sum(self.shape.widths)


class ExpertPool:
    def __init__(self, plan: PoolPlan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        shape, away = plan.shape, plan.away
        self.kept = shape.routed + shape.shared - away  # each layer's own slots
        slots = 2 * away + len(plan.layers) * self.kept
        (*in_pool, pool_size), (*in_host, self.host_size) = _starts(shape.widths, slots), _starts(shape.widths, away)
        self.regions = Regions(shape.widths, tuple(in_pool), tuple(in_host))
        self.memory = torch.empty(pool_size, dtype=torch.uint8, device=device)
        self.tensors = _split(self.memory, in_pool, shape.widths, slots)
        self.misses = Misses(
            number=torch.zeros(1, dtype=torch.int32, device=device),
            moves=torch.zeros(away, 2, dtype=torch.int32, device=device),
            totals=torch.zeros(2, dtype=torch.int64, device=device),
        )
        self.layers = [PooledLayer(self, index) for index in range(len(plan.layers))]
        self._streams = torch.get_device_module(device)
        self._copy_stream, self._stats_stream = self._streams.Stream(), self._streams.Stream()
        self._arriving: int | None = None  # the layer whose host block is on its way. None between steps.
        self._pinned = False

    def prepare(self) -> None:
        """Before the weights are filled in. It takes seconds, so it is left until the kernels are compiling."""
        pin([layer.host for layer in self.layers], self, self.device, "cpu_offload_gb")
        for tensor in self.tensors:
            tensor[: 2 * self.plan.away] = 0  # kernels multiply some expert by zero in place of the id -1
        self._pinned = True

    def forget(self) -> None:
        """The warm-up's routing says nothing about the requests'."""
        self.misses.totals.zero_()
        for layer in self.layers:
            layer.scores.zero_()

    def totals(self) -> list[int]:
        """As in `Misses`. It does not wait for the steps that are queued."""
        with self._streams.stream(self._stats_stream):
            return self.misses.totals.tolist()

    def fetch(self, layer: "PooledLayer", ids: Tensor) -> None:
        """A step must run all of the pool's layers, in order."""
        if self._arriving == layer.index + 1:  # a further chunk of the same step's tokens
            return
        capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        long_step = len(ids) > ON_DEMAND_TOKENS and self._pinned and not capturing
        if self._arriving is None and not long_step:
            find_misses(ids, layer.slots, layer.scores, self.misses)
            copy_misses(layer.host, self.memory, self.regions, self.misses)
            return
        if self._arriving != layer.index:
            self._bring(layer)
        self._streams.current_stream().wait_stream(self._copy_stream)
        self._arriving = None
        if long_step and layer is not self.layers[-1]:
            self._bring(self.layers[layer.index + 1])

    def _bring(self, layer: "PooledLayer") -> None:
        """All of its host block, by the copy engine, once the work queued so far no longer reads that staging."""
        self._copy_stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._copy_stream):
            for source, target in zip(layer.host_tensors, self.tensors, strict=True):
                target[layer.staging].copy_(source, non_blocking=True)
        self._arriving = layer.index


class PooledLayer:
    """One layer's experts, of which the first start in host memory. Calling it is `Experts.fetch`."""

    def __init__(self, pool: ExpertPool, index: int) -> None:
        self.pool, self.index = pool, index
        shape, away = pool.plan.shape, pool.plan.away
        self.staging = slice(index % 2 * away, (index % 2 + 1) * away)
        self.own = slice(2 * away + index * pool.kept, 2 * away + (index + 1) * pool.kept)
        self.host = host_bytes(pool.host_size)
        self.host_tensors = _split(self.host, pool.regions.in_host, shape.widths, away)
        slots = [slot for run in (self.staging, self.own) for slot in range(run.start, run.stop)]
        self.slots = torch.tensor(slots, dtype=torch.int32, device=pool.device)
        self.scores = torch.zeros(shape.routed, dtype=torch.float32, device=pool.device)
        self._regions = iter(range(len(shape.widths)))

    def __call__(self, ids: Tensor) -> Tensor:
        self.pool.fetch(self, ids)
        return self.slots

    def house(self, weight: Weight) -> tuple[Weight, list[Weight]]:
        """A `Housing` for the layer's `gate_up`, and then for its `down`."""
        regions = {name: next(self._regions) for name in weight.stacked()}

        def view(tensors: Sequence[Tensor], experts: slice, rows: int) -> Weight:
            stacked = {
                name: tensors[regions[name]][experts].view(-1).view(like.dtype).view(-1, *like.shape[1:])
                for name, like in weight.stacked().items()
            }
            return replace(weight, rows=rows, **stacked)  # type: ignore[arg-type]

        pool, each = self.pool, weight.rows // len(self.slots)
        pieces = [view(self.host_tensors, slice(None), pool.plan.away * each)]
        if pool.kept:
            pieces.append(view(pool.tensors, self.own, pool.kept * each))
        return view(pool.tensors, slice(None), weight.rows), pieces


def _starts(widths: Sequence[int], experts: int) -> list[int]:
    """Of each region, and then their end."""
    return [0, *accumulate(-(-width * experts // _ALIGNMENT) * _ALIGNMENT for width in widths)]


def _split(memory: Tensor, starts: Sequence[int], widths: Sequence[int], experts: int) -> list[Tensor]:
    """The regions, each [experts, width]."""
    return [memory[at : at + experts * width].view(experts, width) for at, width in zip(starts, widths, strict=True)]
