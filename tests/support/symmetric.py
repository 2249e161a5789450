"""Ranks of the one-shot all-reduce without several GPUs. Run as a module, it is a rank on which that always wins."""

import json
import multiprocessing
import os
from contextlib import suppress
from functools import reduce

import torch
from torch import distributed as dist

from latentserve.parallel import symmetric
from latentserve.parallel.distributed import Processes

_largest_win = symmetric.Trial._largest_win


def always_win(trial, one_shot):
    """In place of `Trial._largest_win`. The timing still runs."""
    with suppress(symmetric._Dropped):
        _largest_win(trial, one_shot)
    return one_shot.capacity


def plain_ranks(count, capacity, dtype, device):
    """All ends of one all-reduce, on ordinary memory. On the CPU, forks share it."""
    from latentserve.ops.all_reduce.kernels import OneShot, buffer_bytes

    size = buffer_bytes(count, capacity, dtype)
    buffers = [torch.zeros(size, dtype=torch.uint8, device=device).share_memory_() for _ in range(count)]
    addresses = [buffer.data_ptr() for buffer in buffers]
    return [OneShot(buffer, addresses, rank, capacity, dtype) for rank, buffer in enumerate(buffers)]


def ordered_sum(parts, residual=None):
    terms = [*parts] if residual is None else [*parts, residual]
    return reduce(torch.add, [term.float() for term in terms]).to(parts[0].dtype)


def in_forks(count, task):
    """`task(rank)` in that many processes at once, since Triton's interpreter cannot run in threads."""
    context = multiprocessing.get_context("fork")

    def run(rank):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        task(rank)

    processes = [context.Process(target=run, args=(rank,), daemon=True) for rank in range(count)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(240)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()


def gloo_group(rank, count, path):
    """A group, and its `gather`."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(str(path), count), rank=rank, world_size=count)

    def gather(values):
        dist.all_gather_object(found := [None] * count, json.dumps(values))
        return list(map(json.loads, found))

    return Processes(dist.group.WORLD), gather


if __name__ == "__main__":
    from latentserve.engine.workers import rank

    symmetric.Trial._largest_win = always_win
    rank.main()
