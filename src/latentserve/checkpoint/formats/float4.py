"""MXFP4: E2M1 codes with a power-of-two scale for each 32 columns, as in DeepSeek V4's routed experts.

The low nibble of a byte is the even column. A scale is kept as its exponent byte (E8M0). Beside FP8 activations it is
relative to the largest of its row, as `ops.gemm.float4` needs it.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from latentserve.checkpoint.formats import nibbles
from latentserve.checkpoint.packing import Packing

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of the codes 0 to 7; bit 3 is the sign


def decode(values: Tensor) -> Tensor:
    magnitudes = torch.tensor(_MAGNITUDES, device=values.device)
    codes = nibbles.codes(values).int()
    return torch.cat([magnitudes, -magnitudes]).index_select(0, codes.flatten()).view_as(codes)


def place_plane(plane: int) -> str:
    """PTX that leaves two codes of the words in $4 in the register t, each as the bfloat16 of its value over 2^126.

    An integer product copies a nibble to the sign's place and to where exponent and mantissa meet, and a mask clears
    the rest. Each instruction serves both values.
    """
    return (
        f"shr.u32 t, $4, {plane // 2 * 8}; and.b32 t, t, {0x000F000F << plane % 2 * 4};"
        f"mul.lo.u32 t, t, {0x1040 >> plane % 2 * 4}; and.b32 t, t, 0x81C081C0;"
    )


class Float4(nibbles.FourBit):
    stored = Packing("weight_packed", "U8", (1, 2))
    stored_scale_dtypes = ("F8_E8M0", "U8")
    layouts = ("mxfp4-pack-quantized",)
    largest_block = (1, 32)

    @property
    def row_scale_factor(self) -> float | None:
        return None if self.activations == "plain" else 1.0

    def factor_rows(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        largest = scales.amax(1)
        return 127 - (largest[:, None] - scales).clamp_(max=126), self.decode_scales(largest)

    def supports_block(self) -> bool:
        return self.block == self.largest_block

    def tile_loader(self) -> Any:
        return _load_tile

    def decode(self, values: Tensor) -> Tensor:
        return decode(values)

    def scale_dtype(self, stored_dtypes: set[str]) -> torch.dtype:
        return torch.uint8

    def encode_scales(self, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        return scales if scales.dtype == torch.uint8 else scales.to(torch.float8_e8m0fnu).view(torch.uint8)

    def decode_scales(self, scales: Tensor) -> Tensor:
        return scales.view(torch.float8_e8m0fnu).float()


FORMAT = Float4

if find_spec("triton"):  # the references do without it
    import triton
    import triton.language as tl

    from latentserve.ops.gemm.weight_loads import join_planes, load_run, load_scales, nibble_planes, scale_groups
    from latentserve.ops.runtime.policy import ON_GPU

    _EXPAND = tl.constexpr(
        "{ .reg .b32 t, gain, zero; mov.b32 gain, 0x7E807E80; mov.b32 zero, 0x80008000;"
        + "".join(f"{place_plane(plane)}fma.rn.bf16x2 ${plane}, t, gain, zero;" for plane in range(4))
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
        exponents = load_scales(scales, rows, start, COLUMNS, SCALE_BLOCK, BLOCK)
        if ON_GPU:
            tile = join_planes(
                *tl.inline_asm_elementwise(_EXPAND, "=r,=r,=r,=r,r", [words], (tl.bfloat16,) * 4, True, 2)
            )
            powers = (exponents.to(tl.uint16) << 7).to(tl.bfloat16, bitcast=True)
        else:
            codes = join_planes(*nibble_planes(words)).to(tl.int32)
            tile = ((codes >> 3 << 31) | ((codes & 7) << 22)).to(tl.float32, bitcast=True) * 2.0**126
            powers = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        return scale_groups(tile, powers)
