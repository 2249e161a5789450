"""Choosing the device and its kernels, and compiling them while the weights load."""

from collections.abc import Callable
from contextlib import closing
from importlib.util import find_spec

import torch

from latentserve.errors import ConfigError
from latentserve.options import EngineOptions


def choose_device(options: EngineOptions) -> tuple[torch.device, torch.dtype, bool]:
    """The device, the dtype, and whether kernels run. In float32 the references do, so that nothing is rounded."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("device='cuda', but PyTorch finds no GPU. Check the driver and that torch is a CUDA build.")
    if options.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu"), torch.bfloat16 if options.dtype == "bfloat16" else torch.float32, False
    device = torch.device("cuda", torch.cuda.current_device())
    if options.dtype not in ("auto", "bfloat16"):
        return device, torch.float32, False
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0) or not find_spec("triton"):
        raise ConfigError(
            f"The kernels need Triton (Linux) and an NVIDIA GPU of compute capability 8.0 or more, which "
            f"{torch.cuda.get_device_name(device)} here does not offer. Use dtype='float32' or device='cpu'."
        )
    from latentserve.ops.runtime.policy import resolve_policy

    resolve_policy()
    return device, torch.bfloat16, True


def fill_while_compiling(fill: Callable[[], None], warm_up: Callable[[], None], kernels: bool) -> None:
    if not kernels:
        return fill()
    from latentserve.ops.runtime.compilers import Compilers
    from latentserve.ops.runtime.launch import compiling

    with closing(Compilers()) as compilers, compiling(compilers=compilers) as launches:
        with launches.diverted():
            warm_up()
        return fill()
