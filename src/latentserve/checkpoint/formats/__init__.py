"""Weight formats. Each is one module, named as configs name its elements (`float8`, `int4`), with a `FORMAT` class."""

import pkgutil
from abc import abstractmethod
from dataclasses import dataclass
from importlib import import_module
from typing import ClassVar

import torch
from torch import Tensor

from latentserve.checkpoint.packing import Packing
from latentserve.ops.weight import Activations, Encoding

WHOLE = 0  # as a block's height or width: all of the matrix. It is also the number that `gcd` passes over.
SCALE_DTYPES = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class Format(Encoding):
    """How codes and their scales stand for a matrix."""

    block: tuple[int, int]  # the rows and columns that share a scale in the file

    stored: ClassVar[Packing]  # the values' tensor, unless a config's rule names another
    dtype: ClassVar[torch.dtype]  # of the values on the device
    packing: ClassVar[int] = 1  # columns in one of those
    stored_scale_dtypes: ClassVar[tuple[str, ...]] = SCALE_DTYPES
    layouts: ClassVar[tuple[str, ...]] = ()  # what compressed-tensors calls files in this format
    unread_names: ClassVar[tuple[str, ...]] = ()  # companions that may be there, and that say nothing new
    # On the device a scale serves at most this block, and at least that many columns.
    largest_block: ClassVar[tuple[int, int]]
    fewest_columns: ClassVar[int]
    supported_activations: ClassVar[tuple[Activations, ...]] = ("plain",)

    @property
    def row_scale_factor(self) -> float | None:
        """If rows have a scale too. On the device, this factor moves to it from the blocks' scales."""
        return None

    def factor_rows(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """For a format whose files have no such scale: the blocks' new scales, and the rows'."""
        raise NotImplementedError

    @abstractmethod
    def draw(self, values: Tensor, generator: torch.Generator) -> float:
        """Fill some rows with dummy values, and return the deviation that these have when decoded."""

    def supports_block(self) -> bool:
        rows, columns = self.block
        return rows in (1, WHOLE) and columns % self.fewest_columns == 0

    def arrange(self, stored: Tensor) -> Tensor:
        """Stored values in the order in which the device keeps them."""
        return stored

    def scale_dtype(self, stored_dtypes: set[str]) -> torch.dtype:
        """Of the scales on the device. The set is empty for dummy weights."""
        return torch.float32

    def encode_scales(self, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
        """The inverse of `decode_scales` and `decode_zeros`, but for a conversion to `scale_dtype`."""
        return scales.float()


def format_names() -> list[str]:
    """A format's module is named for its kind and bits. The others hold what formats share."""
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[-1].isdigit()]


def find_format(name: str) -> type[Format]:
    return import_module(f"{__name__}.{name}").FORMAT
