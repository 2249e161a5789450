"""NVFP4: E2M1 codes, an E4M3 scale for each 16 columns, and a float32 scale for the whole matrix.

A code times its E4M3 scale is exact in bfloat16. The matrix's scale is kept for each row, so that matrices stack, and
multiplies a GEMM's sums. On the device a scale's byte has no sign and five bits of exponent (E5M3): that holds every
E4M3 value without subnormals, so one integer multiply-add makes it a bfloat16.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from latentserve.checkpoint.formats import float4, nibbles
from latentserve.checkpoint.packing import Packing

_LOWEST_EXPONENT = 97  # the biased exponent of the byte 0. The highest is then 128, and times 2^126 still finite.


class NVFP4(nibbles.FourBit):
    stored = Packing("weight_packed", "U8", (1, 2))
    stored_scale_dtypes = ("F8_E4M3",)
    layouts = ("nvfp4-pack-quantized",)
    largest_block = (1, 16)
    row_scale_factor = 128.0  # brings 448 down to that highest exponent

    def supports_block(self) -> bool:
        return self.block == self.largest_block

    def tile_loader(self) -> Any:
        return _load_tile

    def decode(self, values: Tensor) -> Tensor:
        return float4.decode(values)

    def scale_dtype(self, stored_dtypes: set[str]) -> torch.dtype:
        return torch.uint8

    def encode_scales(self, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        bits = (scales.float() / self.row_scale_factor).view(torch.int32)
        return ((bits >> 20) - (_LOWEST_EXPONENT << 3)).clamp_(min=0).to(torch.uint8)

    def decode_scales(self, scales: Tensor) -> Tensor:
        return ((scales.int() << 20) + (_LOWEST_EXPONENT << 23)).view(torch.float32) * (scales != 0)


FORMAT = NVFP4

if find_spec("triton"):  # the references do without it
    import triton
    import triton.language as tl

    from latentserve.ops.gemm.weight_loads import join_planes, load_run, load_scales, nibble_planes, scale_groups
    from latentserve.ops.runtime.policy import ON_GPU

    # Values come out over 2^126, and scales times 2^126, which saves `float4`'s first multiplication. A scale of zero
    # reads as 2^-32 of the largest, which is below the rounding of a float32 sum.
    _EXPAND = tl.constexpr(
        "{ .reg .b32 t;" + "".join(f"{float4.place_plane(plane)}mov.b32 ${plane}, t;" for plane in range(4)) + "}"
    )
    _EXPONENT = tl.constexpr(_LOWEST_EXPONENT + 126)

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
        bits = (load_scales(scales, rows, start, COLUMNS, SCALE_BLOCK, BLOCK).to(tl.uint16) << 4) + (_EXPONENT << 7)
        if ON_GPU:
            tile = join_planes(
                *tl.inline_asm_elementwise(_EXPAND, "=r,=r,=r,=r,r", [words], (tl.bfloat16,) * 4, True, 2)
            )
            factors = bits.to(tl.bfloat16, bitcast=True)
        else:
            codes = join_planes(*nibble_planes(words)).to(tl.int32)
            tile = ((codes >> 3 << 31) | ((codes & 7) << 22)).to(tl.float32, bitcast=True)
            factors = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        return scale_groups(tile, factors)
