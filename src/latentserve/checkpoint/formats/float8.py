"""FP8 (E4M3) with a scale for each block of 128 x 128 or 32 x 32, as DeepSeek publishes it, or for each row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.checkpoint.formats import SCALE_DTYPES, WHOLE, Format
from latentserve.checkpoint.packing import Packing
from latentserve.ops.quant.reference import LARGEST, SMALLEST_RANGE

BLOCK = 128
_LARGEST = LARGEST[torch.float8_e4m3fn]


class Float8(Format):
    stored = Packing("weight", "F8_E4M3")
    dtype = torch.float8_e4m3fn
    stored_scale_dtypes = (*SCALE_DTYPES, "F8_E8M0")
    layouts = ("float-quantized", "naive-quantized")
    largest_block = (BLOCK, BLOCK)
    fewest_columns = 16
    supported_activations = ("plain", "dynamic", "power_of_two")

    def supports_block(self) -> bool:
        return self.block in ((BLOCK, BLOCK), (1, WHOLE), (WHOLE, WHOLE))

    def decode(self, values: Tensor) -> Tensor:
        return values.float()

    def tile_loader(self) -> Any:
        from latentserve.ops.gemm.weight_loads import load_bytes

        return load_bytes

    def draw(self, values: Tensor, generator: torch.Generator) -> float:
        deviation = _LARGEST / 8
        values.copy_(torch.empty_like(values, dtype=torch.float32).normal_(0, deviation, generator=generator))
        return deviation


def quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return values, and a scale for each block that maps its largest magnitude to the format's."""
    rows, columns = matrix.shape
    blocks = functional.pad(matrix.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = blocks.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=SMALLEST_RANGE) / _LARGEST
    values = (blocks / scales).clamp_(-_LARGEST, _LARGEST).to(Float8.dtype)
    return values.flatten(2).flatten(0, 1)[:rows, :columns], scales[:, 0, :, 0]


FORMAT = Float8
