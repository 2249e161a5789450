"""GEMMs on tensor cores: dense, by group, or by expert."""

from math import ceil, gcd, prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.gemm.assignment import Assignment, find_block
from latentserve.ops.gemm.float4 import dot_float4
from latentserve.ops.gemm.inner_loops import dot_float8, dot_int8, dot_weight_only
from latentserve.ops.gemm.reference import Limit
from latentserve.ops.gemm.split_k import count_splits, sum_splits
from latentserve.ops.gemm.tiles import Tile
from latentserve.ops.gemm.weight_loads import (
    output_rows,
    prefetch_columns,
    row_scales_of,
    slot_of,
    swiglu,
    weight_arguments,
)
from latentserve.ops.quant.kernels import FLOAT4_GROUP, quantise_groups
from latentserve.ops.quant.reference import QuantisedInput
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.runtime.policy import policy
from latentserve.ops.weight import Quantised, Weight

_PREFETCH_BYTES = 24 << 20  # what L2 keeps until it is used
_BAND = tl.constexpr(8)  # token blocks that go through the weight together, so that both operands stay in L2


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    x_stride: int,
    x_group_stride: int | None,
    x_scales: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    tokens: int,
    ids: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    slots: tl.tensor,
    residual: tl.tensor,
    residual_stride: int,
    row_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    LOAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORED_COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    MATRICES: tl.constexpr,
    MATRIX_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    RUN: tl.constexpr,
    SPLIT: tl.constexpr,
    PREFETCH: tl.constexpr,
    UP_SCALES: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (OUTPUTS * (1 + GATED) + BLOCK_N - 1) // BLOCK_N
    RUNS: tl.constexpr = BLOCKS // RUN
    STEPS: tl.constexpr = (COLUMNS + BLOCK_K - 1) // BLOCK_K
    program, first, stop = tl.program_id(0), 0, STEPS
    if SPLIT:
        each = tl.cdiv(STEPS, tl.num_programs(2))
        first = tl.program_id(2) * each
        stop = tl.minimum(first + each, STEPS)
        out += tl.program_id(2) * tokens * (GROUPS * OUTPUTS)
    if ids is None:
        matrix = tl.program_id(1)
        band = program // (_BAND * RUNS) * _BAND
        height = tl.minimum(tl.cdiv(tokens, BLOCK_M) - band, _BAND)
        within = program % (_BAND * RUNS)
        run, token = within // height, (band + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)
        real, pairs = token < tokens, token.to(tl.int64) * GROUPS + matrix
    else:
        pdl_wait_and_launch()
        run, index = program % RUNS, program // RUNS
        matrix, pairs, real = find_block(index, ids, counts, members, tokens, MATRICES, GROUPS, BLOCK_M)
        if matrix >= MATRICES:
            return
    first_row = (slot_of(matrix, slots) + 1) * MATRIX_ROWS - OUTPUTS * (1 + GATED)
    if ids is None:
        if PREFETCH:
            STORED_K: tl.constexpr = BLOCK_K * STORED_COLUMNS // COLUMNS
            starts = values + (first_row + output_rows(run * RUN, OUTPUTS, BLOCK_N, GATED)) * STORED_COLUMNS
            prefetch_columns(starts, first * STORED_K, tl.minimum(stop * STORED_K, STORED_COLUMNS))
        pdl_wait_and_launch()

    x += (pairs // GROUPS * x_stride)[:, None]
    if x_group_stride is not None:
        x += (pairs % GROUPS * x_group_stride)[:, None]
    if x_scales is not None:
        X_GROUP: tl.constexpr = COLUMNS if STORED_COLUMNS < COLUMNS else SCALE_BLOCK[1]
        SCALES: tl.constexpr = (COLUMNS + X_GROUP - 1) // X_GROUP
        x_scales += tl.where(real, pairs // GROUPS if x_group_stride is None else pairs, 0) * SCALES
    for turn in range(RUN):
        block = run * RUN + turn
        rows = first_row + output_rows(block, OUTPUTS, BLOCK_N, GATED)
        if x_scales is None:
            if row_scales is not None:  # loaded first, so that the loop hides the wait
                of_rows = tl.load(row_scales + rows)
            result = dot_weight_only(
                x, real, values, scales, rows, first, stop, LOAD, COLUMNS, SCALE_BLOCK, BLOCK_K, SWAP
            )
            if row_scales is not None:
                result *= of_rows[None, :]
        elif STORED_COLUMNS < COLUMNS:
            result = dot_float4(x, x_scales, real, values, scales, row_scales, rows, first, stop, COLUMNS, BLOCK_K)
        else:
            w, w_scales = values + rows[:, None] * COLUMNS, scales + rows // SCALE_BLOCK[0] * SCALES
            if values.dtype.element_ty == tl.int8:
                result = dot_int8(x, x_scales, real, w, w_scales, first, stop, COLUMNS, BLOCK_K, SWAP)
            else:
                if UP_SCALES is not None:
                    w_scales = scales + (first_row + block * (BLOCK_N // (1 + GATED))) // SCALE_BLOCK[0] * SCALES
                result = dot_float8(
                    x, x_scales, real, w, w_scales, first, stop, UP_SCALES, COLUMNS, SCALE_BLOCK[1], BLOCK_K, SWAP
                )

        if GATED:
            gate, up = tl.split(tl.reshape(result, (BLOCK_M, BLOCK_N // 2, 2)))
            result = swiglu(gate, up, LIMIT)
        outputs = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
        wanted = real[:, None] & (outputs < OUTPUTS)
        if residual is not None:
            result += tl.load(residual + pairs[:, None] * residual_stride + outputs, wanted).to(tl.float32)
        if out_scales is not None:  # the block of outputs is one group of the next GEMM's input
            result = tl.where(wanted, result, 0.0)
            result, group_scales = quantise_groups(result, None, out.dtype.element_ty, POWER_OF_TWO)
            tl.store(out_scales + pairs[:, None] * BLOCKS + block, group_scales, real[:, None])
        tl.store(out + pairs[:, None] * OUTPUTS + outputs, result, wanted)


def matmul(
    x: Tensor | QuantisedInput,
    weight: Weight,
    out: Tensor | QuantisedInput,
    tile: Tile,
    *,
    residual: Tensor | None = None,
    gated: bool = False,
    limit: Limit = None,
    assignment: Assignment | None = None,
) -> None:
    """Like `matvec`, with an assignment in place of the ids. What it writes for a pair without an expert is undefined.

    A quantised x is multiplied in eight bits. A quantised `out` needs a tile that yields one group of its columns.
    """
    tile = _fitted(tile, x if isinstance(x, Tensor) else x.values, weight)
    if isinstance(out, Tensor):
        rows = out.shape[-1] * (1 + gated)
        # Whether to split is a compile-time setting, so it must hold up to the next power of two.
        programs = prod(_token_blocks(power_of_two(len(out)), out, tile, assignment)) * cdiv(rows, tile.n)
        if (splits := count_splits(programs, cdiv(weight.columns, tile.k), tile)) > 1:
            partials = out.new_empty(splits, *out.shape[:-1], rows, dtype=torch.float32)
            _launch(x, weight, partials[0], tile, splits, None, False, None, assignment)
            sum_splits(partials, out, residual, gated, limit)
            return
    _launch(x, weight, out, tile, 1, residual, gated, limit, assignment)


def _token_blocks(tokens: int, out: Tensor, tile: Tile, assignment: Assignment | None) -> tuple[int, int]:
    """At most how many blocks of tokens there are, and for how many groups each is run."""
    groups = out.shape[1] if out.dim() == 3 else 1
    if assignment is None:
        return cdiv(tokens, tile.m), groups
    return assignment.blocks(tokens, tile.m), 1


def _launch(
    x: Tensor | QuantisedInput,
    weight: Weight,
    out: Tensor | QuantisedInput,
    tile: Tile,
    splits: int,
    residual: Tensor | None,
    gated: bool,
    limit: Limit,
    assignment: Assignment | None,
) -> None:
    """With splits, `out` is the first of as many that follow each other."""
    x, x_scales = x if isinstance(x, QuantisedInput) else (x, None)
    out, out_scales = out if isinstance(out, QuantisedInput) else (out, None)
    tokens, outputs = out.shape[0], out.shape[-1]
    groups = out.shape[1] if out.dim() == 3 else 1
    matrices = groups if assignment is None else assignment.experts
    blocks, (token_blocks, repeats) = cdiv(outputs * (1 + gated), tile.n), _token_blocks(tokens, out, tile, assignment)
    run = tile.run_among(blocks)
    launch(
        _matmul,
        (token_blocks * blocks // run, repeats, splits),
        *(x, x.stride(0), x.stride(1) if x.dim() == 3 else None, x_scales, out, out_scales, tokens),
        *(assignment[1:] if assignment else [None] * 4),
        *(residual, 0 if residual is None else residual.stride(0)),
        row_scales_of(weight),
        **weight_arguments(weight),
        GROUPS=groups,
        MATRICES=matrices,
        MATRIX_ROWS=weight.rows // matrices,
        OUTPUTS=outputs,
        GATED=gated,
        LIMIT=limit,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        SWAP=tile.swap,
        RUN=run,
        SPLIT=splits > 1,
        PREFETCH=tile.m <= 16 and weight.values.nbytes <= _PREFETCH_BYTES,
        UP_SCALES=None if x_scales is None else _up_scales(weight, tile, matrices, outputs, gated),
        POWER_OF_TWO=isinstance(weight, Quantised) and weight.encoding.activations == "power_of_two",
        num_warps=tile.warps,
        num_stages=tile.stages,
        pdl=True,
    )


def _fitted(tile: Tile, x: Tensor, weight: Weight) -> Tile:
    """The tile, cut down to the weight and to the GPU's shared memory."""
    column_bytes = (
        tile.m * x.element_size() + tile.n * weight.values.stride(0) * weight.values.element_size() / weight.columns
    )
    tile = tile._replace(k=min(tile.k, power_of_two(weight.columns)))
    element_bytes = ceil(column_bytes / (tile.m + tile.n))
    while (
        max((tile.m + tile.n) * tile.k * element_bytes * tile.stages, _expanding_bytes(tile, x, weight))
        > policy().shared_memory
    ):
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 3 else tile._replace(k=tile.k // 2)
    if isinstance(weight, Quantised) and x.dtype == torch.float8_e4m3fn:
        if weight.is_packed:
            return tile._replace(k=max(gcd(tile.k, weight.columns), FLOAT4_GROUP.value))
        return tile._replace(k=max(tile.k, weight.block[1]))
    return tile._replace(k=max(tile.k, 32))


def _expanding_bytes(tile: Tile, x: Tensor, weight: Weight) -> float:
    """Without wgmma, an expanded four-bit tile crosses shared memory, beside the stages that are in flight."""
    if policy().wgmma or not weight.is_packed:
        return 0
    in_flight = tile.m * x.element_size() + tile.n * weight.nbytes / (weight.rows * weight.columns)
    return ((tile.stages - 1) * in_flight + tile.n * x.element_size()) * tile.k


def _up_scales(weight: Weight, tile: Tile, matrices: int, outputs: int, gated: bool) -> int | None:
    """See `dot_float8`. None unless a tile's gate rows share their scales, and so do its other rows."""
    if tile.swap or not isinstance(weight, Quantised):
        return None
    height = weight.block[0]
    if height % (tile.n // (1 + gated)) or ((gated or matrices > 1) and outputs % height):
        return None
    return gated * outputs // height * weight.scales.shape[1]
