"""MXFP4 weights on the FP8 tensor cores, beside an input that has one scale for each token.

A code times its scale is an E5M2 value, since that scale is relative to the largest of its row. This is exact while
they differ by at most 2^26, and beyond that wrong by less than 2^-23 of the largest. The eight magnitudes under a scale
make a table of eight bytes, in which `prmt` looks up four codes at once.
"""

import triton
import triton.language as tl

from latentserve.ops.quant.kernels import FLOAT4_GROUP
from latentserve.ops.runtime.policy import ON_GPU

# 0, 0.5, 1, 1.5 and 2, 3, 4, 6 in E5M2, over `UNIT`. Taking 4 off a byte halves its value.
_SMALL, _LARGE, UNIT, _MOST_HALVINGS = map(tl.constexpr, (0x72706C00, 0x7A787674, 2.0**-13, 26))
_LOOK_UP = tl.constexpr(
    "{ .reg .b32 codes, moved, signs, low, high; and.b32 codes, $2, 0x77777777; shl.b32 moved, $2, 4;"
    "prmt.b32 low, $3, $4, codes; shr.u32 codes, codes, 16; prmt.b32 high, $3, $4, codes;"
    "prmt.b32 signs, moved, $2, 0x5140; lop3.b32 low, signs, 0x80808080, low, 0xEA;"
    "prmt.b32 signs, moved, $2, 0x7362; lop3.b32 $1, signs, 0x80808080, high, 0xEA; mov.b32 $0, low; }"
)


@triton.jit
def _look_up(words: tl.tensor, small: tl.tensor, large: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bytes of each word's first four nibbles, and those of its last four."""
    if ON_GPU:
        halves = tl.inline_asm_elementwise(_LOOK_UP, "=r,=r,r,r,r", [words, small, large], (tl.int32,) * 2, True, 1)
    else:
        halves = ()
        for half in tl.static_range(2):
            found = tl.zeros_like(words)
            for byte in tl.static_range(4):
                code = words >> 16 * half + 4 * byte
                found |= (tl.where(code & 4 == 0, small, large) >> 8 * (code & 3) & 0xFF | (code & 8) << 4) << 8 * byte
            halves += (found,)
    return halves


@triton.jit
def load_float4_tile(words: tl.tensor, exponents: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """From pointers to each row's first 32-bit word and first exponent: [rows, BLOCK_K] E5M2.

    A group's columns are ordered so that each thread gets all those of one scale, and makes one table for them.
    """
    ROWS: tl.constexpr = words.shape[0]
    codes = tl.reshape(tl.load(words + tl.arange(0, BLOCK_K // 8)[None, :]), (ROWS, BLOCK_K // 32, 4))
    halvings = 127 - tl.load(exponents + tl.arange(0, BLOCK_K // 32)[None, :]).to(tl.int32)
    halvings = tl.minimum(halvings, _MOST_HALVINGS)[:, :, None]
    found = tl.join(*_look_up(codes, _SMALL - halvings * 0x04040400, _LARGE - halvings * 0x04040404))
    even = tl.join(found.to(tl.int8), (found >> 16).to(tl.int8))
    odd = tl.join((found >> 8).to(tl.int8), (found >> 24).to(tl.int8))
    tile = tl.permute(tl.reshape(tl.join(even, odd), (ROWS, BLOCK_K // FLOAT4_GROUP, 4, 8, 4)), (0, 1, 3, 2, 4))
    return tl.reshape(tile, (ROWS, BLOCK_K)).to(tl.float8e5, bitcast=True)


@triton.jit
def dot_float4(
    x: tl.tensor,
    x_scales: tl.tensor,
    real: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Like `dot_float8`, which says why steps are summed apart. The weight is always the left operand."""
    words = values.to(tl.pointer_type(tl.int32)) + rows[:, None] * (COLUMNS // 8)
    exponents = scales + rows[:, None] * (COLUMNS // 32)
    of_inputs, of_rows = tl.load(x_scales), tl.load(row_scales + rows)
    acc = tl.zeros((rows.shape[0], x.shape[0]), tl.float32)
    for step in range(first, stop):
        inputs = tl.load(x + step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :], real[:, None], other=0.0)
        tile = load_float4_tile(words + step * (BLOCK_K // 8), exponents + step * (BLOCK_K // 32), BLOCK_K)
        acc += tl.dot(tile, tl.trans(inputs))
    return tl.trans(acc * of_rows[:, None]) * (of_inputs * UNIT)[:, None]
