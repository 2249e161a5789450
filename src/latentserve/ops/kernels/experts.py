"""The experts' networks: straight from the ids for a token or two, and sorted by expert for more."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.experts import Experts
from latentserve.ops.kernels import tiles
from latentserve.ops.kernels.launch import cdiv, launch, power_of_two
from latentserve.ops.kernels.matmul import Assignment, matmul
from latentserve.ops.kernels.matvec import matvec, sum_experts
from latentserve.ops.kernels.norm import dense_rows
from latentserve.ops.kernels.overlap import wait_for_inputs


def run_experts(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
    x, (tokens, choices), hidden = dense_rows(x), ids.shape, x.shape[1]
    residual = None if residual is None else dense_rows(residual)
    inner, out = x.new_empty(tokens, choices, experts.down.columns), x.new_empty(tokens, hidden)
    if tokens <= tiles.VECTOR_TOKENS:
        matvec(
            *(x, experts.gate_up, inner, tiles.EXPERT_UP_VECTOR),
            gated=True,
            limit=experts.limit,
            ids=ids,
            experts=experts.number,
            shared=experts.shared,
        )
        return sum_experts(inner, ids, weights, experts.down, residual, out, tiles.EXPERT_DOWN_VECTOR)
    assignment, parts = assign(ids, experts.number), x.new_empty(tokens, choices, hidden)
    load = power_of_two(tokens) * choices / experts.number
    up_tile, down_tile = tiles.pick(tiles.EXPERT_UP, load), tiles.pick(tiles.EXPERT_DOWN, load)
    matmul(x, experts.gate_up, inner, up_tile, gated=True, limit=experts.limit, assignment=assignment)
    matmul(inner, experts.down, parts, down_tile, assignment=assignment)
    return combine(parts, ids, weights, residual, out)


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _assign(
    ids: tl.tensor, counts: tl.tensor, members: tl.tensor, pairs: int, tokens: int, BLOCK: tl.constexpr
) -> None:
    expert, count = tl.program_id(0), 0
    wait_for_inputs()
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
    launch(_assign, (experts,), ids, *assignment, ids.numel(), tokens, block, num_warps=warps, early=True)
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
    wait_for_inputs()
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
    launch(_combine, (tokens, cdiv(hidden, 1024)), *arguments, 1024, early=True)
    return out
