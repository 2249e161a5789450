"""A point in a kernel across which the compilers move no work on a tensor."""

import triton
import triton.language as tl

from latentserve.ops.runtime.policy import ON_GPU


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """x itself, at no cost. If it has 16 bits, it is here in one layout, and packed two values to a register."""
    if ON_GPU and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x
