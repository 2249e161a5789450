"""The choice between an operation's reference and its kernel."""

import functools
import importlib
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
    """Decorates a reference. Its kernel has the same name and signature, in the same module of `ops.kernels`."""

    def __init__(self, reference: Callable[P, R]) -> None:
        self.reference = reference
        functools.update_wrapper(self, reference)

    @functools.cached_property
    def kernel(self) -> Callable[P, R]:
        # Imported on first use, because the CPU path works without Triton.
        module = f"{self.reference.__module__}_kernels".replace("reference_", "")
        found: Any = getattr(importlib.import_module(module), self.reference.__name__)
        return found

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return (self.kernel if _choice.get() else self.reference)(*args, **kwargs)


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Copy host numbers to the device without waiting for the work queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
