"""INT8 with a scale for each row or for the whole matrix: compressed-tensors' W8A8."""

from typing import Any

import torch
from torch import Tensor

from latentserve.checkpoint.formats import WHOLE, Format
from latentserve.checkpoint.packing import Packing


class Int8(Format):
    stored = Packing("weight", "I8")
    dtype = torch.int8
    layouts = ("int-quantized", "naive-quantized")
    largest_block = (1, WHOLE)
    fewest_columns = 1
    supported_activations = ("plain", "dynamic", "static")

    def supports_block(self) -> bool:
        return self.block in ((1, WHOLE), (WHOLE, WHOLE))

    def decode(self, values: Tensor) -> Tensor:
        return values.float()

    def tile_loader(self) -> Any:
        from latentserve.ops.gemm.weight_loads import load_bytes

        return load_bytes

    def draw(self, values: Tensor, generator: torch.Generator) -> float:
        values.random_(-127, 128, generator=generator)
        return 255 / 12**0.5


FORMAT = Int8
