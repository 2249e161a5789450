"""Products on tensor cores: dense, by group, or by expert."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.kernels.launch import cdiv, launch, power_of_two
from latentserve.ops.kernels.overlap import wait_for_inputs
from latentserve.ops.kernels.tiles import Tile, fit
from latentserve.ops.kernels.weights import output_rows, prefetch_rows, swiglu, weight_arguments
from latentserve.ops.weight import Weight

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
    """The index-th block of pairs: its expert (`EXPERTS` or more past the last block), its pairs, and which are real."""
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
    x_group_stride: int,
    out: tl.tensor,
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
    SCALE_ROWS: tl.constexpr,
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
        wait_for_inputs()
        block = program % BLOCKS
        run, pairs, real = expert_block(program // BLOCKS, counts, members, tokens, RUNS, RUNS_PADDED, TOKENS)
        if run >= RUNS:
            return
        pairs = pairs.to(tl.int64)
    rows = output_rows(block, OUTPUTS, ROWS, GATED) + (run + 1).to(tl.int64) * RUN_ROWS - OUTPUTS * (1 + GATED)
    if counts is None:
        if PREFETCH:
            prefetch_rows(values, rows, STORED_COLUMNS)
        wait_for_inputs()

    x += (pairs // GROUPS * x_stride + pairs % GROUPS * x_group_stride)[:, None]
    if SWAP:
        result = tl.zeros((ROWS, TOKENS), tl.float32)
    else:
        result = tl.zeros((TOKENS, ROWS), tl.float32)
    for step in range((COLUMNS + DEPTH - 1) // DEPTH):
        columns = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        if COLUMNS % DEPTH == 0:
            inputs = tl.load(x + columns, real[:, None], other=0.0)
        else:
            inputs = tl.load(x + columns, real[:, None] & (columns < COLUMNS), other=0.0)
        tile = LOAD(values, scales, rows, step * DEPTH, COLUMNS, SCALE_ROWS, DEPTH).to(inputs.dtype)
        if SWAP:
            result = tl.dot(tile, tl.trans(inputs), result)
        else:
            result = tl.dot(inputs, tl.trans(tile), result)
    if SWAP:
        result = tl.trans(result)

    if GATED:
        gate, up = tl.split(tl.reshape(result, (TOKENS, ROWS // 2, 2)))
        result = swiglu(gate, up, LIMIT)
    outputs = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    wanted = real[:, None] & (outputs < OUTPUTS)
    if residual is not None:
        result += tl.load(residual + pairs[:, None] * residual_stride + outputs, wanted).to(tl.float32)
    tl.store(out + pairs[:, None] * OUTPUTS + outputs, result, wanted)


def matmul(
    x: Tensor,
    weight: Weight,
    out: Tensor,
    tile: Tile,
    *,
    residual: Tensor | None = None,
    gated: bool = False,
    limit: float | None = None,
    assignment: Assignment | None = None,
) -> Tensor:
    """Like `matvec`, with an assignment in place of the ids. Pairs that no expert has are left unwritten."""
    tokens, outputs = out.shape[0], out.shape[-1]
    groups = out.shape[1] if out.dim() == 3 else 1
    tile = fit(tile._replace(depth=max(min(tile.depth, power_of_two(weight.columns)), 16)), x.element_size())
    blocks = cdiv(outputs * (1 + gated), tile.rows)
    if assignment is None:
        runs, grid = groups, (cdiv(tokens, tile.tokens) * blocks, groups)
    else:
        runs, pairs = assignment.counts.shape[0], tokens * groups
        grid = ((min(runs, pairs) + pairs // tile.tokens) * blocks, 1)
    launch(
        _matmul,
        grid,
        *(x, x.stride(0), x.stride(1) if x.dim() == 3 else 0, out, tokens),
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
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        DEPTH=tile.depth,
        SWAP=tile.swap,
        PREFETCH=tile.tokens <= 16 and weight.values.nbytes <= _PREFETCH_BYTES,
        num_warps=tile.warps,
        num_stages=tile.stages,
        early=True,
    )
    return out
