"""The ways of filling a quantised matrix: from quantised tensors, from plain ones, or with dummy values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from latentserve.checkpoint.blocks import Part, common_block, count_blocks, recut_scales
from latentserve.checkpoint.formats import Format, float8
from latentserve.checkpoint.scheme import Rule
from latentserve.checkpoint.shards import Stored, read_parts
from latentserve.checkpoint.stream import Copy
from latentserve.errors import ConfigError
from latentserve.ops.weight import Quantised, Weight

W = TypeVar("W", bound=Weight)

# Conversions work on about this many elements at once, which bounds their temporary memory.
_CHUNK = 1 << 24
_E4M3_NAN = 0x7F  # higher bytes have a sign


class Source(NamedTuple):
    """A part that is stored in a format."""

    part: Part
    rule: Rule
    values: Stored
    scales: Stored
    input_scale: Stored | None
    zeros: Stored | None = None
    matrix_scale: Stored | None = None

    def slices(self) -> tuple[slice, slice]:
        return self.rule.values.slices(self.part.rows, self.part.columns)


def split(pieces: Sequence[W], parts: Sequence[Part]) -> list[W]:
    """Views of the stacked parts. The pieces are consecutive runs of a matrix's rows, each of whole parts."""
    views, heights = [], (len(part.rows) for part in parts)
    for piece in pieces:
        start = 0
        while start < piece.rows:
            views.append(_rows_of(piece, start, start := start + next(heights)))
    return views


def _rows_of(weight: W, start: int, stop: int) -> W:
    stacked = {name: tensor[start:stop] for name, tensor in weight.stacked().items()}
    if isinstance(weight, Quantised):
        stacked["scales"] = weight.scales[start // weight.block[0] : -(-stop // weight.block[0])]
    return replace(weight, rows=stop - start, **stacked)  # type: ignore[arg-type]


def fill_through(device: torch.device, whole: W, pieces: Sequence[W], fill: Callable[[W], object]) -> None:
    """Pieces get the values that `fill` would give a matrix that is whole on the device."""
    if pieces[0] is whole:
        fill(whole)
        return
    made = {name: torch.empty_like(tensor, device=device) for name, tensor in whole.stacked().items()}
    fill(replace(whole, **made))  # type: ignore[arg-type]
    for name, tensor in made.items():
        targets = [piece.stacked()[name] for piece in pieces]
        for target, rows in zip(targets, tensor.split([len(target) for target in targets]), strict=True):
            target.copy_(rows)


def copy_stored(source: Source, target: Quantised, device: torch.device) -> list[Copy]:
    """Like the other fillers, it converts on the device, even for a target in host memory."""

    def place_values(values: Tensor) -> None:
        target.values.copy_(_part_values(source, values.to(device)))

    def place_scales(scales: Tensor) -> None:
        scales = _part_scales(source, scales, target.block, device)
        if target.row_scales is not None and source.matrix_scale:
            target.row_scales.fill_(_row_scale(source))
        elif target.row_scales is not None:
            scales, of_rows = source.rule.format.factor_rows(scales)
            target.row_scales.copy_(of_rows)
        target.scales.copy_(scales)

    return [
        Copy(source.values, source.slices(), place_values, target.values.nbytes),
        Copy(source.scales, (), place_scales, target.scales.nbytes),
    ]


def copy_expanded(source: Source, target: Tensor, device: torch.device) -> Copy:
    """For a part of a matrix that has to be plain."""
    format, block = source.rule.format, common_block(source.rule.format, [source.part])

    def place(values: Tensor) -> None:
        scales = _part_scales(source, _read(source.scales), block, device)
        rows, columns = target.shape
        row_scales = scales.new_full((rows,), _row_scale(source), dtype=torch.float32) if source.matrix_scale else None
        values = _part_values(source, values.to(device))
        weight = Quantised(values, rows, columns, format, scales, block, row_scales=row_scales)
        for chunk in _chunks(rows, columns):
            target[chunk] = weight.expand(target.dtype, chunk)

    return Copy(source.values, source.slices(), place, target.nbytes)


def copy_quantising(stored: Stored, part: Part, target: Quantised, device: torch.device) -> Copy:
    """Quantise by the blocks of the whole matrix, so that the values do not depend on how it is split."""
    rows, columns = (
        _whole_blocks(span, size) for span, size in zip((part.rows, part.columns), part.shape, strict=True)
    )
    within = part._replace(rows=_shifted(part.rows, rows.start), columns=_shifted(part.columns, columns.start))

    def place(matrix: Tensor) -> None:
        chunks = [float8.quantise(matrix[chunk].to(device)) for chunk in _chunks(*matrix.shape)]
        values, scales = (torch.cat(pieces) for pieces in zip(*chunks, strict=True))
        target.values.copy_(values[within.slices()])
        target.scales.copy_(recut_scales(scales, float8.Float8.largest_block, within, target.block))

    return Copy(stored, (rows, columns), place, target.values.nbytes)


def copy_largest_scale(sources: Sequence[Stored], target: Tensor, factor: float = 1.0) -> list[Copy]:
    """Fill the target with the largest of some single scales, times the factor."""
    seen: list[float] = []

    def place(name: str, scale: Tensor) -> None:
        seen.append(_positive(name, scale))
        if len(seen) == len(sources):
            target.fill_(max(seen) * factor)

    return [Copy(stored, (), partial(place, stored.key), 0) for stored in sources]


def check_group_index(stored: Stored, format: Format) -> Copy:
    def check(groups: Tensor) -> None:
        if (groups != torch.arange(len(groups), device=groups.device) // (format.block[1] or len(groups))).any():
            raise ConfigError(
                f"Tensor {stored.key} reorders the columns, which is not supported. "
                "Choose a checkpoint that was quantised with desc_act false."
            )

    return Copy(stored, (), check, 0)


def fill_dummy(weight: Quantised, format: Format, deviation: float, generator: torch.Generator) -> None:
    for chunk in _chunks(weight.rows, weight.columns // 4):
        drawn = format.draw(weight.values[chunk], generator)
    scale = deviation / drawn
    if weight.row_scales is not None and format.row_scale_factor:
        weight.row_scales.fill_(scale * format.row_scale_factor)
        scale = 1.0
    weight.scales.fill_(format.encode_scales(torch.tensor(scale)).item())
    if weight.input_scale is not None:
        weight.input_scale.fill_(1 / 16)  # dummy activations have a deviation of about 1


def _part_values(source: Source, stored: Tensor) -> Tensor:
    return source.rule.format.arrange(source.rule.values.values(stored, source.part.rows))


def _part_scales(source: Source, scales: Tensor, block: tuple[int, int], device: torch.device) -> Tensor:
    """Converted on the device: a large model has tens of billions."""
    rule, format, part = source.rule, source.rule.format, source.part
    blocks, scales, zeros = count_blocks(part.shape, format.block), scales.to(device), None
    if scales.dtype == torch.float8_e4m3fn and scales.view(torch.uint8).max().item() >= _E4M3_NAN:
        raise ConfigError(f"Tensor {source.scales.key} has a scale that is negative or NaN. Quantise the model again.")
    if rule.zeros and source.zeros:
        zeros = rule.zeros.by_rows(_read(source.zeros).to(device), range(blocks[0]))
    scales = format.encode_scales(scales.T if rule.values.transposed else scales.view(blocks), zeros)
    return recut_scales(scales, format.block, part, block)


def _row_scale(source: Source) -> float:
    stored, kind, factor = source.matrix_scale, source.rule.matrix_scale, source.rule.format.row_scale_factor
    assert stored and kind and factor
    scale = _read(stored)
    if kind.divides:
        return factor / _positive(stored.key, scale)
    return factor * _positive(stored.key, scale) if scale.item() else 0.0  # a matrix of zeros has no range


def _positive(name: str, scale: Tensor) -> float:
    if not 0 < scale.item() < torch.inf:
        raise ConfigError(f"The scale {name} is {scale.item()}, not a positive number. Quantise the model again.")
    return scale.item()


def _read(stored: Stored) -> Tensor:
    return read_parts([(stored, ())])[0].view(stored.shape)


def _chunks(rows: int, columns: int) -> list[slice]:
    step = max(_CHUNK // columns // float8.BLOCK, 1) * float8.BLOCK
    return [slice(start, start + step) for start in range(0, rows, step)]


def _whole_blocks(span: range, size: int) -> slice:
    return slice(span.start - span.start % float8.BLOCK, min(span.stop + -span.stop % float8.BLOCK, size))


def _shifted(span: range, origin: int) -> range:
    return range(span.start - origin, span.stop - origin)
