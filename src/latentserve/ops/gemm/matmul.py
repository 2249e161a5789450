"""Products on tensor cores: dense, by group, or by expert."""

from math import ceil
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.gemm.inner_loops import sum_expanded, sum_float8, sum_int8
from latentserve.ops.gemm.tiles import Tile
from latentserve.ops.gemm.weight_loads import output_rows, prefetch_rows, swiglu, weight_arguments
from latentserve.ops.quant.kernels import round_groups
from latentserve.ops.quant.reference import QuantisedInput
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.runtime.policy import policy
from latentserve.ops.weight import Quantised, Weight

_PREFETCH_BYTES = 24 << 20  # what L2 keeps until it is used
_BAND = tl.constexpr(8)  # token blocks that go through the weight together, so that both operands stay in L2


class Assignment(NamedTuple):
    """Each expert's pairs, a pair being `token * choices + choice`."""

    counts: Tensor  # [experts] int32
    members: Tensor  # [experts, tokens] int32


@triton.jit
def expert_block(
    index: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The index-th block of pairs: its expert (`EXPERTS` or more past the end), its pairs, and which are real."""
    experts = tl.arange(0, EXPERTS_PADDED)
    sizes = tl.load(counts + experts, experts < EXPERTS, other=0)
    blocks = tl.cdiv(sizes, TOKENS)
    before = tl.cumsum(blocks, 0) <= index
    expert = tl.sum(before.to(tl.int32))
    offsets = (index - tl.sum(tl.where(before, blocks, 0))) * TOKENS + tl.arange(0, TOKENS)
    real = offsets < tl.sum(tl.where(experts == expert, sizes, 0))
    return expert, tl.load(members + expert * tokens + offsets, real, other=0), real


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor,
    x_stride: int,
    x_group_stride: int | None,
    x_scales: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    tokens: int,
    counts: tl.tensor,
    members: tl.tensor,
    residual: tl.tensor,
    residual_stride: int,
    values: tl.tensor,
    scales: tl.tensor,
    LOAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORED_COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    RUNS: tl.constexpr,
    RUNS_PADDED: tl.constexpr,
    RUN_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAP: tl.constexpr,
    PREFETCH: tl.constexpr,
    UP_SCALES: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (OUTPUTS * (1 + GATED) + ROWS - 1) // ROWS
    program = tl.program_id(0)
    if counts is None:
        run = tl.program_id(1)
        band = program // (_BAND * BLOCKS) * _BAND
        height = tl.minimum(tl.cdiv(tokens, TOKENS) - band, _BAND)
        within = program % (_BAND * BLOCKS)
        block, token = within // height, (band + within % height) * TOKENS + tl.arange(0, TOKENS)
        real, pairs = token < tokens, token.to(tl.int64) * GROUPS + run
    else:
        pdl_wait_and_launch()
        block = program % BLOCKS
        run, pairs, real = expert_block(program // BLOCKS, counts, members, tokens, RUNS, RUNS_PADDED, TOKENS)
        if run >= RUNS:
            return
        pairs = pairs.to(tl.int64)
    first_row = (run + 1).to(tl.int64) * RUN_ROWS - OUTPUTS * (1 + GATED)
    rows = first_row + output_rows(block, OUTPUTS, ROWS, GATED)
    if counts is None:
        if PREFETCH:
            prefetch_rows(values, rows, STORED_COLUMNS)
        pdl_wait_and_launch()

    x += (pairs // GROUPS * x_stride)[:, None]
    if x_group_stride is not None:
        x += (pairs % GROUPS * x_group_stride)[:, None]
    if x_scales is None:
        result = sum_expanded(x, real, values, scales, rows, LOAD, COLUMNS, SCALE_BLOCK, DEPTH, SWAP)
    else:
        SCALES: tl.constexpr = (COLUMNS + SCALE_BLOCK[1] - 1) // SCALE_BLOCK[1]
        x_scales += tl.where(real, pairs // GROUPS if x_group_stride is None else pairs, 0) * SCALES
        w, w_scales = values + rows[:, None] * COLUMNS, scales + rows // SCALE_BLOCK[0] * SCALES
        if values.dtype.element_ty == tl.int8:
            result = sum_int8(x, x_scales, real, w, w_scales, COLUMNS, DEPTH, SWAP)
        else:
            if UP_SCALES is not None:
                w_scales = scales + (first_row + block * (ROWS // (1 + GATED))) // SCALE_BLOCK[0] * SCALES
            result = sum_float8(x, x_scales, real, w, w_scales, UP_SCALES, COLUMNS, SCALE_BLOCK[1], DEPTH, SWAP)

    if GATED:
        gate, up = tl.split(tl.reshape(result, (TOKENS, ROWS // 2, 2)))
        result = swiglu(gate, up, LIMIT)
    outputs = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    wanted = real[:, None] & (outputs < OUTPUTS)
    if residual is not None:
        result += tl.load(residual + pairs[:, None] * residual_stride + outputs, wanted).to(tl.float32)
    if out_scales is not None:  # the block of outputs is one group of the next product's input
        result, group_scales = round_groups(tl.where(wanted, result, 0.0), None, out.dtype.element_ty, POWER_OF_TWO)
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
    limit: float | None = None,
    assignment: Assignment | None = None,
) -> None:
    """Like `matvec`, with an assignment in place of the ids. Pairs that no expert has are left unwritten.

    A rounded x is multiplied in eight bits. A rounded `out` needs a tile that yields one group of its columns.
    """
    x, x_scales = x if isinstance(x, QuantisedInput) else (x, None)
    out, out_scales = out if isinstance(out, QuantisedInput) else (out, None)
    tokens, outputs = out.shape[0], out.shape[-1]
    groups = out.shape[1] if out.dim() == 3 else 1
    tile = _fitted(tile, x, weight)
    blocks = cdiv(outputs * (1 + gated), tile.n)
    if assignment is None:
        runs, grid = groups, (cdiv(tokens, tile.m) * blocks, groups)
    else:
        runs, pairs = assignment.counts.shape[0], tokens * groups
        grid = ((min(runs, pairs) + pairs // tile.m) * blocks, 1)
    launch(
        _matmul,
        grid,
        *(x, x.stride(0), x.stride(1) if x.dim() == 3 else None, x_scales, out, out_scales, tokens),
        *(assignment or (None, None)),
        *(residual, 0 if residual is None else residual.stride(0)),
        **weight_arguments(weight),
        GROUPS=groups,
        RUNS=runs,
        RUNS_PADDED=power_of_two(runs),
        RUN_ROWS=weight.rows // runs,
        OUTPUTS=outputs,
        GATED=gated,
        LIMIT=limit,
        TOKENS=tile.m,
        ROWS=tile.n,
        DEPTH=tile.k,
        SWAP=tile.swap,
        PREFETCH=tile.m <= 16 and weight.values.nbytes <= _PREFETCH_BYTES,
        UP_SCALES=None if x_scales is None else _up_scales(weight, tile, runs, outputs, gated),
        POWER_OF_TWO=isinstance(weight, Quantised) and weight.encoding.activations == "power_of_two",
        num_warps=tile.warps,
        num_stages=tile.stages,
        pdl=True,
    )


def _fitted(tile: Tile, x: Tensor, weight: Weight) -> Tile:
    """The tile, cut down to the weight and to the card's shared memory."""
    column_bytes = (
        tile.m * x.element_size() + tile.n * weight.values.stride(0) * weight.values.element_size() / weight.columns
    )
    tile = tile._replace(k=min(tile.k, power_of_two(weight.columns)))
    element_bytes = ceil(column_bytes / (tile.m + tile.n))
    while (tile.m + tile.n) * tile.k * element_bytes * tile.stages > policy().shared_memory:
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 3 else tile._replace(k=tile.k // 2)
    if isinstance(weight, Quantised) and x.dtype == torch.float8_e4m3fn:
        return tile._replace(k=max(tile.k, weight.block[1]))
    return tile._replace(k=max(tile.k, 32))


def _up_scales(weight: Weight, tile: Tile, runs: int, outputs: int, gated: bool) -> int | None:
    """See `sum_float8`. None unless a tile's gate rows share their scales, and so do its other rows."""
    if tile.swap or not isinstance(weight, Quantised):
        return None
    height = weight.block[0]
    if height % (tile.n // (1 + gated)) or ((gated or runs > 1) and outputs % height):
        return None
    return gated * outputs // height * weight.scales.shape[1]
