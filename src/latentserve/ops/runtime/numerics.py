"""Floats as integers that sort alike, for exact searches and for the integer reductions that a warp does at once."""

import math

import triton
import triton.language as tl

# Kernels exponentiate to the base 2, which takes the hardware one instruction.
LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST_KEY = tl.constexpr(-(2**31))


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    bits = (x + 0.0).to(tl.int32, bitcast=True)  # the sum turns -0 into 0
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def from_key(key: tl.tensor) -> tl.tensor:
    return (key ^ ((key >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def first_largest(keys: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest key, and the lowest index at which it stands."""
    best = tl.max(keys)
    return best, tl.min(tl.where(keys == best, index, 0x7FFFFFFF))
