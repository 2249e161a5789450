"""Groups of processes, over torch.distributed: NCCL between GPUs, and Gloo otherwise."""

import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch import distributed as dist

from latentserve.errors import ConfigError
from latentserve.options import EngineOptions
from latentserve.parallel.group import Group
from latentserve.parallel.layout import Layout
from latentserve.parallel.place import Gather, Place, find_place
from latentserve.parallel.symmetric import SymmetricMemory, Trial

if TYPE_CHECKING:
    from latentserve.ops.all_reduce.kernels import OneShot

log = logging.getLogger(__name__)

# A rank may wait hours for another to download its weights. Noticing a lost rank is the job of the first process.
PATIENCE = timedelta(hours=24)
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13


class Processes(Group):
    """With NCCL, every collective is queued on the current stream, and can be captured in a graph."""

    def __init__(self, handle: dist.ProcessGroup) -> None:
        super().__init__(handle.rank(), handle.size())
        self._handle = handle
        self._one_shot: OneShot | None = None

    def try_symmetric_memory(self, gather: Gather, can_capture: bool, on_one_machine: bool) -> None:
        """Every rank must call this at the same time."""
        self._one_shot = Trial(self, SymmetricMemory(self._handle, on_one_machine), gather, can_capture).run()
        if self._one_shot:
            self.symmetric_bytes = self._one_shot.capacity * self._one_shot.dtype.itemsize

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._one_shot and self._one_shot.takes(x):
            return self._one_shot(x)
        x = x.contiguous()
        dist.all_reduce(x, group=self._handle)
        return x

    def all_reduce_add(self, x: Tensor, residual: Tensor) -> Tensor:
        if self._one_shot and self._one_shot.takes(x):
            return self._one_shot(x, residual)
        return super().all_reduce_add(x, residual)

    def gather_rows(self, x: Tensor) -> Tensor:
        stacked = x.new_empty(self.size * len(x), x.shape[1])
        _all_gather(stacked, x.contiguous(), group=self._handle)
        return stacked

    def gather_columns(self, x: Tensor) -> Tensor:
        return self.gather_rows(x).view(self.size, *x.shape).transpose(0, 1).flatten(1).contiguous()

    def broadcast(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        dist.broadcast(x, group=self._handle, group_src=0)
        return x

    def all_to_all(self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        arrived = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(arrived, x.contiguous(), received, sent, group=self._handle)
        return arrived


def open_store(host: str, port: int, listener: int | None) -> dist.Store:
    """The rank that keeps the store is given its listening socket, since torch's own would bind to every address."""
    return dist.TCPStore(host, port, is_master=listener is not None, timeout=PATIENCE, master_listen_fd=listener)


def join(options: EngineOptions, rank: int, store: dist.Store) -> Place:
    """Choose this rank's GPU and form the groups. Returns once every rank has called it."""
    layout, rounds = Layout.of(options), itertools.count()

    def gather(values: Sequence[Any]) -> list[Sequence[Any]]:
        topic = f"gather/{next(rounds)}"
        store.set(f"{topic}/{rank}", json.dumps(values))
        return [json.loads(store.get(f"{topic}/{other}")) for other in range(layout.ranks)]

    def make_group(groups: list[list[int]]) -> Group | None:
        handle, _ = dist.new_subgroups_by_enumeration(groups, timeout=PATIENCE)
        return None if handle is None else Processes(handle)

    neighbours = layout.ranks // options.nnodes
    gpus = torch.cuda.device_count() if options.device != "cpu" and torch.cuda.is_available() else 0
    backend = _choose_backend([count for (count,) in gather([gpus])], neighbours)
    if gpus:
        torch.cuda.set_device(rank % neighbours % gpus)
    dist.init_process_group(backend, store=store, rank=rank, world_size=layout.ranks, timeout=PATIENCE)
    place = find_place(layout, rank, make_group)
    place = replace(place, gather=gather, can_capture=backend == "nccl", ranks_on_device=-(-neighbours // (gpus or 1)))
    wanted = gpus and options.dtype in ("auto", "bfloat16") and not options.disable_custom_all_reduce
    if wanted and isinstance(place.tensor, Processes):
        place.tensor.try_symmetric_memory(gather, place.can_capture, on_one_machine=neighbours % layout.tensor == 0)
    return place


def _choose_backend(gpus_by_rank: list[int], ranks_per_node: int) -> str:
    fewest = min(gpus_by_rank)
    if fewest >= ranks_per_node:
        return "nccl"
    if not fewest and any(gpus_by_rank):
        raise ConfigError("Some nodes have a GPU and others have none. Check their drivers, or use device='cpu'.")
    if fewest:
        log.warning(
            "%d ranks share %d GPU(s), so they talk through host memory and run without CUDA graphs. "
            "This is for testing: it is slower than one rank for each GPU.",
            *(ranks_per_node, fewest),
        )
    return "gloo"
