"""Copying tensors from their files to their places on the device."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from latentserve.checkpoint.shards import Stored, Wanted, read_parts

_READERS = min(max(os.cpu_count() or 1, 4), 16)
_RUN_BYTES = 32 << 20  # that a reader holds at once, unless one part is larger
_BAND_BYTES = 16 << 20


class Copy(NamedTuple):
    source: Stored
    wanted: Wanted
    place: Tensor | Callable[[Tensor], object]  # the flat target, or a function that takes the part on the host
    size: int  # bytes on the device


def plain_copies(source: Stored, wanted: Wanted, target: Tensor) -> list[Copy]:
    """A large tensor goes in bands of rows, so that it too passes through pinned memory, with several readers."""
    if target.nbytes <= _BAND_BYTES:
        return [Copy(source, wanted, target.view(-1), target.nbytes)]
    height = max(1, _BAND_BYTES // target[0].nbytes)
    starts = range(wanted[0].start, wanted[0].stop, height)
    return [
        Copy(source, (slice(start, start + len(band)), *wanted[1:]), band.view(-1), band.nbytes)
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
    """The copies in the order of the files, cut into runs that each read from one."""
    runs: list[list[Copy]] = []
    room = 0
    for copy in sorted(copies, key=lambda copy: (str(copy.source.file), copy.source.offset)):
        size = copy.source.part_bytes(copy.wanted)
        if size > room or copy.source.file != runs[-1][0].source.file:
            runs.append([])
            room = _RUN_BYTES
        runs[-1].append(copy)
        room -= size
    return runs


@torch.inference_mode()
def _copy_run(run: list[Copy]) -> list[Copy]:
    targets, sources = [], []
    for copy, part in zip(run, read_parts([(copy.source, copy.wanted) for copy in run]), strict=True):
        if isinstance(copy.place, Tensor):
            targets.append(copy.place)
            sources.append(part)
        else:
            copy.place(part.view(copy.source.part_shape(copy.wanted)))
    if targets:
        torch._foreach_copy_(targets, sources)
    return run
