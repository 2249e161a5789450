"""The choice between an operation's reference and its kernel."""

import functools
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")

_choice: ContextVar[bool] = ContextVar("use_kernels", default=False)


@contextmanager
def use_kernels(enabled: bool = True) -> Iterator[None]:
    """Within this block, operations run their kernels. Outside any such block they run their references."""
    token = _choice.set(enabled)
    try:
        yield
    finally:
        _choice.reset(token)


class Operation(Generic[P, R]):
    """A PyTorch reference, and a kernel with the same signature."""

    def __init__(self, reference: Callable[P, R], kernel: str) -> None:
        self.reference, self._kernel = reference, kernel
        functools.update_wrapper(self, reference)

    @functools.cached_property
    def kernel(self) -> Callable[P, R]:
        return pkgutil.resolve_name(self._kernel)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return (self.kernel if _choice.get() else self.reference)(*args, **kwargs)


def operation(kernel: str) -> Callable[[Callable[P, R]], Operation[P, R]]:
    """Registers a reference's kernel, as "module:function". It is imported on first use: the CPU needs no Triton."""
    return lambda reference: Operation(reference, kernel)


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Copy host numbers to the device without waiting for the work queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
