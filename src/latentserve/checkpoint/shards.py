"""A checkpoint's safetensors files: what they hold, and reading parts of it."""

import json
import math
from collections.abc import Sequence
from io import BufferedReader
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from latentserve.checkpoint.files import refuse_lfs_pointer, weight_files
from latentserve.errors import ConfigError

TORCH_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TORCH_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
TORCH_DTYPES |= {"U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}
_PINNED_BYTES = range(1 << 16, 1 << 26)  # pinning more takes longer than it saves
_ALIGNMENT = 64

Wanted = tuple[slice, ...]  # nothing for a whole tensor; or some rows; or some rows and columns of a matrix


class Stored(NamedTuple):
    """One tensor's header."""

    file: Path
    key: str  # its name in that file
    dtype: str  # as safetensors spells it: BF16, F8_E4M3, ...
    shape: tuple[int, ...]
    offset: int  # of its first byte in the file

    @property
    def torch_dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.dtype]

    def part_shape(self, wanted: Wanted) -> tuple[int, ...]:
        sliced = (len(range(size)[part]) for size, part in zip(self.shape, wanted, strict=False))
        return *sliced, *self.shape[len(wanted) :]

    def part_bytes(self, wanted: Wanted) -> int:
        return math.prod(self.part_shape(wanted)) * self.torch_dtype.itemsize


def read_headers(folder: Path) -> dict[str, Stored]:
    """Every tensor of the checkpoint, by name. A truncated file is found here, before any weights are read."""
    found: dict[str, Stored] = {}
    for file in (folder / name for name in weight_files(folder)):
        if not file.exists():
            raise ConfigError(
                f"{file} is missing. Download the model's safetensors files (no other format is read), "
                "or use load_format='dummy' for random weights."
            )
        try:
            tensors = _read_header(file)
        except (SafetensorError, OSError) as error:
            raise _damaged(file, error) from None
        for stored in tensors:
            if other := found.get(stored.key):
                raise ConfigError(f"Tensor {stored.key} is in both {other.file} and {file}. Keep one of them.")
            found[stored.key] = stored
    return found


def _read_header(file: Path) -> list[Stored]:
    """The library checks the header against the file, but does not tell where a tensor lies."""
    with file.open("rb") as stream:
        refuse_lfs_pointer(file, stream.read(64))
    with safe_open(file, "pt") as shard, file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
        entries = ((key, header[key]) for key in shard.offset_keys())
        return [
            Stored(file, key, entry["dtype"], tuple(entry["shape"]), 8 + length + entry["data_offsets"][0])
            for key, entry in entries
        ]


def read_parts(parts: Sequence[tuple[Stored, Wanted]]) -> list[Tensor]:
    """Parts of one file's tensors, each flat, on the host.

    If a GPU is in use they are in pinned memory. The driver would stage the copies too, but for one thread at a time.
    Every call into PyTorch hands Python's lock to another reader, which is slow, so the parts share one allocation.
    """
    file, sizes = parts[0][0].file, [stored.part_bytes(wanted) for stored, wanted in parts]
    *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    pinned = torch.cuda.is_initialized() and total in _PINNED_BYTES
    memory = torch.empty(total, dtype=torch.uint8, pin_memory=pinned).numpy()
    buffers = [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    try:
        with file.open("rb") as stream:
            for (stored, wanted), buffer in zip(parts, buffers, strict=True):
                _fill(buffer, stream, stored, wanted)
    except (OSError, ValueError) as error:
        raise _damaged(file, error) from None
    return [torch.frombuffer(buffer, dtype=part[0].torch_dtype) for part, buffer in zip(parts, buffers, strict=True)]


def _fill(buffer: np.ndarray, stream: BufferedReader, stored: Stored, wanted: Wanted) -> None:
    """Whole rows are read, because a mapping's page faults make the readers wait for each other."""
    shape, itemsize = stored.part_shape(wanted), stored.torch_dtype.itemsize
    row_bytes = math.prod(stored.shape[1:]) * itemsize
    start = stored.offset + (wanted[0].start * row_bytes if wanted else 0)
    if shape[1:] == stored.shape[1:]:
        stream.seek(start)
        if stream.readinto(buffer.data) != len(buffer):
            raise OSError(f"it ends within {stored.key}")
    else:  # mapped, so that the other columns are not copied
        rows = np.memmap(stored.file, np.uint8, "r", start, (shape[0], row_bytes))
        buffer.reshape(shape[0], -1)[...] = rows[:, wanted[1].start * itemsize : wanted[1].stop * itemsize]


def _damaged(file: Path, error: Exception) -> ConfigError:
    return ConfigError(f"{file} is truncated or damaged ({error}). Download it again.")
