"""Tables that are too large for a device. They stay in their files, and the host looks up a step's rows.

A mapping shares the system's page cache, so a machine holds one copy however many ranks it runs, and nothing is pinned.
"""

import logging
import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from latentserve.checkpoint.shards import Stored
from latentserve.ops.runtime.host_memory import host_memory

log = logging.getLogger(__name__)

SCALED_COLUMNS = 32  # of an FP8 row, that share a power of two
DUMMY_ROWS = 1 << 20  # a dummy table repeats after these, which is still far more than a CPU's caches hold
_MOST_OF_MEMORY = 0.9


class HostTable:
    """Some rows of a stored matrix. Its planes are the values and, if those are FP8, their E8M0 scales."""

    def __init__(self, rows: range, columns: int, dtype: torch.dtype, stored: Sequence[Stored] = ()) -> None:
        """Without a `stored` tensor for each plane, the values are dummies. Nothing is read or allocated yet."""
        self.rows, self.dtype, self._stored = rows, dtype, tuple(stored)
        scales = [columns // SCALED_COLUMNS] if dtype == torch.float8_e4m3fn else []
        self.row_bytes = (columns * dtype.itemsize, *scales)  # in each plane
        self._planes: list[np.ndarray] = []
        self._on_disk: list[mmap.mmap] = []  # the planes' mappings, if memory is too small to hold them

    @property
    def nbytes(self) -> int:
        return len(self.rows) * sum(self.row_bytes)

    def fill(self, seed: int, fits: bool) -> None:
        """If it `fits` in memory, every page is touched now, so that no step waits for the disk or a page fault."""
        if not self._stored:
            self._planes = self._dummy_planes(torch.Generator().manual_seed(seed))
            return
        self._planes = []
        for stored, width in zip(self._stored, self.row_bytes, strict=True):
            start, size = stored.offset + self.rows.start * width, len(self.rows) * width
            skipped = start % mmap.ALLOCATIONGRANULARITY
            with stored.file.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=start - skipped)
            whole = np.frombuffer(mapping, np.uint8)
            if fits:
                whole[:: mmap.PAGESIZE].max()
            else:
                self._on_disk.append(mapping)
            mapping.madvise(mmap.MADV_RANDOM)
            self._planes.append(whole[skipped:].reshape(-1, width))

    def fetch(self, rows: np.ndarray, targets: Sequence[Tensor]) -> None:
        """Queue the copy of these rows, counted from the first that is held, to a byte tensor for each plane.

        Before `fill`, which the warm-up does not wait for, the targets stay as they are.
        """
        if not self._planes:
            return
        rows = rows.ravel() if self._stored else rows.ravel() % len(self._planes[0])
        self._read_ahead(rows)
        for plane, target in zip(self._planes, targets, strict=True):
            staged = torch.empty(target.shape, dtype=torch.uint8, pin_memory=target.is_cuda)
            plane.take(rows, 0, staged.numpy().reshape(len(rows), -1), mode="clip")  # the default mode copies twice
            target.copy_(staged, non_blocking=True)

    def _read_ahead(self, rows: np.ndarray) -> None:
        """Page faults would ask the disk for one row at a time."""
        for mapping, plane in zip(self._on_disk, self._planes, strict=False):
            width = plane.shape[1]
            for start in (len(mapping) - plane.size + rows * width).tolist():
                skipped = start % mmap.PAGESIZE
                mapping.madvise(mmap.MADV_WILLNEED, start - skipped, skipped + width)

    def _dummy_planes(self, generator: torch.Generator) -> list[np.ndarray]:
        shape = min(len(self.rows), DUMMY_ROWS), self.row_bytes[0] // self.dtype.itemsize
        if len(self.row_bytes) == 1:
            return [torch.randn(shape, generator=generator).to(self.dtype).view(torch.uint8).numpy()]
        # Without its exponent's highest bit, a byte is below 2 and never NaN. 127 is the scale 1.
        values = torch.empty(shape[0], shape[1] // 8, dtype=torch.int64).random_(-(2**63), None, generator=generator)
        return [values.numpy().view(np.uint8) & 0xBF, np.full((shape[0], self.row_bytes[1]), 127, np.uint8)]

    @property
    def stored_bytes(self) -> int:
        """Of the whole matrix, whose other rows the machine's other ranks hold."""
        return sum(math.prod(stored.shape) * stored.torch_dtype.itemsize for stored in self._stored)


def fill_tables(tables: Sequence[HostTable], seed: int) -> None:
    if not tables:
        return
    needed, memory = sum(table.stored_bytes for table in tables), host_memory()
    fits = needed <= _MOST_OF_MEMORY * memory
    if not fits:
        log.warning(
            "The n-gram tables take %.0f GiB, and %.0f GiB of host memory is available. Their rows are read from the "
            "disk when they are needed, which slows every step.",
            *(needed / 2**30, max(memory, 0) / 2**30),
        )
    for index, table in enumerate(tables):
        table.fill(seed + index, fits)
