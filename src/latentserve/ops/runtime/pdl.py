"""Programmatic dependent launch (PDL): a kernel fetches its weights while its predecessors still run. From sm_90 on."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from latentserve.ops.runtime.launch import launch
from latentserve.ops.runtime.policy import target_is_at_least


@triton.jit
def pdl_launch_dependents() -> None:
    if target_is_at_least(9, 0):
        gdc_launch_dependents()


@triton.jit
def pdl_wait() -> None:
    if target_is_at_least(9, 0):
        gdc_wait()


@triton.jit
def pdl_wait_and_launch() -> None:
    pdl_launch_dependents()
    pdl_wait()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Ask for these addresses' 128-byte lines to be brought into L2. They must be valid."""
    if target_is_at_least(9, 0):
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
        )


@triton.jit
def _nothing(unused: tl.tensor) -> None:
    pass


def fence() -> None:
    """Kernels launched after this may read what was written before it without waiting."""
    launch(_nothing, (1,), 0)
