"""Split-K: a thin GEMM has too few tiles to fill the GPU, so several programs share each tile's columns.

Each leaves a float32 partial sum, and a second kernel adds these in a fixed order.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.gemm import tiles
from latentserve.ops.gemm.reference import Limit
from latentserve.ops.gemm.weight_loads import swiglu
from latentserve.ops.runtime.launch import cdiv, launch
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.runtime.policy import policy

_MOST_SPLITS, _BLOCK = 16, 256


def count_splits(programs: int, steps: int, tile: tiles.Tile) -> int:
    """For a GEMM whose programs would each take this many steps along the columns. No split is empty."""
    wanted = min(int(tiles.SPLIT_OCCUPANCY * policy().multiprocessors) // programs, _MOST_SPLITS)
    each = max(cdiv(steps, max(wanted, 1)), tiles.FEWEST_SPLIT_STEPS)
    fewest = tiles.pick(tiles.FEWEST_SAVED_STEPS, programs if tile.m <= 16 else 0)
    return cdiv(steps, each) if steps - each >= fewest else 1


@triton.jit
def _sum(pointers: tl.tensor, inside: tl.tensor, splits: tl.tensor, stride: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    total = tl.load(pointers, inside, other=0.0)
    for split in tl.static_range(1, MOST):  # unrolled, so that all loads are in flight together
        total += tl.load(pointers + split * stride, inside & (split < splits), other=0.0)
    return total


@triton.jit(do_not_specialize=["splits", "split_stride"])
def _sum_splits(
    partials: tl.tensor,
    splits: int,
    split_stride: int,
    residual: tl.tensor,
    residual_stride: int,
    out: tl.tensor,
    outputs: int,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < outputs
    partials += row * outputs * (1 + GATED) + columns
    pdl_wait_and_launch()
    result = _sum(partials, inside, splits, split_stride, MOST)
    if GATED:
        result = swiglu(result, _sum(partials + outputs, inside, splits, split_stride, MOST), LIMIT)
    if residual is not None:
        result += tl.load(residual + row * residual_stride + columns, inside).to(tl.float32)
    tl.store(out + row * outputs + columns, result, inside)


def sum_splits(partials: Tensor, out: Tensor, residual: Tensor | None, gated: bool, limit: Limit) -> None:
    """partials: [splits, *out.shape], or with gate and up side by side in the last dimension."""
    outputs = out.shape[-1]
    launch(
        _sum_splits,
        (out.numel() // outputs, cdiv(outputs, _BLOCK)),
        *(partials, len(partials), partials.stride(0), residual, 0 if residual is None else residual.stride(0)),
        *(out, outputs, gated, limit, _MOST_SPLITS, _BLOCK),
        num_warps=_BLOCK // 32,
        pdl=True,
    )
