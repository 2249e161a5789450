"""INT4 with a scale for each group of a row: compressed-tensors' packed format, as in Kimi K2.5.

Column 8j + k is in bits 4k to 4k + 3 of word j, and stands for its nibble minus 8.
"""

import torch
from torch import Tensor

from latentserve.checkpoint.formats import SCALE_DTYPES, Format


class Int4(Format):
    values_name = "weight_packed"
    stored_dtype = "I32"
    dtype = torch.int32
    packing = 8
    unread_names = ("weight_shape",)
    layouts = ("pack-quantized",)
    largest_block = (1, 128)
    fewest_columns = 32

    def decode(self, values: Tensor) -> Tensor:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=values.device)
        return ((values[..., None] >> shifts) & 15).flatten(1).float() - 8

    def draw(self, values: Tensor, generator: torch.Generator) -> float:
        values.view(torch.uint8).random_(generator=generator)
        return 16 / 12**0.5

    def scale_dtype(self, stored_dtypes: set[str]) -> torch.dtype:
        # With groups of 32, float32 would add a ninth to the bytes that a product reads.
        return torch.float32 if len(stored_dtypes) > 1 else SCALE_DTYPES[min(stored_dtypes, default="BF16")]


FORMAT = Int4
