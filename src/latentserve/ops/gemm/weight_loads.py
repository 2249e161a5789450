"""How kernels read a weight, whatever its format."""

from typing import Any

import triton
import triton.language as tl

from latentserve.ops.quant.e4m3 import loadable
from latentserve.ops.quant.scaling import load_run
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


@triton.jit
def prefetch_rows(values: tl.tensor, rows: tl.tensor, STORED_COLUMNS: tl.constexpr) -> None:
    LINE: tl.constexpr = 1024 // values.dtype.element_ty.primitive_bitwidth
    for start in tl.static_range(0, STORED_COLUMNS, 32 * LINE):
        columns = tl.minimum(start + tl.arange(0, 32) * LINE, STORED_COLUMNS - 1)
        prefetch(values + rows[:, None] * STORED_COLUMNS + columns[None, :])


@triton.jit
def output_rows(block: tl.tensor, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """The weight rows behind a block of outputs. Gate and up rows alternate, so that one product yields both."""
    index = tl.arange(0, ROWS)
    if GATED:
        rows = tl.minimum(block * (ROWS // 2) + index // 2, OUTPUTS - 1) + index % 2 * OUTPUTS
    else:
        rows = tl.minimum(block * ROWS + index, OUTPUTS - 1)
    return rows.to(tl.int64)


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT)
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    return gate * tl.sigmoid(gate) * up
