"""FP8 (e4m3) on every GPU. Triton has no such type before sm_89, so there a kernel gets the bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.quant import reference
from latentserve.ops.runtime.policy import policy

SMALLEST_RANGE = tl.constexpr(reference.SMALLEST_RANGE)


def loadable(values: Tensor) -> Tensor:
    """Any tensor, as this GPU's kernels can take it."""
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn and not policy().fp8 else values


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What was loaded from a `loadable` tensor, as `dtype`."""
    if x.dtype == tl.uint8:
        # In float16's places, the same sign, exponent and mantissa stand for a 256th of the value.
        bits = x.to(tl.uint16)
        x = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    elif x.dtype == tl.float8e4nv:
        x = x.to(tl.float16)
    if x.dtype == tl.float16 and dtype == tl.bfloat16:
        x = x.to(tl.float32)  # Triton 3.9 would convert directly, with an instruction that is far slower than these two
    return x.to(dtype)


@triton.jit
def row_range(x: tl.tensor) -> tl.tensor:
    """Each row's largest size, [rows, 1]. A NaN wins, as it does not among floats: clamping hides it in the values."""
    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    largest = tl.max(bits, 1, keep_dims=True).to(tl.float32, bitcast=True)
    return tl.where(largest < SMALLEST_RANGE, SMALLEST_RANGE, largest)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to e4m3 (`dtype` is that or uint8): to the nearest, ties to even, saturating at 448."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Beside 2^14, float32 counts in e4m3's subnormal steps.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8).to(dtype, bitcast=True)
