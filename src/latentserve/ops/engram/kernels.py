"""Engram's kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.engram import reference
from latentserve.ops.engram.reference import Gate
from latentserve.ops.mhc.kernels import STREAMS
from latentserve.ops.quant.e4m3 import widen
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch

NO_TOKEN, LEAST_MATCH = tl.constexpr(reference.NO_TOKEN), tl.constexpr(reference.LEAST_MATCH)
TOKENS_AT_ONCE, VALUES_AT_ONCE = 128, 1024


@triton.jit(do_not_specialize=["tokens", "decode_tokens", "capacity"])
def _recent_tokens(
    token_ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    ring: tl.tensor,
    out: tl.tensor,
    tokens: int,
    decode_tokens: int,
    capacity: int,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = token < tokens
    slot, position = tl.load(slots + token, inside, -1), tl.load(positions + token, inside, 0)
    ring += slot.to(tl.int64) * capacity
    for back in tl.static_range(N):
        exists = (slot >= 0) & (position >= back)
        # A slot has one span in a step, so the tokens of this slot before this one are the positions before it.
        fresh = tl.load(slots + token - back, exists & (token >= back), -1) == slot
        new = tl.load(token_ids + token - back, exists & fresh, NO_TOKEN)
        old = tl.load(ring + (position - back) % capacity, exists & ~fresh, NO_TOKEN)
        tl.store(out + token * N + back, tl.where(fresh, new, old), inside)
    decodes = (slot >= 0) & (token < decode_tokens)
    tl.store(ring + position % capacity, tl.load(token_ids + token, decodes), decodes)


@triton.jit
def _decode_rows(
    values: tl.tensor,
    exponents: tl.tensor,
    out: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_launch()
    group = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    inside = group < GROUPS
    groups = tl.program_id(0).to(tl.int64) * GROUPS + group
    places = groups * GROUP + tl.arange(0, GROUP)[None, :]
    scales = (tl.load(exponents + groups, inside, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    tl.store(out + places, widen(tl.load(values + places, inside, 0), tl.float32) * scales, inside)


@triton.jit
def _add_gated(
    streams: tl.tensor,
    found: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    out: tl.tensor,
    stride: int,
    found_stride: int,
    eps: float,
    HIDDEN: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One stream of one token. The last stream's program also copies the columns that follow it."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    place, inside = tl.program_id(1) * HIDDEN + column, column < HIDDEN
    weight = tl.load(query_weight + place, inside, 0.0) * tl.load(key_weight + place, inside, 0.0)
    pdl_wait_and_launch()
    copied = inside | ((tl.program_id(1) == STREAMS - 1) & (place < COLUMNS))
    whole = tl.load(streams + token * stride + place, copied, 0.0).to(tl.float32)
    old = tl.where(inside, whole, 0.0)
    key = tl.load(found + token * found_stride + place, inside, 0.0).to(tl.float32)
    value = tl.load(found + token * found_stride + STREAMS * HIDDEN + column, inside, 0.0).to(tl.float32)
    match = tl.sum(old * key * weight) * tl.rsqrt(tl.sum(old * old) / HIDDEN + eps)
    match *= tl.rsqrt(tl.sum(key * key) / HIDDEN + eps) * HIDDEN**-0.5
    size = tl.abs(match)
    root = tl.sqrt(tl.where(size < LEAST_MATCH, LEAST_MATCH, size))  # unlike `maximum`, this keeps a NaN
    tl.store(out + token * COLUMNS + place, whole + tl.sigmoid(tl.where(match < 0, -root, root)) * value, copied)


def recent_tokens(ring: Tensor, batch: Batch, out: Tensor) -> None:
    tokens, n = out.shape
    launch(
        _recent_tokens,
        (cdiv(tokens, TOKENS_AT_ONCE),),
        *(batch.token_ids, batch.positions, batch.token_slots, ring, out),
        *(tokens, batch.num_decode_tokens, ring.shape[1], n, TOKENS_AT_ONCE),
    )


def decode_rows(values: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    (tokens, groups), out = exponents.shape, values.new_empty(values.shape, dtype=dtype)
    group = values.shape[1] // groups
    block = VALUES_AT_ONCE // group
    launch(_decode_rows, (tokens, cdiv(groups, block)), values, exponents, out, groups, group, block, pdl=True)
    return out


def add_gated(streams: Tensor, found: Tensor, gate: Gate) -> Tensor:
    (count, hidden), columns, out = gate.key_weight.shape, streams.shape[1], streams.new_empty(streams.shape)
    block = power_of_two(columns - (count - 1) * hidden)
    launch(
        _add_gated,
        (len(streams), count),
        *(streams, found, gate.query_weight, gate.key_weight, out, streams.stride(0), found.stride(0), gate.eps),
        *(hidden, columns, block),
        num_warps=min(max(block // 512, 1), 16),
        pdl=True,
    )
    return out
