"""Attention over selected rows, on any GPU. The heads of one token are the rows of both MMAs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.mla.tiles import hopper_decode_takes
from latentserve.ops.quant.e4m3 import loadable, widen
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.numerics import LOG2_E
from latentserve.ops.runtime.opaque import opaque
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.runtime.policy import policy, try_hopper
from latentserve.ops.sparse.reference import Source

NO_LOGIT = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN


class Tiles(NamedTuple):
    heads: int
    rows: int
    warps: int
    stages: int


NARROW, MIDDLE, WIDE, SMALL = Tiles(16, 64, 4, 3), Tiles(32, 64, 4, 3), Tiles(64, 64, 8, 3), Tiles(16, 32, 4, 3)
NARROW_DECODE = NARROW._replace(warps=8)  # an eight-bit cache is widened by all of them
FEW_HEADS = 256  # of all tokens together: narrow tiles then give more multiprocessors work
# With fewer programs than this share of the multiprocessors, split-KV is faster than the Hopper kernel.
LEAST_OCCUPANCY = 0.4
MOST_SPLITS = 16  # unless that leaves seven multiprocessors in eight idle
MERGED_VALUES = 2048  # by one warp: a sum across warps would take longer than their loads
SINGLE_TILES = (32, 64)  # rows. Splits of one tile are quickest, while each has a multiprocessor to itself.
GROUPED_HEADS = (4, 8, 16, 32)  # few enough for several tokens to fill the Hopper kernel's 64
# A short prefill is a few waves of long programs, the last of them half empty. Splits of this many rows even that out.
SPLIT_PREFILL_TOKENS, PREFILL_SPLITS, SPLIT_ROWS = 512, 4, 512


@triton.jit
def _accumulate(
    state: tl.tuple,
    q: tl.tensor,
    q_rope: tl.tensor,
    scale: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    ROPE_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add the cache rows `rows[begin:end]` to a running softmax: its largest logit, its denominator and its sum."""
    row_max, total, acc = state
    HEAD_DIM: tl.constexpr = q.shape[1]
    PARTS: tl.constexpr = 2 if ROPE_DIM else 1
    for start in range(begin, end, BLOCK_ROWS):
        places = start + tl.arange(0, BLOCK_ROWS)
        # Past the end the last row is read again, and given no weight.
        row = tl.load(rows + tl.minimum(places, end - 1)).to(tl.int64)
        pointers = values + row[:, None] * (HEAD_DIM + ROPE_DIM)
        # All loads come first: without a pipeline, each would otherwise wait for the MMA before it.
        keys = tl.load(pointers + tl.arange(0, HEAD_DIM))
        if ROPE_DIM:
            rope = tl.load(pointers + HEAD_DIM + tl.arange(0, ROPE_DIM))
        if scales is not None:
            key_scales = tl.load(scales + row * PARTS)
            rope_scales = tl.load(scales + row * PARTS + PARTS - 1)
        keys = widen(keys, q.dtype)
        if scales is not None:
            keys = opaque(keys)  # see `mla.decode`
        logits = tl.dot(q, tl.trans(keys))
        if scales is not None:
            logits *= key_scales
        if ROPE_DIM:
            rope = tl.trans(widen(rope, q.dtype))
            if scales is not None:
                logits += tl.dot(q_rope, rope) * rope_scales
            else:
                logits = tl.dot(q_rope, rope, logits)
        logits = tl.where(places < end, logits * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * decay + tl.sum(weights, 1)
        if scales is not None:
            weights *= key_scales
        acc = tl.dot(weights.to(q.dtype), keys, acc * decay[:, None])
    return row_max, total, acc


@triton.jit(do_not_specialize_on_alignment=["rows", "ranges", "other_rows", "other_ranges"])
def _sparse_attention(
    q: tl.tensor,
    q_token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_rope: tl.tensor,
    rope_token_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    ranges: tl.tensor,
    other_values: tl.tensor,
    other_scales: tl.tensor,
    other_rows: tl.tensor,
    other_ranges: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Some heads of one token, over one split of its rows. out: [tokens, heads, splits, head_dim]."""
    pdl_wait_and_launch()
    HEAD_BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token, split, splits = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    heads = (tl.program_id(0) % HEAD_BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)
    real, columns = heads < HEADS, tl.arange(0, HEAD_DIM)
    q = tl.load(q + token * q_token_stride + heads[:, None] * q_head_stride + columns, real[:, None], 0.0)
    if ROPE_DIM:
        q_rope += token * rope_token_stride + heads[:, None] * rope_head_stride
        q_rope = tl.load(q_rope + tl.arange(0, ROPE_DIM), real[:, None], 0.0)
    row_max, total = tl.full([BLOCK_HEADS], NO_LOGIT, tl.float32), tl.zeros([BLOCK_HEADS], tl.float32)
    if sinks is not None:
        row_max = tl.where(split == 0, tl.maximum(tl.load(sinks + heads, real, 0.0) * LOG2_E, NO_LOGIT), row_max)
        total = tl.where(split == 0, 1.0, total)
    state = row_max, total, tl.zeros([BLOCK_HEADS, HEAD_DIM], tl.float32)

    # The splits are whole tiles of one run: the first source's tiles, then the other's.
    count = tl.load(ranges + token * 2 + 1)
    other_start, other_count = tl.cdiv(count, BLOCK_ROWS) * BLOCK_ROWS, 0
    if other_values is not None:
        other_count = tl.load(other_ranges + token * 2 + 1)
    split_rows = tl.cdiv(other_start + other_count, BLOCK_ROWS * splits) * BLOCK_ROWS
    begin, end = split * split_rows, (split + 1) * split_rows
    rows += tl.load(ranges + token * 2)
    state = _accumulate(
        state, q, q_rope, scale, values, scales, rows, begin, tl.minimum(end, count), ROPE_DIM, BLOCK_ROWS
    )
    if other_values is not None:
        other_rows += tl.load(other_ranges + token * 2)
        begin, end = tl.maximum(begin - other_start, 0), tl.minimum(end - other_start, other_count)
        state = _accumulate(
            state, q, q_rope, scale, other_values, other_scales, other_rows, begin, end, ROPE_DIM, BLOCK_ROWS
        )

    row_max, total, acc = state
    total = tl.maximum(total, 1.0)  # which any row or sink makes it reach
    results = (token * HEADS + heads) * splits + split
    if lse is not None:
        tl.store(lse + results, row_max + tl.log2(total), real)
    tl.store(out + results[:, None] * HEAD_DIM + columns, acc / total[:, None], real[:, None])


@triton.jit
def _merge_sparse_splits(
    parts: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pdl_wait_and_launch()
    head, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    results = head * SPLITS + tl.arange(0, SPLITS)
    means, lses = tl.load(parts + results[:, None] * HEAD_DIM + columns), tl.load(lse + results)
    weights = tl.exp2(lses - tl.max(lses))
    tl.store(out + head * HEAD_DIM + columns, tl.sum(means * weights[:, None], 0) / tl.sum(weights))


def sparse_attention(
    q: Tensor,
    q_rope: Tensor | None,
    sources: Sequence[Source],
    scale: float,
    sinks: Tensor | None = None,
    decode: bool = False,
    out: Tensor | None = None,
    usual_rows: int = 0,
    groups: Tensor | None = None,
) -> Tensor:
    tokens, heads, head_dim = q.shape
    out = q.new_empty(q.shape) if out is None else out
    scale *= LOG2_E.value
    size, rope_dim = power_of_two(tokens) if decode else None, 0 if q_rope is None else q_rope.shape[2]
    eight_bit = any(cache.scales is not None for cache, _ in sources)
    fills_gpu = size is None or size * heads // 64 >= LEAST_OCCUPANCY * policy().multiprocessors
    if fills_gpu and (len(sources) == 1 or not eight_bit) and hopper_decode_takes(heads, head_dim, rope_dim):
        variant = heads, rope_dim, len(sources), sinks is None, sources[0][0].values.dtype
        arguments = q, q_rope, sources, scale, sinks, out
        if try_hopper("latentserve.ops.sparse.attention_hopper:attend", variant, *arguments):
            return out
    if groups is not None and heads in GROUPED_HEADS and head_dim == 512 and not rope_dim and not eight_bit:
        kernel = "latentserve.ops.sparse.attention_hopper:attend_in_groups"
        if try_hopper(kernel, (heads, len(sources), sinks is None, q.dtype), q, sources, groups, scale, sinks, out):
            return out
    tiles, splits = _plan(size, heads, eight_bit, usual_rows)
    if not decode and usual_rows >= PREFILL_SPLITS * SPLIT_ROWS and tokens <= SPLIT_PREFILL_TOKENS:
        splits = PREFILL_SPLITS
    parts, lse = out, None
    if splits > 1:
        parts = q.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32)
        lse = parts.new_empty(tokens, heads, splits)
    lists = [each for cache, selection in sources for each in (loadable(cache.values), cache.scales, *selection)]
    rope = (None, 0, 0) if q_rope is None else (q_rope, *q_rope.stride()[:2])
    launch(
        _sparse_attention,
        (tokens * cdiv(heads, tiles.heads), splits),
        *(q, *q.stride()[:2], *rope, *lists, *[None] * (8 - len(lists)), scale, sinks, parts, lse),
        *(heads, head_dim, rope_dim, tiles.heads, tiles.rows),
        pdl=True,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
    if splits > 1:
        columns = min(head_dim, MERGED_VALUES // splits)
        grid = tokens * heads, head_dim // columns
        launch(_merge_sparse_splits, grid, parts, lse, out, head_dim, splits, columns, pdl=True, num_warps=1)
    return out


def _plan(decode_size: int | None, heads: int, eight_bit: bool, usual_rows: int) -> tuple[Tiles, int]:
    """The tiles, and into how many splits a token's rows are cut so that every multiprocessor has work."""
    # Without wgmma, which reads shared memory, widened rows must fit the registers.
    if policy().shared_memory < 160 << 10 or (eight_bit and not policy().wgmma):
        tiles = SMALL
    elif heads <= NARROW.heads or (decode_size is not None and decode_size * heads <= FEW_HEADS):
        tiles = NARROW if decode_size is None else NARROW_DECODE
    else:
        tiles = WIDE if heads >= WIDE.heads and policy().wgmma else MIDDLE
    if decode_size is None:
        return tiles, 1
    room = policy().multiprocessors // (decode_size * cdiv(heads, tiles.heads))
    for rows in SINGLE_TILES if tiles == NARROW_DECODE and usual_rows else ():
        if (splits := power_of_two(cdiv(usual_rows, rows))) <= room:
            return tiles._replace(rows=rows, stages=1), splits
    splits = min(power_of_two(room // 2 + 1), max(power_of_two(room // 8 + 1), MOST_SPLITS))
    # So many splits have one tile each as a rule, and a pipeline would only delay it.
    return tiles._replace(stages=1) if splits > MOST_SPLITS else tiles, splits
