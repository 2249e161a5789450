"""The experts' networks: straight from the ids for a token or two, and sorted by expert for more."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.gemm import tiles
from latentserve.ops.gemm.matmul import Assignment, matmul
from latentserve.ops.gemm.matvec import matvec, sum_experts
from latentserve.ops.moe.reference import Experts
from latentserve.ops.quant.kernels import empty_rounded, prepare_input, round_grouped, takes_rounded
from latentserve.ops.quant.reference import QuantisedInput
from latentserve.ops.runtime.launch import cdiv, dense_rows, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch


def run_experts(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
    x, (tokens, choices), out = dense_rows(x), ids.shape, x.new_empty(x.shape)
    residual = None if residual is None else dense_rows(residual)
    if all(tiles.takes_vectors(weight, tokens) for weight in (experts.gate_up, experts.down)):
        *_, up_tile, down_tile = tiles.vector_tiles(experts.gate_up)
        inner = matvec(
            *(x, experts.gate_up, x.new_empty(tokens, choices, experts.down.columns), up_tile),
            gated=True,
            limit=experts.limit,
            ids=ids,
            experts=experts.number,
            shared=experts.shared,
        )
        return sum_experts(inner, ids, weights, experts.down, residual, out, down_tile)
    assignment, parts = assign(ids, experts.number), x.new_empty(tokens, choices, x.shape[1])
    load = power_of_two(tokens) * choices / experts.number
    tile = tiles.pick(tiles.matrix_tiles(experts.down, takes_rounded(experts.down)).expert_down, load)
    matmul(_inner(x, choices, experts, assignment, load), experts.down, parts, tile, assignment=assignment)
    return combine(parts, ids, weights, residual, out)


def _inner(x: Tensor, choices: int, experts: Experts, assignment: Assignment, load: float) -> Tensor | QuantisedInput:
    """The input of the experts' second product: [tokens, choices, width]."""
    gate_up, down, shape = experts.gate_up, experts.down, (x.shape[0], choices)
    tile = tiles.pick(tiles.matrix_tiles(gate_up, takes_rounded(gate_up)).expert_up, load)
    inputs = prepare_input(x, gate_up)
    fill = partial(matmul, inputs, gate_up, tile=tile, gated=True, limit=experts.limit, assignment=assignment)
    if takes_rounded(down) and tile.n == 2 * down.block[1] and down.input_scale is None:
        fill(rounded := empty_rounded(down, *shape))
        return rounded
    fill(inner := x.new_empty(*shape, down.columns))
    return round_grouped(inner, down) if takes_rounded(down) else inner


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _assign(
    ids: tl.tensor, counts: tl.tensor, members: tl.tensor, pairs: int, tokens: int, BLOCK: tl.constexpr
) -> None:
    expert, count = tl.program_id(0), 0
    pdl_wait_and_launch()
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        mine = (tl.load(ids + pair, pair < pairs, other=-1) == expert).to(tl.int32)
        place = count + tl.cumsum(mine, 0) - 1
        tl.store(members + expert * tokens + place, pair, (mine != 0) & (place < tokens))
        count += tl.sum(mine)
    tl.store(counts + expert, tl.minimum(count, tokens))


def assign(ids: Tensor, experts: int) -> Assignment:
    tokens = ids.shape[0]
    assignment = Assignment(ids.new_empty(experts), ids.new_empty(experts, tokens, dtype=torch.int32))
    block, warps = (512, 4) if tokens <= 64 else (4096, 16)
    launch(_assign, (experts,), ids, *assignment, ids.numel(), tokens, block, num_warps=warps, pdl=True)
    return assignment


@triton.jit
def _combine(
    parts: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    residual_stride: int,
    out: tl.tensor,
    CHOICES: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    pdl_wait_and_launch()
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        part = tl.load(parts + pair * HIDDEN + columns, inside).to(tl.float32)
        total += tl.where(tl.load(ids + pair) >= 0, part * tl.load(weights + pair), 0.0)
    if residual is not None:
        total += tl.load(residual + token * residual_stride + columns, inside).to(tl.float32)
    tl.store(out + token * HIDDEN + columns, total, inside)


def combine(parts: Tensor, ids: Tensor, weights: Tensor, residual: Tensor | None, out: Tensor) -> Tensor:
    """out = residual + the weighted sum of parts, [tokens, choices, hidden]."""
    tokens, choices, hidden = parts.shape
    arguments = parts, ids, weights, residual, 0 if residual is None else residual.stride(0), out, choices, hidden
    launch(_combine, (tokens, cdiv(hidden, 1024)), *arguments, 1024, pdl=True)
    return out
