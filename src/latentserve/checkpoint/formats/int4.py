"""INT4 with a scale for each group of a row: compressed-tensors' packed format, as in Kimi K2.5.

Column 8j + k is in bits 4k to 4k + 3 of word j, and stands for its nibble minus 8.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from latentserve.checkpoint.formats import nibbles
from latentserve.checkpoint.packing import Packing
from latentserve.checkpoint.shards import TORCH_DTYPES


class Int4(nibbles.FourBitInteger):
    stored = Packing("weight_packed", "I32", (1, 8))
    unread_names = ("weight_shape",)
    layouts = ("pack-quantized",)
    largest_block = (1, 128)

    def tile_loader(self) -> Any:
        return _load_tile

    def decode(self, values: Tensor) -> Tensor:
        return nibbles.codes(values).float() - 8

    def scale_dtype(self, stored_dtypes: set[str]) -> torch.dtype:
        # With groups of 32, float32 would add a ninth to the bytes that a GEMM reads.
        return torch.float32 if len(stored_dtypes) > 1 else TORCH_DTYPES[min(stored_dtypes, default="BF16")]


FORMAT = Int4

if find_spec("triton"):  # the references do without it
    import triton
    import triton.language as tl

    from latentserve.ops.gemm.weight_loads import join_planes, load_run, load_scales, nibble_planes, scale_groups
    from latentserve.ops.runtime.policy import ON_GPU

    # Put into the mantissa of 128, a nibble reads as 128 plus itself. Then 136 is taken off, for two values at once.
    _EXPAND = tl.constexpr(
        "{ .reg .b32 t, one, offset; mov.b32 one, 0x3F803F80; mov.b32 offset, 0xC308C308;"
        + "".join(
            f"shr.u32 t, $4, {4 * plane}; lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA;"
            f"fma.rn.bf16x2 ${plane}, t, one, offset;"
            for plane in range(4)
        )
        + "}"
    )

    @triton.jit
    def _load_tile(
        values: tl.tensor,
        scales: tl.tensor,
        rows: tl.tensor,
        start: tl.tensor,
        COLUMNS: tl.constexpr,
        SCALE_BLOCK: tl.constexpr,
        BLOCK: tl.constexpr,
    ) -> tl.tensor:
        words = load_run(values + rows * (COLUMNS // 4), start // 4, COLUMNS // 4, BLOCK // 4)
        if ON_GPU:
            tile = join_planes(
                *tl.inline_asm_elementwise(_EXPAND, "=r,=r,=r,=r,r", [words], (tl.bfloat16,) * 4, True, 2)
            )
        else:
            tile = join_planes(*nibble_planes(words)).to(tl.float32) - 8
        return scale_groups(tile, load_scales(scales, rows, start, COLUMNS, SCALE_BLOCK, BLOCK))
