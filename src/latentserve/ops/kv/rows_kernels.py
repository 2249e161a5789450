"""Reading and writing cached rows, plain or in eight bits. FP8 travels as bytes, since sm_80 has no such type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.quant.e4m3 import narrow, widen
from latentserve.ops.quant.reference import SMALLEST_RANGE
from latentserve.ops.runtime.policy import target_is_at_least

_SMALLEST_RANGE = tl.constexpr(SMALLEST_RANGE)


def as_bytes(values: Tensor) -> Tensor:
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values


@triton.jit
def load_unscaled(pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cached values before their scales, which is exact in any 16-bit type. Masked ones are zero."""
    stored = tl.load(pointers, mask, other=0)
    if target_is_at_least(8, 9):
        if stored.dtype == tl.uint8:
            stored = stored.to(tl.float8e4nv, bitcast=True)
    return widen(stored, DTYPE)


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
            x = narrow(x, tl.uint8)
        else:
            x = tl.floor(x + 0.5).to(tl.int8)
    tl.store(values + row * ROW_WIDTH + column + columns, x, real & (columns < WIDTH))
