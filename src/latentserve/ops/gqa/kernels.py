"""Grouped-query attention, straight from the pages."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.kv.kernels import as_bytes, load_unscaled, store_parts
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.rope.kernels import cos_sin, load_rotated, rope_arguments, rotate_in_place
from latentserve.ops.rope.reference import Rope
from latentserve.ops.runtime.launch import cdiv, dense_rows, launch, power_of_two
from latentserve.ops.runtime.numerics import LOG2_E
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.protocol.step import DECODE_SPAN


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    stride: int,
    head_stride: int,
    positions: tl.tensor,
    cache_rows: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    fixed_scales: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_HEADS_PADDED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    frequencies: tl.tensor,
    magnitude: float,
    ADJACENT: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 2 * KV_HEADS
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    row = tl.load(cache_rows + token)
    cos, sin = cos_sin(tl.load(positions + token), frequencies, magnitude, ADJACENT, HEAD_DIM, BLOCK)
    pdl_wait_and_launch()
    qkv += token * stride
    heads, kv_heads = tl.arange(0, HEADS_PADDED)[:, None], tl.arange(0, KV_HEADS_PADDED)[:, None]
    rotate_in_place(qkv + heads * head_stride, heads < HEADS, cos, sin, ADJACENT, HEAD_DIM)
    real = (kv_heads < KV_HEADS) & (row >= 0)
    for is_value in tl.static_range(2):
        part = is_value * KV_HEADS + kv_heads
        source = qkv + (HEADS + part) * head_stride
        if is_value:
            x = tl.load(source + columns, real & (columns < HEAD_DIM), other=0.0).to(tl.float32)
        else:
            x = load_rotated(source, real, cos, sin, ADJACENT, HEAD_DIM)
        store_parts(
            x, real, cache, cache_scales, fixed_scales, row, part, part * HEAD_DIM, PARTS * HEAD_DIM, PARTS, HEAD_DIM
        )


def rotate_and_store(qkv: Tensor, heads: int, rope: Rope, cache: CacheRows, batch: Batch) -> None:
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = (all_heads - heads) // 2
    launch(
        _rotate_and_store,
        (tokens,),
        *(qkv, qkv.stride(0), qkv.stride(1), batch.positions, batch.cache_rows),
        *(as_bytes(cache.values), cache.scales, cache.fixed_scales),
        *(heads, power_of_two(heads), kv_heads, power_of_two(kv_heads), head_dim, power_of_two(head_dim)),
        **rope_arguments(rope),
        pdl=True,
    )


@triton.jit(do_not_specialize=["first_span", "table_stride"])
def _gqa_attention(
    q: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    spans: tl.tensor,
    first_span: int,
    page_table: tl.tensor,
    table_stride: int,
    out: tl.tensor,
    scale: float,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A tile's queries are (token, head) pairs of one span and one key head."""
    span, first, kv_head = spans + 4 * (first_span + tl.program_id(0)), tl.program_id(1) * QUERIES, tl.program_id(2)
    slot, start, length, row = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    pdl_wait_and_launch()
    if first >= length * GROUP:
        return
    pair, columns, keys = first + tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :], tl.arange(0, KEYS)
    token, head = pair // GROUP, kv_head * GROUP + pair % GROUP
    rows, wanted = (row + token).to(tl.int64), (token < length) & (columns < HEAD_DIM)
    queries = tl.load(q + rows * q_stride + head * q_head_stride + columns, wanted, other=0.0)

    row_max, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    acc = tl.zeros((QUERIES, BLOCK), tl.float32)
    end = start + tl.minimum(length, (first + QUERIES - 1) // GROUP + 1)
    for position in range(0, end, KEYS):
        page = tl.load(page_table + slot * table_stride + position // PAGE).to(tl.int64)
        parts, seen = (page * PAGE + position % PAGE + keys) * (2 * KV_HEADS) + kv_head, position + keys < end
        places, inside = cache + parts[:, None] * HEAD_DIM + columns, seen[:, None] & (columns < HEAD_DIM)
        scores = tl.dot(queries, tl.trans(load_unscaled(places, inside, queries.dtype))) * scale
        if cache_scales is not None:
            scores *= tl.load(cache_scales + parts, seen, other=0.0)[None, :]
        scores = tl.where(position + keys[None, :] <= start + token, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * decay + tl.sum(probs, 1)
        if cache_scales is not None:
            probs *= tl.load(cache_scales + parts + KV_HEADS, seen, other=0.0)[None, :]
        values = load_unscaled(places + KV_HEADS * HEAD_DIM, inside, queries.dtype)
        acc = tl.dot(probs.to(queries.dtype), values, acc * decay[:, None])
    tl.store(out + (rows * (GROUP * KV_HEADS) + head) * HEAD_DIM + columns, acc / total[:, None], wanted)


def gqa_attention(q: Tensor, cache: CacheRows, batch: Batch, scale: float) -> Tensor:
    q, (_, heads, head_dim), out = dense_rows(q), q.shape, q.new_zeros(q.shape)
    kv_heads = cache.values.shape[1] // (2 * head_dim)
    group, block = heads // kv_heads, max(power_of_two(head_dim), 16)
    longest = max((span.length for span in batch.prefill_spans), default=0)
    decode = 0, batch.num_decode_spans, DECODE_SPAN, 16
    for first, spans, length, queries in (decode, (batch.num_decode_spans, len(batch.prefill_spans), longest, 64)):
        if spans:
            launch(
                _gqa_attention,
                (spans, cdiv(length * group, queries), kv_heads),
                *(q, q.stride(0), q.stride(1), as_bytes(cache.values), cache.scales, batch.spans, first),
                *(batch.page_table, batch.page_table.stride(0), out, scale * LOG2_E.value),
                *(group, kv_heads, head_dim, block, batch.page_size, queries, 64 if block <= 128 else 32),
                num_stages=2,
                pdl=True,
            )
    return out
