"""Launching kernels, compiling them ahead of their first launch, and what they need to know of the card."""

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.runtime import driver

INTERPRETED: bool = triton.knobs.runtime.interpret


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # bytes that one program may use


def card() -> Card:
    # The interpreter takes Hopper's paths, with grids small enough to be quick.
    return Card(90, 4, 232448) if INTERPRETED else _card(driver.active.get_current_device())


@functools.cache
def _card(device: int) -> Card:
    properties = driver.active.utils.get_device_properties(device)
    return Card(
        driver.active.get_current_target().arch, properties["multiprocessor_count"], properties["max_shared_mem"]
    )


def cdiv(a: int, b: int) -> int:
    """Triton's own is a compile-time function, which is slow to call from the host."""
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _ZeroedIntegers(TorchFunctionMode):
    """PyTorch's operations still run while launches are diverted, and may index with a kernel's unwritten output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        fresh = func in (torch.empty, torch.empty_like, torch.Tensor.new_empty)
        return out.zero_() if fresh and out.dtype in (torch.int32, torch.int64) else out


class Launches:
    """The kernel variants that were asked for while launches were diverted."""

    def __init__(self) -> None:
        self.kernels: dict[int, Any] = {}

    @contextmanager
    def diverted(self) -> Iterator[None]:
        """In this block a launch only starts its kernel's compilation, and leaves its outputs unwritten."""
        token = _diversion.set(self)
        try:
            with _ZeroedIntegers():
                yield
        finally:
            _diversion.reset(token)


_diversion: ContextVar[Launches | None] = ContextVar("diversion", default=None)
_variants: dict[tuple[Any, ...], Any] = {}


@contextmanager
def compiling(load: bool = True) -> Iterator[Launches]:
    """Compile on all cores. When the block ends, every diverted launch is compiled and, with `load`, on the GPU."""
    launches = Launches()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        with triton.AsyncCompileMode(pool):
            yield launches
        compiled = [kernel.result() if hasattr(kernel, "result") else kernel for kernel in launches.kernels.values()]
        launches.kernels = {id(kernel): kernel for kernel in compiled}
        if load:
            fresh = [kernel for kernel in launches.kernels.values() if kernel.module is None]
            # Triton 3.6 runs a C compiler for each launcher. Built here in parallel, they are then found in its cache.
            list(pool.map(lambda kernel: driver.active.launcher_cls(kernel.src, kernel.metadata), fresh))
            for kernel in fresh:
                kernel._init_handles()


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, pdl: bool = False, **settings: Any) -> None:
    """With `pdl`, the kernel may start before its predecessors end (Hopper's programmatic dependent launch).

    Every program of such a kernel must call `pdl_wait` before it writes, exits, or reads anything but weights
    and the batch's own tensors.
    """
    if INTERPRETED:
        kernel.run(*args, grid=grid, warmup=False, **settings)
    elif (launches := _diversion.get()) is None:
        _run(kernel, grid, args, pdl, settings)
    else:
        variant = _compile(kernel, args, pdl, settings)
        launches.kernels[id(variant)] = variant


def _compile(kernel: Any, args: Sequence[Any], pdl: bool, settings: dict[str, Any]) -> Any:
    return kernel.run(*args, grid=None, warmup=True, launch_pdl=pdl and card().capability >= 90, **settings)


def _run(kernel: Any, grid: tuple[int, ...], args: Sequence[Any], pdl: bool, settings: dict[str, Any]) -> None:
    """Triton's own launch, less its hooks and checks: they take half of its time, which short prompts wait for."""
    device = torch._C._cuda_getDevice()
    bound, specialisation, options = kernel.device_caches[device][-1](*args, **settings)
    key = kernel.fn, device, pdl, *specialisation, *options.items()
    variant = _variants.get(key)
    if variant is None:
        variant = _variants[key] = _compile(kernel, args, pdl, settings)
    run, stream = variant.run, torch._C._cuda_getCurrentRawStream(device)
    run(*(*grid, 1, 1)[:3], stream, variant.function, variant.packed_metadata, None, None, None, *bound.values())
