"""Parts of stored matrices, and how their scale blocks are cut so that the parts can be stacked."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.checkpoint.formats import WHOLE, Format
from latentserve.errors import ConfigError


class Part(NamedTuple):
    """Some rows and columns of one stored matrix."""

    module: str  # the matrix is `module`.weight
    shape: tuple[int, int]  # of the whole matrix
    rows: range
    columns: range

    def slices(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)


def count_blocks(shape: tuple[int, int], block: tuple[int, int]) -> tuple[int, int]:
    rows, columns = (1 if step == WHOLE else -(-size // step) for size, step in zip(shape, block, strict=True))
    return rows, columns


def common_columns(format: Format, parts: Sequence[Part]) -> int:
    """The widest group that no part's stored blocks cut. A part's end counts too, so that all ranks agree."""
    width = gcd(format.largest_block[1], format.block[1])
    if format.block[1] == WHOLE:
        return width or len(parts[0].columns)
    return gcd(width, *(gcd(part.columns.start, part.columns.stop % part.shape[1]) for part in parts))


def cuts_below(format: Format, parts: Sequence[Part], columns: int) -> bool:
    """Whether the parts' ends would cut the format's scale blocks to fewer columns than these."""
    return common_columns(format, parts) < min(columns, format.largest_block[1] or columns)


def common_block(format: Format, parts: Sequence[Part]) -> tuple[int, int]:
    """The largest block of the stacked parts that lies within one stored block, wherever it is."""
    by_columns = list({(part.shape, part.columns): part for part in parts}.values())  # experts are alike
    for part in by_columns:
        ragged_words = format.packing > 1 and len(part.columns) % format.fewest_columns
        if ragged_words or cuts_below(format, [part], format.fewest_columns):
            raise ConfigError(
                f"The {part.shape[1]} columns of {part.module} cannot be taken in runs of {len(part.columns)}: "
                f"its quantised format needs multiples of {format.fewest_columns}. Use a smaller "
                "tensor_parallel_size, or a checkpoint in another format."
            )
    starts = [part.rows.start for part in parts] if format.block[0] != WHOLE else []
    height = gcd(format.largest_block[0], format.block[0], *starts, *(len(part.rows) for part in parts[:-1]))
    return height, common_columns(format, by_columns)


def recut_scales(scales: Tensor, stored: tuple[int, int], part: Part, block: tuple[int, int]) -> Tensor:
    """From the scales of a whole matrix in `stored` blocks, those of its part in smaller blocks."""
    for dim, (span, old, new) in enumerate(zip((part.rows, part.columns), stored, block, strict=True)):
        if old == new:
            scales = scales.narrow(dim, span.start // old, len(span[::old]))
        else:
            starts = torch.arange(span.start, span.stop, new, device=scales.device)
            scales = scales.index_select(dim, starts // (old or span.stop))
    return scales
