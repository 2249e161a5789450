"""How kernels read a weight, whatever its format, and what the formats' tile loaders are made of."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.quant.e4m3 import loadable, widen
from latentserve.ops.runtime.pdl import prefetch
from latentserve.ops.weight import Quantised, Weight


@triton.jit
def load_plain(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A tile loader: the values of these rows (int64, all valid) in `BLOCK` columns from `start`, a multiple of it.

    Columns past the end are finite. The caller casts the tile to the type that it computes in.
    """
    return load_run(values + rows * COLUMNS, start, COLUMNS, BLOCK)


def weight_arguments(weight: Weight) -> dict[str, Any]:
    """The arguments by which every kernel takes a weight."""
    shape = {"values": loadable(weight.values), "COLUMNS": weight.columns, "STORED_COLUMNS": weight.values.shape[1]}
    if isinstance(weight, Quantised):
        return shape | {"scales": weight.scales, "SCALE_BLOCK": weight.block, "LOAD": weight.encoding.tile_loader()}
    return shape | {"scales": None, "SCALE_BLOCK": None, "LOAD": load_plain}


def row_scales_of(weight: Weight) -> Tensor | None:
    """One more argument of the kernels that take four-bit weights."""
    return weight.row_scales if isinstance(weight, Quantised) else None


@triton.jit
def slot_of(expert: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Which run of the weight's rows holds this expert, as int64. See `Experts.fetch`."""
    if slots is not None:
        expert = tl.load(slots + expert, volatile=True)  # some callers have not waited themselves
    return expert.to(tl.int64)


@triton.jit
def scale_rows(tile: tl.tensor, row_scales: tl.tensor, rows: tl.tensor) -> tl.tensor:
    if row_scales is not None:
        tile = tile.to(tl.float32) * tl.load(row_scales + rows)[:, None]
    return tile


@triton.jit
def prefetch_rows(values: tl.tensor, rows: tl.tensor, STORED_COLUMNS: tl.constexpr) -> None:
    LINE: tl.constexpr = 1024 // values.dtype.element_ty.primitive_bitwidth
    for start in tl.static_range(0, STORED_COLUMNS, 32 * LINE):
        columns = tl.minimum(start + tl.arange(0, 32) * LINE, STORED_COLUMNS - 1)
        prefetch(values + rows[:, None] * STORED_COLUMNS + columns[None, :])


@triton.jit
def prefetch_columns(starts: tl.tensor, first: tl.tensor, stop: tl.tensor) -> None:
    """Some stored columns of the rows that begin at `starts`."""
    LINE: tl.constexpr = 1024 // starts.dtype.element_ty.primitive_bitwidth
    for start in range(first, stop, 4 * LINE):
        prefetch(starts[:, None] + tl.minimum(start + tl.arange(0, 4) * LINE, stop - 1)[None, :])


@triton.jit
def output_rows(block: tl.tensor, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The weight rows behind a block of outputs. Gate and up rows alternate, so that one GEMM yields both."""
    index = tl.arange(0, ROWS)
    if GATED:
        rows = tl.minimum(block * (ROWS // 2) + index // 2, OUTPUTS - 1) + index % 2 * OUTPUTS
    else:
        rows = tl.minimum(block * ROWS + index, OUTPUTS - 1)
    return rows.to(tl.int64)


@triton.constexpr_function
def _is_soft(limit: Any) -> bool:
    return limit is not None and not isinstance(limit, int | float)


@triton.jit
def _soft_cap(x: tl.tensor, BOUND: tl.constexpr) -> tl.tensor:
    """BOUND * tanh(x / BOUND)."""
    return tl.sigmoid(x * (2 / BOUND)) * (2 * BOUND) - BOUND


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    if _is_soft(LIMIT):
        result = _soft_cap(gate, LIMIT[0]) * tl.sigmoid(gate) * _soft_cap(up, LIMIT[1])
    else:
        if LIMIT is not None:
            gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike `minimum`, this keeps a NaN
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = gate * tl.sigmoid(gate) * up
    return result


@triton.jit
def load_run(starts: tl.tensor, first: tl.tensor, LENGTH: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`COUNT` elements from `first` on, a multiple of it, of rows that begin at `starts`. Zeros follow a row's end."""
    index = first + tl.arange(0, COUNT)[None, :]
    if LENGTH % COUNT == 0:
        run = tl.load(starts[:, None] + index)
    else:
        run = tl.load(starts[:, None] + index, index < LENGTH, other=0.0)
    return run


@triton.jit
def load_scales(
    scales: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A tile's scales as they are stored: [rows, the tile's column groups]."""
    GROUP: tl.constexpr = SCALE_BLOCK[1]
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    scales += rows // SCALE_BLOCK[0] * GROUPS
    if GROUPS == 1:
        found = tl.load(scales[:, None])
    else:
        found = load_run(scales, start // GROUP, GROUPS, (BLOCK + GROUP - 1) // GROUP)
    return found


@triton.jit
def scale_groups(tile: tl.tensor, scales: tl.tensor) -> tl.tensor:
    groups = tl.reshape(tile, (tile.shape[0], scales.shape[1], tile.shape[1] // scales.shape[1]))
    return tl.reshape(groups * scales.to(tile.dtype)[:, :, None], tile.shape)


@triton.jit
def load_bytes(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The tile loader of the eight-bit formats."""
    tile = widen(load_run(values + rows * COLUMNS, start, COLUMNS, BLOCK), tl.float32)
    return scale_groups(tile, load_scales(scales, rows, start, COLUMNS, SCALE_BLOCK, BLOCK))


@triton.jit
def nibble_planes(words: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return words & 15, (words >> 4) & 15, (words >> 8) & 15, (words >> 12) & 15


@triton.jit
def join_planes(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """From each word's four values to a tile, undoing `checkpoint.nibbles`' order. No value leaves its thread."""
    ROWS: tl.constexpr = first.shape[0]
    WORDS: tl.constexpr = first.shape[1]
    joined = tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (ROWS, WORDS // 8, 8, 4))
    return tl.reshape(tl.permute(joined, (0, 1, 3, 2)), (ROWS, WORDS * 4))
