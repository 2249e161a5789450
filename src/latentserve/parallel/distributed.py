"""Groups of processes, over torch.distributed: NCCL between GPUs, and Gloo otherwise."""

import itertools
import json
from dataclasses import replace
from datetime import timedelta

import torch
from torch import Tensor
from torch import distributed as dist

from latentserve.parallel.group import Group
from latentserve.parallel.layout import Layout
from latentserve.parallel.place import Place, find_place

# A rank may wait hours for another to download its weights. Noticing a lost rank is the job of the first process.
PATIENCE = timedelta(hours=24)
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13


class Processes(Group):
    """With NCCL, every collective is queued on the current stream, and can be captured in a graph."""

    def __init__(self, handle: dist.ProcessGroup) -> None:
        super().__init__(handle.rank(), handle.size())
        self._handle = handle

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        dist.all_reduce(x, group=self._handle)
        return x

    def gather_columns(self, x: Tensor) -> Tensor:
        stacked = x.new_empty(self.size * len(x), x.shape[1])
        _all_gather(stacked, x.contiguous(), group=self._handle)
        return stacked.view(self.size, *x.shape).transpose(0, 1).flatten(1).contiguous()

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


def join(layout: Layout, rank: int, store: dist.Store, backend: str, device: torch.device) -> Place:
    """Returns once every rank has called it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=layout.ranks, timeout=PATIENCE)
    rounds = itertools.count()

    def make_group(groups: list[list[int]]) -> Group | None:
        handle, _ = dist.new_subgroups_by_enumeration(groups, timeout=PATIENCE)
        return None if handle is None else Processes(handle)

    def gather(numbers: list[int]) -> list[list[int]]:
        topic = f"gather/{next(rounds)}"
        store.set(f"{topic}/{rank}", json.dumps(numbers))
        return [json.loads(store.get(f"{topic}/{other}")) for other in range(layout.ranks)]

    return replace(find_place(layout, rank, make_group), gather=gather, can_capture=backend == "nccl")
