"""The kernel policy: which of the GPU's features the kernels use. It is resolved when an engine starts."""

import functools
import logging
import os
import pkgutil
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq
from triton.runtime import driver

from latentserve.errors import ConfigError

log = logging.getLogger(__name__)

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
INTERPRETED: bool = triton.knobs.runtime.interpret
ON_GPU = tl.constexpr(not INTERPRETED)


class Policy(NamedTuple):
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    pdl: bool  # programmatic dependent launch
    fp8: bool  # FP8 tensor cores, and Triton's e4m3 type
    wgmma: bool  # Hopper's MMAs, which read their operands from shared memory and so allow larger tiles
    gluon: bool  # the warp-specialised Hopper kernels
    cublas_fp8: bool  # cuBLAS's FP8 GEMM with DeepSeek's block scales

    @classmethod
    def of(cls, capability: int, multiprocessors: int, shared_memory: int) -> "Policy":
        """`capability` is 90 for sm_90."""
        if (switch := os.environ.get("LATENTSERVE_PDL") or "1") not in ("0", "1"):
            raise ConfigError(f"LATENTSERVE_PDL must be 0 or 1, not {switch!r}.")
        gluon = capability == 90 and not INTERPRETED
        cublas_fp8 = gluon and tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
        pdl = capability >= 90 and switch == "1"
        return cls(multiprocessors, shared_memory, pdl, capability >= 89, capability == 90, gluon, cublas_fp8)


_policies: dict[int, Policy] = {}  # by device
failed_kernels: dict[str, set[Hashable]] = {}  # see `try_hopper`
_imported = functools.cache(pkgutil.resolve_name)


def resolve_policy(chosen: Policy | None = None) -> Policy:
    """Set the current device's policy: `chosen`, or what the device and the environment allow."""
    device = 0 if INTERPRETED else driver.active.get_current_device()
    if chosen is None and INTERPRETED:
        chosen = Policy.of(90, 4, 232448)  # Hopper's paths, with grids small enough to be quick
    elif chosen is None:
        gpu = driver.active.utils.get_device_properties(device)
        chosen = Policy.of(driver.active.get_current_target().arch, gpu["multiprocessor_count"], gpu["max_shared_mem"])
    _policies[device] = chosen
    return chosen


def policy() -> Policy:
    return _policies.get(0 if INTERPRETED else driver.active.get_current_device()) or resolve_policy()


@triton.constexpr_function
def target_is_at_least(major: int, minor: int) -> bool:
    """For use in a kernel, around instructions that older GPUs and the interpreter lack."""
    return not INTERPRETED and cuda_capability_geq(major, minor)


def try_hopper(kernel: str, variant: Hashable, *args: Any) -> bool:
    """Call "module:function", which launches a Gluon kernel. If this returns False, use the portable kernel.

    `variant` tells apart the calls that compile differently. Each is decided by its first call, in the warm-up, so its
    portable kernel is compiled there too. No collective is involved, so ranks may decide differently.
    """
    if not policy().gluon or variant in failed_kernels.get(kernel, ()):
        return False
    try:
        _imported(kernel)(*args)
    except Exception as error:  # Gluon is experimental: any part of it may change
        if kernel not in failed_kernels:
            message = "The Hopper kernel %s does not build with Triton %s, so a slower, portable one runs: %r"
            log.warning(message, kernel, triton.__version__, error.__cause__ or error)
        failed_kernels.setdefault(kernel, set()).add(variant)
        return False
    return True
