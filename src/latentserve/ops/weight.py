"""A matrix as it is stored on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Weight:
    """A [rows, columns] matrix that maps `columns` inputs to `rows` outputs.

    Fused projections are stacked by rows, and so are experts: expert `e` of `E` is the e-th of E equal runs of rows.
    """

    values: Tensor  # contiguous
    rows: int
    columns: int

    def expand(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """The values that these rows stand for."""
        return self.values[rows].to(dtype)
