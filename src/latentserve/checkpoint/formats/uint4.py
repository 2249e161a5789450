"""INT4 with a scale and a zero point for each group of a row: a value is (code - zero) x scale.

On the device one 32-bit word holds both, so that one load brings them: the float32 scale, with the zero point in place
of its four lowest bits. Those are empty in a scale that was stored in 16 bits.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from latentserve.checkpoint.formats import nibbles
from latentserve.checkpoint.packing import Packing


class UInt4(nibbles.FourBitInteger):
    stored = Packing("weight_packed", "I32", (1, 8))
    unread_names = ("weight_shape",)
    layouts = ("pack-quantized",)
    largest_block = (1, 128)

    def tile_loader(self) -> Any:
        return _load_tile

    def decode(self, values: Tensor) -> Tensor:
        return nibbles.codes(values).float()

    def scale_dtype(self, stored_dtypes: set[str]) -> torch.dtype:
        return torch.int32

    def encode_scales(self, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        return (scales.float().view(torch.int32) & ~15) | (8 if zeros is None else zeros)

    def decode_scales(self, scales: Tensor) -> Tensor:
        return (scales & ~15).view(torch.float32)

    def decode_zeros(self, scales: Tensor) -> Tensor:
        return scales & 15


FORMAT = UInt4

if find_spec("triton"):  # the references do without it
    import triton
    import triton.language as tl

    from latentserve.ops.gemm.weight_loads import join_planes, load_run, load_scales, nibble_planes
    from latentserve.ops.runtime.policy import ON_GPU

    # Put into the mantissa of 128, a nibble reads as 128 plus itself. So does the zero point, which is then taken off.
    _EXPAND = tl.constexpr(
        "{ .reg .b32 t;"
        + "".join(
            f"shr.u32 t, $4, {4 * plane}; lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA; mov.b32 ${plane}, t;"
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
        both = load_scales(scales, rows, start, COLUMNS, SCALE_BLOCK, BLOCK)
        zeros = (both & 15) | 0x4300
        if ON_GPU:
            tile = join_planes(
                *tl.inline_asm_elementwise(_EXPAND, "=r,=r,=r,=r,r", [words], (tl.bfloat16,) * 4, True, 2)
            )
            offsets = zeros.to(tl.int16).to(tl.bfloat16, bitcast=True)
            factors = both.to(tl.float32, bitcast=True).to(tl.bfloat16)  # the zero point can only break a tie
        else:
            tile = join_planes(*nibble_planes(words)).to(tl.float32) + 128
            offsets = (zeros << 16).to(tl.float32, bitcast=True)
            factors = (both & -16).to(tl.float32, bitcast=True)
        groups = tl.reshape(tile, (tile.shape[0], both.shape[1], BLOCK // both.shape[1]))
        return tl.reshape((groups - offsets[:, :, None]) * factors[:, :, None], tile.shape)
