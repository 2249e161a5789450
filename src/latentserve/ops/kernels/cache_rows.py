"""Reading and writing cached rows, plain or in eight bits. FP8 travels as bytes, since sm_80 has no such type."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from latentserve.ops import cache_rows
from latentserve.ops.kernels.overlap import ON_GPU

_SMALLEST_RANGE = tl.constexpr(cache_rows.SMALLEST_RANGE)


def as_bytes(values: Tensor) -> Tensor:
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    """float32 within +-448 to bytes, rounding to nearest even."""
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # the sum's last place is e4m3's smallest step
    return (tl.where(size < 0.015625, subnormal, normal) | tl.where(x < 0, 0x80, 0)).to(tl.uint8)


@triton.jit
def decode_e4m3(stored: tl.tensor) -> tl.tensor:
    """Bytes to float16, exactly."""
    if ON_GPU and cuda_capability_geq(8, 9):
        x = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = stored.to(tl.uint16)
        x = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0
    return x


@triton.jit
def load_unscaled(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cached values before their scales, which is exact in any 16-bit type. Masked ones are zero."""
    stored = tl.load(pointers, mask, other=0)
    if stored.dtype == tl.uint8:
        stored = decode_e4m3(stored)
    return stored.to(DTYPE)


@triton.jit
def store_parts(
    x: tl.tensor,
    real: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    fixed_scales: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    column: tl.tensor,
    ROW_WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write x, [parts, BLOCK] float32 and zero past `WIDTH`, into one row. `real`, `part`, `column`: [parts, 1]."""
    columns = tl.arange(0, x.shape[1])[None, :]
    if scales is not None:
        LARGEST: tl.constexpr = 448.0 if values.dtype.element_ty == tl.uint8 else 127.0
        if fixed_scales is None:
            scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), _SMALLEST_RANGE) / LARGEST
        else:
            scale = tl.load(fixed_scales + part, real, other=1.0)
        tl.store(scales + row * PARTS + part, scale, real)
        x = tl.minimum(tl.maximum(x / scale, -LARGEST), LARGEST)
        if values.dtype.element_ty == tl.uint8:
            x = encode_e4m3(x)
        else:
            x = tl.floor(x + 0.5).to(tl.int8)
    tl.store(values + row * ROW_WIDTH + column + columns, x, real & (columns < WIDTH))
