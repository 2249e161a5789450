"""A whole quantised weight in the activations' type, for a weight-only GEMM that is large enough for cuBLAS."""

import torch
import triton
import triton.language as tl

from latentserve.ops.gemm.weight_loads import output_rows, row_scales_of, scale_rows, weight_arguments
from latentserve.ops.runtime.launch import cdiv, launch
from latentserve.ops.weight import Weight

_ROWS, _COLUMNS = 16, 256


@triton.jit
def _dequantise(
    out: tl.tensor,
    row_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    LOAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORED_COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows, start = output_rows(tl.program_id(0), ROWS, BLOCK_N, False), tl.program_id(1) * BLOCK_K
    columns = start + tl.arange(0, BLOCK_K)[None, :]
    tile = scale_rows(LOAD(values, scales, rows, start, COLUMNS, SCALE_BLOCK, BLOCK_K), row_scales, rows)
    tl.store(out + rows[:, None] * COLUMNS + columns, tile, columns < COLUMNS)


def dequantise(weight: Weight, dtype: torch.dtype) -> Weight:
    out = weight.values.new_empty(weight.rows, weight.columns, dtype=dtype)
    grid = cdiv(weight.rows, _ROWS), cdiv(weight.columns, _COLUMNS)
    tensors = out, row_scales_of(weight)
    launch(_dequantise, grid, *tensors, **weight_arguments(weight), ROWS=weight.rows, BLOCK_N=_ROWS, BLOCK_K=_COLUMNS)
    return Weight(out, weight.rows, weight.columns)
