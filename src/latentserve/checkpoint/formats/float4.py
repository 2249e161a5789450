"""FP4 (E2M1) with a power-of-two scale for each 32 columns, as in DeepSeek V4's routed experts.

The low nibble of a byte is the even column. A scale is kept as its exponent byte (E8M0).
"""

import torch
from torch import Tensor

from latentserve.checkpoint.formats import Format

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of the codes 0 to 7; bit 3 is the sign


class Float4(Format):
    stored_dtype = "I8"
    dtype = torch.int8
    packing = 2
    stored_scale_dtypes = ("F8_E8M0",)
    largest_block = (1, 32)
    fewest_columns = 32

    def supports_block(self) -> bool:
        return self.block == self.largest_block

    def decode(self, values: Tensor) -> Tensor:
        magnitudes = torch.tensor(_MAGNITUDES, device=values.device)
        codes = torch.stack([values & 15, (values >> 4) & 15], -1).flatten(1)
        return torch.cat([magnitudes, -magnitudes])[codes.int()]

    def draw(self, values: Tensor, generator: torch.Generator) -> float:
        values.view(torch.uint8).random_(generator=generator)
        return (sum(magnitude**2 for magnitude in _MAGNITUDES) / 8) ** 0.5

    def scale_dtype(self, stored_dtypes: set[str]) -> torch.dtype:
        return torch.uint8

    def encode_scales(self, scales: Tensor) -> Tensor:
        return scales.to(torch.float8_e8m0fnu).view(torch.uint8)

    def decode_scales(self, scales: Tensor) -> Tensor:
        return scales.view(torch.float8_e8m0fnu).float()


FORMAT = Float4
