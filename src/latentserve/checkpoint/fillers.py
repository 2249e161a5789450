"""The ways of filling a quantised matrix: from quantised tensors, from plain ones, or with dummy values."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.checkpoint.blocks import Part, common_block, count_blocks, recut_scales
from latentserve.checkpoint.formats import Format, float8
from latentserve.checkpoint.shards import Stored, read_parts
from latentserve.checkpoint.stream import Copy
from latentserve.errors import ConfigError
from latentserve.ops.weight import Quantised

# Conversions work on about this many elements at once, which bounds their temporary memory.
_CHUNK = 1 << 24


class Source(NamedTuple):
    """A part that is stored in a format."""

    part: Part
    format: Format
    values: Stored
    scales: Stored
    input_scale: Stored | None


def split(weight: Quantised, parts: Sequence[Part]) -> list[Quantised]:
    """Views of the stacked parts."""
    heights = [len(part.rows) for part in parts]
    scales = weight.scales.split([-(-height // weight.block[0]) for height in heights])
    pieces = zip(heights, weight.values.split(heights), scales, strict=True)
    return [replace(weight, rows=height, values=values, scales=scales) for height, values, scales in pieces]


def copy_stored(source: Source, target: Quantised) -> list[Copy]:
    format = source.format

    def place_values(values: Tensor) -> None:
        target.values.copy_(format.arrange(values.to(target.values.device)))

    def place_scales(scales: Tensor) -> None:
        target.scales.copy_(_part_scales(source, scales, target.block))

    return [
        Copy(source.values, source.part.slices(format.stored_packing), place_values, target.values.nbytes),
        Copy(source.scales, (), place_scales, target.scales.nbytes),
    ]


def copy_expanded(source: Source, target: Tensor) -> Copy:
    """For a part of a matrix that has to be plain."""
    format, block = source.format, common_block(source.format, [source.part])

    def place(values: Tensor) -> None:
        scales = _part_scales(source, read_parts([(source.scales, ())])[0], block).to(target.device)
        rows, columns = target.shape
        weight = Quantised(format.arrange(values.to(target.device)), rows, columns, format, scales, block)
        for chunk in _chunks(rows, columns):
            target[chunk] = weight.expand(target.dtype, chunk)

    return Copy(source.values, source.part.slices(format.stored_packing), place, target.nbytes)


def copy_quantising(stored: Stored, part: Part, target: Quantised) -> Copy:
    """Quantise by the blocks of the whole matrix, so that the values do not depend on how it is split."""
    rows, columns = (
        _whole_blocks(span, size) for span, size in zip((part.rows, part.columns), part.shape, strict=True)
    )
    within = part._replace(rows=_shifted(part.rows, rows.start), columns=_shifted(part.columns, columns.start))

    def place(matrix: Tensor) -> None:
        chunks = [float8.quantise(matrix[chunk].to(target.values.device)) for chunk in _chunks(*matrix.shape)]
        values, scales = (torch.cat(pieces) for pieces in zip(*chunks, strict=True))
        target.values.copy_(values[within.slices()])
        target.scales.copy_(recut_scales(scales, float8.Float8.largest_block, within, target.block))

    return Copy(stored, (rows, columns), place, target.values.nbytes)


def copy_largest_scale(sources: Sequence[Stored], target: Tensor, factor: float = 1.0) -> list[Copy]:
    """Fill the target with the largest of some single scales, times the factor."""
    seen: list[float] = []

    def place(name: str, scale: Tensor) -> None:
        if not 0 < scale.item() < torch.inf:
            raise ConfigError(f"The scale {name} is {scale.item()}, not a positive number. Quantise the model again.")
        seen.append(scale.item())
        if len(seen) == len(sources):
            target.fill_(max(seen) * factor)

    return [Copy(stored, (), partial(place, stored.key), 0) for stored in sources]


def fill_dummy(weight: Quantised, format: Format, deviation: float, generator: torch.Generator) -> None:
    for chunk in _chunks(weight.rows, weight.columns // 4):
        drawn = format.draw(weight.values[chunk], generator)
    weight.scales.fill_(format.encode_scales(torch.tensor(deviation / drawn)).item())
    if weight.input_scale is not None:
        weight.input_scale.fill_(1 / 16)  # dummy activations have a deviation of about 1


def _part_scales(source: Source, scales: Tensor, block: tuple[int, int]) -> Tensor:
    format, part = source.format, source.part
    scales = format.encode_scales(scales).view(count_blocks(part.shape, format.block))
    return recut_scales(scales, format.block, part, block)


def _chunks(rows: int, columns: int) -> list[slice]:
    step = max(_CHUNK // columns // float8.BLOCK, 1) * float8.BLOCK
    return [slice(start, start + step) for start in range(0, rows, step)]


def _whole_blocks(span: range, size: int) -> slice:
    return slice(span.start - span.start % float8.BLOCK, min(span.stop + -span.stop % float8.BLOCK, size))


def _shifted(span: range, origin: int) -> range:
    return range(span.start - origin, span.stop - origin)
