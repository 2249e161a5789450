"""Launching kernels, and compiling them ahead of their first launch."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.runtime import driver

from latentserve.ops.runtime.compilers import WORKERS, Compilers
from latentserve.ops.runtime.policy import INTERPRETED, TRITON, policy

# The releases whose private parts `_launch_directly` and `Compilers` know. Others take the public paths.
KNOWN_INTERNALS = (3, 6) <= TRITON <= (3, 9)


def cdiv(a: int, b: int) -> int:
    """Triton's own is a compile-time function, which is slow to call from the host."""
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def dense_rows(x: torch.Tensor) -> torch.Tensor:
    """Kernels take any stride but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()


class _ZeroedIntegers(TorchFunctionMode):
    """PyTorch's operations still run while launches are diverted, and may index with a kernel's unwritten output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs or {})
        fresh = func in (torch.empty, torch.empty_like, torch.Tensor.new_empty)
        return out.zero_() if fresh and out.dtype in (torch.int32, torch.int64) else out


class Launches:
    """The kernel variants that were asked for while launches were diverted."""

    def __init__(self, load: bool, compilers: Compilers | None) -> None:
        self.load, self._compilers = load, compilers
        self.kernels: dict[int, Any] = {}

    def start(self, kernel: Any, args: Sequence[Any], settings: dict[str, Any]) -> None:
        if kernel.is_gluon():  # `try_hopper` must see a failure now. An empty context is outside `AsyncCompileMode`.
            variant = Context().run(kernel.run, *args, grid=None, warmup=True, **settings)
            if self.load:
                _load(variant)
        else:
            if self._compilers and KNOWN_INTERNALS:
                self._compilers.take_over(kernel)
            variant = kernel.run(*args, grid=None, warmup=True, **settings)
        self.kernels[id(variant)] = variant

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
def compiling(load: bool = True, compilers: Compilers | None = None) -> Iterator[Launches]:
    """Compile on all cores. When the block ends, every diverted launch is compiled and, with `load`, on the GPU."""
    launches = Launches(load, compilers)
    with ThreadPoolExecutor(WORKERS) as pool:
        with triton.AsyncCompileMode(pool):
            yield launches
        launches.kernels = {id(kernel): kernel for kernel in map(_finished, launches.kernels.values())}
        if load:
            if TRITON == (3, 6):  # it runs a C compiler for each launcher: fill its cache in parallel
                fresh = [kernel for kernel in launches.kernels.values() if kernel.module is None]
                list(pool.map(lambda kernel: driver.active.launcher_cls(kernel.src, kernel.metadata), fresh))
            for kernel in launches.kernels.values():
                _load(kernel)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, pdl: bool = False, **settings: Any) -> None:
    """With `pdl`, the kernel may start before its predecessors end (Hopper's programmatic dependent launch).

    Every program of such a kernel must call `pdl_wait` before it writes, exits, or reads anything but weights
    and the batch's own tensors.
    """
    if INTERPRETED:
        kernel[grid](*args, **settings)
        return
    # Fused multiply-adds are the default until Triton 3.9, which warns that they will not stay so.
    settings["launch_pdl"], settings["enable_fp_fusion"] = pdl and policy().pdl, True
    if (launches := _diversion.get()) is not None:
        launches.start(kernel, args, settings)
    elif KNOWN_INTERNALS:
        _launch_directly(kernel, grid, args, settings)
    else:
        kernel[grid](*args, **settings)


def _finished(variant: Any) -> Any:
    return variant.result() if hasattr(variant, "result") else variant


def _load(variant: Any) -> None:
    variant[1, 1, 1]  # indexing by a grid puts the binary on the GPU, and launches nothing


def _launch_directly(kernel: Any, grid: tuple[int, ...], args: Sequence[Any], settings: dict[str, Any]) -> None:
    """Triton's own launch, less its hooks and checks: they take half of its time, which short prompts wait for."""
    device = torch._C._cuda_getDevice()
    bound, specialisation, options = kernel.device_caches[device][-1](*args, **settings)
    key = kernel.fn, device, *specialisation, *options.items()
    variant = _variants.get(key)
    if variant is None:
        variant = _variants[key] = _finished(kernel.run(*args, grid=None, warmup=True, **settings))
    run, stream = variant.run, torch._C._cuda_getCurrentRawStream(device)
    run(*(*grid, 1, 1)[:3], stream, variant.function, variant.packed_metadata, None, None, None, *bound.values())
