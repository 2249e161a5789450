"""A matrix as it is stored on the device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

# How a GEMM with many tokens quantises its input for the eight-bit tensor cores: not at all; with scales that each
# token's values give, as they are or raised to a power of two; or with the checkpoint's one scale.
Activations = Literal["plain", "dynamic", "power_of_two", "static"]


@dataclass(frozen=True)
class Weight:
    """A [rows, columns] matrix that maps `columns` inputs to `rows` outputs.

    Fused projections are stacked by rows, and so are experts: expert `e` of `E` is the e-th of E equal runs of rows.
    """

    values: Tensor  # contiguous
    rows: int
    columns: int

    @property
    def nbytes(self) -> int:
        """What a GEMM reads of it."""
        return sum(tensor.nbytes for tensor in self.stacked().values())

    def stacked(self) -> dict[str, Tensor]:
        """The fields whose first dimension follows the rows."""
        return {"values": self.values}

    @property
    def is_packed(self) -> bool:
        """Whether a stored element holds several columns, as in the four-bit formats."""
        return self.values.shape[1] != self.columns

    def expand(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        """The values that these rows stand for."""
        return self.values[rows].to(dtype)

    def with_plain_input(self) -> "Weight":
        """The same matrix, for GEMMs that must not quantise their input."""
        return self


@dataclass(frozen=True)
class Encoding(ABC):
    """What the operations need to know of a format. The formats themselves are in `checkpoint.formats`."""

    activations: Activations

    @abstractmethod
    def decode(self, values: Tensor) -> Tensor:
        """Rows of `Quantised.values` as float32, before scaling."""

    @abstractmethod
    def tile_loader(self) -> Any:
        """The Triton function through which kernels read such a weight: see `gemm.weight_loads.load_plain`."""

    def decode_scales(self, scales: Tensor) -> Tensor:
        return scales.float()

    def decode_zeros(self, scales: Tensor) -> Tensor | None:
        """The blocks' zero points, if the format keeps any with its scales."""
        return None


@dataclass(frozen=True)
class Quantised(Weight):
    """Element (i, j) is its decoded value times the scale (i // block[0], j // block[1]). Edge blocks are shorter.

    A format may also take the block's zero point off the value, or multiply the product by a scale for the row.
    """

    encoding: Encoding
    scales: Tensor  # contiguous
    block: tuple[int, int]
    input_scale: Tensor | None = None  # [1] float32, for static activations
    row_scales: Tensor | None = None  # [rows] float32. A tile loader leaves them to its caller.

    def stacked(self) -> dict[str, Tensor]:
        of_rows = {} if self.row_scales is None else {"row_scales": self.row_scales}
        return {"values": self.values, "scales": self.scales} | of_rows

    def expand(self, dtype: torch.dtype, rows: slice = slice(None)) -> Tensor:
        scale_rows = torch.arange(*rows.indices(len(self.values)), device=self.values.device) // self.block[0]
        values, scales = self.encoding.decode(self.values[rows]), self.scales[scale_rows]
        if (zeros := self.encoding.decode_zeros(scales)) is not None:
            values = values - self._by_column(zeros)
        values = values * self._by_column(self.encoding.decode_scales(scales))
        return (values if self.row_scales is None else values * self.row_scales[rows, None]).to(dtype)

    @property
    def input_format(self) -> tuple[torch.dtype, int]:
        """The type of its quantised input, and how many columns of that share a scale."""
        return (torch.float8_e4m3fn, self.columns) if self.is_packed else (self.values.dtype, self.block[1])

    def _by_column(self, blocks: Tensor) -> Tensor:
        return blocks.repeat_interleave(self.block[1], 1)[:, : self.columns]

    def with_plain_input(self) -> "Quantised":
        return replace(self, encoding=replace(self.encoding, activations="plain"))
