"""Pinned host memory of exact size. PyTorch's allocator rounds up to a power of two, and never gives memory back."""

import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from latentserve.errors import ConfigError

_THREADS = 8
_PORTABLE_AND_MAPPED = 3  # so that kernels can address it


def host_bytes(count: int) -> Tensor:
    """[count] uint8, which takes no memory until it is touched or pinned."""
    memory = mmap.mmap(-1, count, access=mmap.ACCESS_COPY)
    # Huge pages are far quicker to pin, and a fork would have to copy pinned pages at once. Both are only advice.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    return torch.frombuffer(memory, dtype=torch.uint8)


def pin(blocks: list[Tensor], owner: object, device: torch.device, option: str) -> None:
    """Blocks from `host_bytes` that hold nothing yet, for as long as `owner` lives. `option` has set their size."""

    @torch.inference_mode()
    def pin_block(block: Tensor) -> None:
        block.view(-1)[:: mmap.PAGESIZE] = 0  # the driver would fault the pages in one at a time, under its lock
        with torch.cuda.device(device):
            runtime = torch.cuda.cudart()
            error = runtime.cudaHostRegister(block.data_ptr(), block.nbytes, _PORTABLE_AND_MAPPED)
        if error != runtime.cudaError.success:
            raise ConfigError(
                f"{sum(each.nbytes for each in blocks) / 2**30:.1f} GiB of host memory could not be pinned "
                f"({runtime.cudaGetErrorString(error)}). Lower {option}, or raise the limit on locked memory "
                "(`ulimit -l`, or Docker's `--ulimit memlock=-1`)."
            )
        weakref.finalize(owner, _unpin, block, device).atexit = False

    if device.type == "cuda":
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(pin_block, blocks))


def _unpin(block: Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(block.data_ptr())
