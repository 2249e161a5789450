"""MoE: routing with a warp for each token, then GEMMs that go by the ids (a token or two) or are grouped by expert."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.gemm import tiles
from latentserve.ops.gemm.assignment import Assignment, assign
from latentserve.ops.gemm.matmul import matmul
from latentserve.ops.gemm.matvec import matvec, sum_experts
from latentserve.ops.gemm.short_rows import short_rows, short_rows_tile
from latentserve.ops.moe.reference import Experts, Routing
from latentserve.ops.quant.kernels import empty_quantised, prepare_input, quantise_grouped, quantises_input
from latentserve.ops.quant.reference import QuantisedInput
from latentserve.ops.runtime.branch import rejoin
from latentserve.ops.runtime.launch import cdiv, dense_rows, launch, power_of_two
from latentserve.ops.runtime.numerics import LOWEST_KEY, first_largest, from_key, to_key
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.weight import Weight


@triton.jit
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        odds = tl.exp(logits - tl.max(logits))
        scores = odds / tl.sum(odds)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        small = tl.exp(-tl.abs(logits))
        log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + log1p)
    return scores


@triton.jit
def _keep_best_groups(keys: tl.tensor, real: tl.tensor, TOP_GROUPS: tl.constexpr, BEST: tl.constexpr) -> tl.tensor:
    """keys: [groups, experts of a group]."""
    best = tl.max(keys, 1)
    merit = from_key(best)
    if BEST == 2:
        member = tl.arange(0, keys.shape[1])[None, :]
        first = tl.min(tl.where(keys == best[:, None], member, keys.shape[1]), 1)
        merit += from_key(tl.max(tl.where(member == first[:, None], LOWEST_KEY, keys), 1))
    merit, group = tl.where(real, to_key(merit), LOWEST_KEY), tl.arange(0, keys.shape[0])
    ahead = (merit[None, :] > merit[:, None]) | ((merit[None, :] == merit[:, None]) & (group[None, :] < group[:, None]))
    return tl.where(tl.sum(ahead.to(tl.int32), 1)[:, None] < TOP_GROUPS, keys, LOWEST_KEY)


@triton.jit
def _route(
    logits: tl.tensor,
    logits_stride: int,
    bias: tl.tensor,
    chosen: tl.tensor,
    token_slots: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: float,
    SCORING: tl.constexpr,
    NORMALISE: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    CHOICES_PADDED: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_PADDED: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SCORE_EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PADDED: tl.constexpr,
) -> None:
    token, group, member = tl.program_id(0), tl.arange(0, GROUPS_PADDED), tl.arange(0, SIZE_PADDED)
    real = (group[:, None] < GROUPS) & (member[None, :] < SIZE)
    expert = tl.where(real, group[:, None] * SIZE + member[None, :], GROUPS * SIZE)
    offsets = group[:, None] * SIZE + member[None, :]
    boost = tl.zeros(real.shape, tl.float32)
    if bias is not None:
        boost = tl.load(bias + offsets, real, other=0.0)
    pdl_wait_and_launch()
    padding = tl.load(token_slots + token) < 0
    scores = _scores(tl.load(logits + token * logits_stride + offsets, real, other=-float("inf")), SCORING)
    # Even a NaN outranks what is masked, so the ids are always distinct and in range.
    keys = tl.where(real, tl.maximum(to_key(scores + boost), LOWEST_KEY + 1), LOWEST_KEY)
    if TOP_GROUPS < GROUPS:
        keys = _keep_best_groups(keys, group < GROUPS, TOP_GROUPS, GROUP_SCORE_EXPERTS)

    choice = tl.arange(0, CHOICES_PADDED)
    picked, shares = GROUPS * SIZE - TOP_K + choice, tl.zeros((CHOICES_PADDED,), tl.float32)
    for rank in tl.static_range(TOP_K):
        if chosen is None:
            _, winner = first_largest(keys, expert)
            keys = tl.where(expert == winner, LOWEST_KEY, keys)
        else:
            winner = tl.load(chosen + token * TOP_K + rank).to(tl.int32)
        picked = tl.where(choice == rank, winner, picked)
        shares = tl.where(choice == rank, from_key(tl.max(tl.where(expert == winner, to_key(scores), 0))), shares)
    if NORMALISE:
        shares /= tl.sum(shares) + 1e-20
    if chosen is not None:
        same = (picked[:, None] == picked[None, :]) & (choice[None, :] < TOP_K)
        repeated = tl.min(tl.where(same, choice[None, :], CHOICES_PADDED), 1) < choice
        shares = tl.where(repeated, 0.0, tl.sum(tl.where(same, shares[None, :], 0.0), 1))
        picked = tl.where(repeated, -1, picked)
    places = token * (TOP_K + SHARED) + choice
    tl.store(ids + places, tl.where(padding, -1, picked), choice < TOP_K + SHARED)
    tl.store(weights + places, tl.where(choice < TOP_K, shares * scale, 1.0), choice < TOP_K + SHARED)


def route(
    logits: Tensor,
    routing: Routing,
    token_slots: Tensor,
    *,
    bias: Tensor | None = None,
    chosen: Tensor | None = None,
    shared: int = 0,
) -> tuple[Tensor, Tensor]:
    logits, (tokens, experts), choices = dense_rows(logits), logits.shape, routing.top_k + shared
    ids, weights = logits.new_empty(tokens, choices, dtype=torch.int32), logits.new_empty(tokens, choices)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    launch(
        _route,
        (tokens,),
        *(logits, logits.stride(0), bias, None if chosen is None else chosen.contiguous(), token_slots),
        *(ids, weights, routing.scale, routing.scoring, routing.normalise),
        *(routing.top_k, shared, power_of_two(choices)),
        *(groups, power_of_two(groups), routing.top_groups, routing.group_score_experts),
        *(experts // groups, power_of_two(experts // groups)),
        num_warps=1,
        pdl=True,
    )
    return ids, weights


def run_experts(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
    x, (tokens, choices), out = dense_rows(x), ids.shape, x.new_empty(x.shape)
    residual = None if residual is None else dense_rows(residual)
    intermediate, slots = experts.down.columns, experts.fetch(ids) if experts.fetch else None
    if all(tiles.takes_vectors(weight, tokens) for weight in (experts.gate_up, experts.down)):
        *_, up_tiles, down_tile = tiles.vector_tiles(experts.gate_up)
        inner = matvec(
            *(x, experts.gate_up, x.new_empty(tokens, choices, intermediate), tiles.pick(up_tiles, intermediate)),
            gated=True,
            limit=experts.limit,
            ids=ids,
            slots=slots,
            experts=experts.number,
            shared=experts.shared,
        )
        rejoin()
        return sum_experts(inner, ids, weights, experts.down, residual, out, down_tile, slots)
    assignment, parts = assign(ids, experts.number, slots), x.new_empty(tokens, choices, x.shape[1])
    load = power_of_two(tokens) * choices / (experts.number * experts.ranks)
    _down(_inner(x, choices, experts, assignment, load), experts.down, parts, assignment, load)
    rejoin()
    return combine(parts, ids, weights, residual, out)


def _down(inner: Tensor | QuantisedInput, down: Weight, parts: Tensor, assignment: Assignment, load: float) -> None:
    if tile := short_rows_tile(down, parts.shape[2], load):
        short_rows(inner, down, parts, tile, assignment)
    else:
        by_load = tiles.pick(tiles.matrix_tiles(down, quantises_input(down)).expert_down, down.columns)
        matmul(inner, down, parts, tiles.pick(by_load, load), assignment=assignment)


def _inner(x: Tensor, choices: int, experts: Experts, assignment: Assignment, load: float) -> Tensor | QuantisedInput:
    """The input of the experts' down GEMM: [tokens, choices, intermediate]."""
    gate_up, down, shape = experts.gate_up, experts.down, (x.shape[0], choices)
    tile = tiles.pick(tiles.matrix_tiles(gate_up, quantises_input(gate_up)).expert_up, load)
    inputs = prepare_input(x, gate_up)
    fill = partial(matmul, inputs, gate_up, tile=tile, gated=True, limit=experts.limit, assignment=assignment)
    if quantises_input(down) and not down.is_packed and tile.n == 2 * down.block[1] and down.input_scale is None:
        fill(quantised := empty_quantised(down, *shape))
        return quantised
    fill(inner := x.new_empty(*shape, down.columns))
    return quantise_grouped(inner, down) if quantises_input(down) else inner


COMBINE_WARPS: tiles.Table[int] = [(64, 16), (tiles.ANY, 4)]  # by the number of tokens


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
    launch(
        _combine, (tokens, cdiv(hidden, 1024)), *arguments, 1024, pdl=True, num_warps=tiles.pick(COMBINE_WARPS, tokens)
    )
    return out
