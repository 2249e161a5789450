"""Kernels of the indexer: its keys, its queries and their scores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.gemm.tiles import ANY, Table, pick
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.quant.e4m3 import loadable, narrow, row_range, widen
from latentserve.ops.rope.reference import Rope
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.runtime.policy import ON_GPU, policy
from latentserve.ops.sparse.reference import IndexQueries, LayerNorm, spans_within

# Heads that one program prepares. Few tokens need more programs; many are better off sharing their angles.
QUERY_HEADS: Table[int] = [(64, 16), (ANY, 64)]


class Tiles(NamedTuple):
    columns: int  # tokens x heads that stay in a program while keys stream past; 0 for one token
    keys: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor, reached by splitting the keys


TILES = {
    "decode": Tiles(0, 64, 4, 5, 3),
    "prefill": Tiles(128, 64, 4, 5, 16),
    "prefill without wgmma": Tiles(128, 64, 4, 3, 16),
}


@triton.jit
def _rotation(
    position: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    HEAD_DIM: tl.constexpr,
    START: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """By column: the rotated x is `x * cos + x[partner] * sin`, also outside the rotary part."""
    columns = tl.arange(0, HEAD_DIM)
    within = columns - START
    rotary = (within >= 0) & (within < 2 * PAIRS)
    if ADJACENT:
        pair, other = within >> 1, within ^ 1
    else:
        pair, other = within & (PAIRS - 1), within ^ PAIRS
    angles = position * tl.load(frequencies + pair, rotary, 0.0)
    gain = tl.where(rotary, magnitude, 1.0)
    sin = tl.sin(angles) * tl.where(other > within, -gain, gain)
    return tl.where(rotary, other + START, columns), tl.cos(angles) * gain, sin


@triton.jit
def _to_e4m3(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype) if ON_GPU and dtype != tl.uint8 else narrow(x, dtype)


@triton.jit
def _store_rows(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Store x, [rows, head_dim] float32, and return the scale of each row."""
    dtype: tl.constexpr = pointers.dtype.element_ty
    if dtype.primitive_bitwidth == 8:
        scales = tl.reshape(row_range(x), [x.shape[0]]) / 448.0
        tl.store(pointers, _to_e4m3(x * (1 / scales)[:, None], dtype), mask)
    else:
        scales = tl.full([x.shape[0]], 1.0, tl.float32)
        tl.store(pointers, x, mask)
    return scales


@triton.jit
def _store_index_keys(
    keys: tl.tensor,
    key_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    positions: tl.tensor,
    cache_rows: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)
    partners, cos, sin = _rotation(tl.load(positions + token), frequencies, magnitude, HEAD_DIM, 0, PAIRS, ADJACENT)
    gains, offsets = tl.load(weight + columns), tl.load(bias + columns)
    partner_gains, partner_offsets = tl.load(weight + partners), tl.load(bias + partners)
    row = tl.load(cache_rows + token + tl.arange(0, 1))
    pdl_wait_and_launch()
    x = tl.load(keys + token * key_stride + columns).to(tl.float32)
    partner = tl.load(keys + token * key_stride + partners).to(tl.float32)
    mean = tl.sum(x) / HEAD_DIM
    inverse = tl.rsqrt(tl.sum((x - mean) * (x - mean)) / HEAD_DIM + eps)
    x = (x - mean) * inverse * gains + offsets
    partner = (partner - mean) * inverse * partner_gains + partner_offsets
    places = values + row[:, None] * HEAD_DIM + columns
    scale = _store_rows(places, (x * cos + partner * sin)[None, :], row[:, None] >= 0)
    if scales is not None:
        tl.store(scales + row, scale, row >= 0)


def store_index_keys(keys: Tensor, norm: LayerNorm, rope: Rope, cache: CacheRows, batch: Batch) -> None:
    launch(
        _store_index_keys,
        (len(keys),),
        *(keys, keys.stride(0), *norm, rope.frequencies, rope.magnitude, batch.positions, batch.cache_rows),
        *(loadable(cache.values), cache.scales, keys.shape[1], len(rope.frequencies), rope.adjacent),
        pdl=True,
        num_warps=1,
    )


@triton.jit
def _index_queries(
    q: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    out_weights: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    START: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    real = heads < HEADS
    partners, cos, sin = _rotation(tl.load(positions + token), frequencies, magnitude, HEAD_DIM, START, PAIRS, ADJACENT)
    q += token * token_stride + heads[:, None] * head_stride
    pdl_wait_and_launch()
    x = tl.load(q + columns, real[:, None], 0.0)
    weight = tl.load(weights + token * weight_stride + heads, real).to(tl.float32)
    if ADJACENT:
        even, odd = tl.split(tl.reshape(x, [BLOCK_HEADS, HEAD_DIM // 2, 2]))
        partner = tl.reshape(tl.join(odd, even), x.shape)
    else:
        if PAIRS % 8 == 0 and START % 8 == 0:  # the same, in a form that the compiler loads eight at a time
            run = columns // 8 - START // 8
            partners = (tl.where((run >= 0) & (run < PAIRS // 4), run ^ PAIRS // 8, run) + START // 8) * 8 + columns % 8
        partner = tl.load(q + partners, real[:, None], 0.0)
    x = x * cos + partner * sin
    scales = _store_rows(out + (token * HEADS + heads[:, None]) * HEAD_DIM + columns, x, real[:, None])
    tl.store(out_weights + token * HEADS + heads, weight * gain * scales, real)


def index_queries(
    q: Tensor, weights: Tensor, gain: float, rope: Rope, rope_start: int, positions: Tensor, dtype: torch.dtype
) -> IndexQueries:
    tokens, heads, head_dim = q.shape
    out = IndexQueries(q.new_empty(q.shape, dtype=dtype), q.new_empty(tokens, heads, dtype=torch.float32))
    block = min(pick(QUERY_HEADS, tokens), power_of_two(heads))
    launch(
        _index_queries,
        (tokens, cdiv(heads, block)),
        *(q, q.stride(0), q.stride(1), weights, weights.stride(0), gain, rope.frequencies, rope.magnitude, positions),
        *(loadable(out.values), out.weights, heads, head_dim, rope_start, len(rope.frequencies), rope.adjacent),
        block,
        pdl=True,
    )
    return out


@triton.jit
def _operand(x: tl.tensor) -> tl.tensor:
    """GPUs without FP8 tensor cores take the same values in float16."""
    if x.dtype == tl.uint8:
        x = widen(x, tl.float16)
    return x


@triton.jit
def _key_rows(
    page_table: tl.tensor, start: tl.tensor, visible: tl.tensor, PER_PAGE: tl.constexpr, BLOCK_KEYS: tl.constexpr
) -> tl.tensor:
    """The cache rows of a block of entries. Those past `visible` are some rows of the last page."""
    if PER_PAGE % BLOCK_KEYS == 0:
        page = tl.load(page_table + tl.minimum(start, visible - 1) // PER_PAGE)
        rows = page.to(tl.int64) * PER_PAGE + start % PER_PAGE + tl.arange(0, BLOCK_KEYS)
    else:
        held = tl.minimum(start + tl.arange(0, BLOCK_KEYS), visible - 1)
        rows = tl.load(page_table + held // PER_PAGE).to(tl.int64) * PER_PAGE + held % PER_PAGE
    return rows


@triton.jit(do_not_specialize=["first", "stop", "out_first", "k"])
def _index_scores(
    q: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    scales: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    out_first: tl.tensor,
    k: tl.tensor,
    RATIO: tl.constexpr,
    PER_PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """TOKENS tokens of one sequence against a split of its keys.

    Keys are the MMA's rows. Four threads take its columns in turn, two at a time, and so do the tokens: the sum over
    a token's heads then stays within a thread.
    """
    pdl_wait_and_launch()
    token = first + tl.program_id(0) * TOKENS
    slot = tl.load(slots + token)
    visible = (tl.load(positions + tl.minimum(token + TOKENS, stop) - 1) + 1) // RATIO
    split_keys = tl.cdiv(visible, BLOCK_KEYS * tl.num_programs(1)) * BLOCK_KEYS
    begin = tl.program_id(1) * split_keys
    if (slot < 0) | (visible <= k) | (begin >= visible):
        return
    columns, channels = tl.arange(0, TOKENS * BLOCK_HEADS), tl.arange(0, HEAD_DIM)
    owner, head = token + columns // 2 % TOKENS, columns // (2 * TOKENS) * 2 + columns % 2
    real, heads = (owner < stop) & (head < HEADS), owner.to(tl.int64) * HEADS + head
    queries = _operand(tl.load(q + heads[None, :] * HEAD_DIM + channels[:, None], real[None, :], 0.0))
    weight = tl.load(weights + heads, real, 0.0)
    tokens = token + tl.arange(0, TOKENS)
    out += (tokens - out_first).to(tl.int64)[None, :] * out_stride
    page_table += slot.to(tl.int64) * table_stride
    if scales is not None:
        scale = tl.load(scales + _key_rows(page_table, begin, visible, PER_PAGE, BLOCK_KEYS))
        next_rows = _key_rows(page_table, begin + BLOCK_KEYS, visible, PER_PAGE, BLOCK_KEYS)
    for start in range(begin, tl.minimum(begin + split_keys, visible), BLOCK_KEYS):
        if scales is not None:  # loaded a step after their rows and a step before their use, or the MMA would wait
            next_scale = tl.load(scales + next_rows)
            next_rows = _key_rows(page_table, start + 2 * BLOCK_KEYS, visible, PER_PAGE, BLOCK_KEYS)
        rows = _key_rows(page_table, start, visible, PER_PAGE, BLOCK_KEYS)
        logits = tl.dot(_operand(tl.load(keys + rows[:, None] * HEAD_DIM + channels)), queries)
        terms = tl.reshape(tl.maximum(logits, 0.0) * weight, [BLOCK_KEYS, BLOCK_HEADS // 2, TOKENS, 2])
        scores = tl.sum(tl.sum(terms, 1), 2)
        if scales is not None:
            scores, scale = scores * scale[:, None], next_scale
        entries = start + tl.arange(0, BLOCK_KEYS)
        tl.store(out + entries[:, None], scores, (entries < visible)[:, None] & (tokens < stop)[None, :])


def index_scores(
    queries: IndexQueries, keys: CacheRows, batch: Batch, tokens: slice, ratio: int, k: int, out: Tensor
) -> None:
    if tokens.start < batch.num_decode_tokens:
        tiles, runs = TILES["decode"], [tokens]
    else:
        tiles = TILES["prefill" if policy().wgmma else "prefill without wgmma"]
        runs = [span.rows for span in spans_within(batch.prefill_spans, tokens) if span.end // ratio > k]
    _, heads, head_dim = queries.values.shape
    block_heads = max(16, power_of_two(heads))
    together = max(1, tiles.columns // block_heads)
    for run in runs:
        blocks = cdiv(run.stop - run.start, together)
        splits = min(cdiv(tiles.programs * policy().multiprocessors, blocks), cdiv(out.shape[1], tiles.keys))
        launch(
            _index_scores,
            (blocks, splits),
            *(loadable(queries.values), queries.weights, loadable(keys.values), keys.scales),
            *(batch.page_table, batch.page_table.stride(0), batch.positions, batch.token_slots, out, out.stride(0)),
            *(run.start, run.stop, tokens.start, k, ratio, batch.page_size // ratio, heads, head_dim),
            *(together, block_heads, tiles.keys),
            pdl=True,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
        )
