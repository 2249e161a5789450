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
_STAGED_BYTES = range(1 << 16, 1 << 26)  # pinning more takes longer than it saves
_BAND_BYTES = 16 << 20


class Copy(NamedTuple):
    source: Stored
    wanted: tuple[slice, ...]  # the part of the source
    place: Callable[[Tensor], object]  # takes that part, still on the host
    size: int  # bytes on the device


def plain_copies(source: Stored, wanted: tuple[slice, ...], target: Tensor) -> list[Copy]:
    """A large tensor goes in bands of rows, so that it too is staged, and by all readers at once."""
    if target.nbytes <= _BAND_BYTES:
        return [Copy(source, wanted, target.copy_, target.nbytes)]
    height = max(1, _BAND_BYTES // target[0].nbytes)
    starts = range(wanted[0].start, wanted[0].stop, height)
    return [
        Copy(source, (slice(start, start + len(band)), *wanted[1:]), band.copy_, band.nbytes)
        for start, band in zip(starts, target.split(height), strict=True)
    ]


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
            copy.place(_staged(shard.get_tensor(copy.source.key)[copy.wanted]))
    return run


def _staged(part: Tensor) -> Tensor:
    """In pinned memory if a GPU is in use. The driver would stage the copy too, but for one thread at a time."""
    if not (torch.cuda.is_initialized() and part.nbytes in _STAGED_BYTES):
        return part
    staged = torch.empty(part.shape, dtype=part.dtype, pin_memory=True)
    staged.view(torch.uint8).numpy()[...] = part.view(torch.uint8).numpy()  # PyTorch would start threads of its own
    return staged
