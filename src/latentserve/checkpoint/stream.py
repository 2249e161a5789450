"""Copying tensors from their files to their places on the device."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from tqdm import tqdm

from latentserve.checkpoint.shards import Stored

_READERS = 8
# A file is mapped only while this much of it is read, so that the host never holds a second copy of the model.
_BYTES_PER_MAPPING = 256 << 20


class Copy(NamedTuple):
    source: Stored
    index: tuple[slice, ...]  # the part of the source that is wanted
    place: Callable[[Tensor], object]  # takes that part, still on the host
    size: int  # bytes on the device


def stream(copies: list[Copy]) -> None:
    total = sum(copy.size for copy in copies)
    with (
        tqdm(total=total, desc="Loading weights", unit="B", unit_scale=True, leave=False, disable=None) as bar,
        ThreadPoolExecutor(_READERS) as pool,
    ):
        for run in pool.map(_copy_run, _runs(copies)):
            bar.update(sum(copy.size for copy in run))


def _runs(copies: list[Copy]) -> list[list[Copy]]:
    """Cut the copies into runs that each read from one file."""
    runs: dict[tuple[Path, int], list[Copy]] = defaultdict(list)
    taken: dict[Path, int] = defaultdict(int)
    for copy in copies:
        file = copy.source.file
        runs[file, taken[file] // _BYTES_PER_MAPPING].append(copy)
        taken[file] += copy.size
    return list(runs.values())


@torch.inference_mode()
def _copy_run(run: list[Copy]) -> list[Copy]:
    with safe_open(run[0].source.file, "pt") as shard:
        for copy in run:
            copy.place(shard.get_tensor(copy.source.key)[copy.index])
    return run
