"""Rows of an attention cache, plain or in eight bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.quant.reference import LARGEST, SMALLEST_RANGE


class CacheRows(NamedTuple):
    """A row is cut into parts (the latent and its RoPE key; or heads), and eight-bit rows have a scale for each."""

    values: Tensor  # [rows, width], contiguous
    scales: Tensor | None = None  # [rows, parts] float32
    fixed_scales: Tensor | None = None  # [parts] float32: the checkpoint's, used instead of each token's own

    def write(self, rows: Tensor, parts: list[Tensor]) -> None:
        """Reference. parts: each [tokens, its width]. The row -1 is padding."""
        real = rows >= 0
        values = torch.cat(parts, -1)
        if self.scales is not None:
            largest = LARGEST[self.values.dtype]
            scales = torch.stack([part.abs().amax(-1) for part in parts], -1).float().clamp(min=SMALLEST_RANGE)
            scales = scales / largest if self.fixed_scales is None else self.fixed_scales.expand_as(scales)
            self.scales[rows[real]] = scales[real]
            values = (values / _spread(scales, [part.shape[-1] for part in parts])).clamp(-largest, largest)
            values = values if self.values.is_floating_point() else (values + 0.5).floor()
        self.values[rows[real]] = values[real].to(self.values.dtype)

    def read(self, rows: Tensor, widths: list[int], dtype: torch.dtype) -> Tensor:
        """Reference: [len(rows), width]."""
        values = self.values.index_select(0, rows)
        return (values if self.scales is None else values.float() * _spread(self.scales[rows], widths)).to(dtype)


def _spread(scales: Tensor, widths: list[int]) -> Tensor:
    return scales.repeat_interleave(torch.tensor(widths, device=scales.device), -1)
