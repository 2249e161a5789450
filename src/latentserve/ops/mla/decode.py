"""MLA decode: the absorbed form, with split-KV.

The step's contexts are cut into splits of about equal length, enough of them to fill the GPU, and a token's partial
results are then merged by their LSEs. Splits are planned on the device, so one CUDA graph serves any lengths.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.gemm.tiles import ANY, pick
from latentserve.ops.kv.kernels import as_bytes, load_unscaled
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.mla import tiles
from latentserve.ops.runtime.launch import cdiv, dense_rows, launch, power_of_two
from latentserve.ops.runtime.numerics import LOG2_E
from latentserve.ops.runtime.opaque import opaque
from latentserve.ops.runtime.pdl import fence, pdl_launch_dependents, pdl_wait, pdl_wait_and_launch, prefetch
from latentserve.ops.runtime.policy import policy, try_hopper


class Splits(NamedTuple):
    table: Tensor  # [most splits, 4] int32: token (-1 if unused), slot, first and last-plus-one position
    of_token: Tensor  # [tokens, 2] int32: its first split, and how many it has


@triton.jit
def _context_blocks(
    positions: tl.tensor, token_slots: tl.tensor, token: tl.tensor, tokens: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    real = tl.load(token_slots + token, token < tokens, other=-1) >= 0
    return tl.where(real, tl.load(positions + token, token < tokens, other=0) // KEYS + 1, 0).to(tl.int64)


@triton.jit
def _split_count(blocks: tl.tensor, total: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(blocks * wanted // total, blocks), 1).to(tl.int32)


@triton.jit(do_not_specialize=["tokens", "wanted"])
def _plan_splits(
    positions: tl.tensor,
    token_slots: tl.tensor,
    table: tl.tensor,
    of_token: tl.tensor,
    tokens: int,
    wanted: int,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, lane = tl.program_id(0), tl.arange(0, BLOCK)
    total, first = tl.zeros((), tl.int64), 0
    for start in range(0, tokens, BLOCK):
        total += tl.sum(_context_blocks(positions, token_slots, start + lane, tokens, KEYS))
    total = tl.maximum(total, 1)
    for start in range(0, token, BLOCK):
        counts = _split_count(_context_blocks(positions, token_slots, start + lane, tokens, KEYS), total, wanted)
        first += tl.sum(tl.where(start + lane < token, counts, 0))
    blocks = _context_blocks(positions, token_slots, token, tokens, KEYS)
    count = _split_count(blocks, total, wanted)
    slot, length = tl.load(token_slots + token), tl.load(positions + token) + 1
    tl.store(of_token + 2 * token, first)
    tl.store(of_token + 2 * token + 1, count)
    entries = tl.where(token == tokens - 1, tokens + wanted - first, count)  # the last token marks the unused ones
    for start in range(0, entries, BLOCK):
        split = start + lane
        entry, inside = table + 4 * (first + split), split < entries
        tl.store(entry, tl.where(split < count, token, -1), inside)
        tl.store(entry + 1, slot, inside)
        tl.store(entry + 2, split * blocks // count * KEYS, inside)
        tl.store(entry + 3, tl.minimum((split + 1) * blocks // count * KEYS, length), inside)


def plan_splits(batch: Batch, wanted: int, keys: int) -> Splits:
    """Splits start at multiples of `keys`. A padding token has one split, which is empty."""
    tokens, positions = batch.num_decode_tokens, batch.positions
    splits = Splits(positions.new_empty(tokens + wanted, 4), positions.new_empty(tokens, 2))
    launch(_plan_splits, (tokens,), positions, batch.token_slots, *splits, tokens, wanted, keys, 256)
    fence()
    return splits


@triton.jit(do_not_specialize=["table_stride"])
def _mla_decode(
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    rope_stride: int,
    rope_head_stride: int,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    splits: tl.tensor,
    partial: tl.tensor,
    lse: tl.tensor,
    scale: float,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    HEAD_BLOCKS: tl.constexpr = (HEADS + QUERIES - 1) // QUERIES
    ROW_DIM: tl.constexpr = RANK + ROPE_DIM
    PARTS: tl.constexpr = 2 if ROPE_DIM else 1
    DTYPE: tl.constexpr = q_latent.dtype.element_ty
    split = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64)
    token = tl.load(splits + 4 * split).to(tl.int64)
    if token < 0:  # it need not wait, since the first split is always used and does
        return
    start, end = tl.load(splits + 4 * split + 2), tl.load(splits + 4 * split + 3)
    pages = page_table + tl.maximum(tl.load(splits + 4 * split + 1), 0) * table_stride
    heads = tl.program_id(0) % HEAD_BLOCKS * QUERIES + tl.arange(0, QUERIES)
    rank, keys = tl.arange(0, RANK)[None, :], tl.arange(0, KEYS)
    if start < end:
        first_row = tl.load(pages + start // PAGE).to(tl.int64) * PAGE + start % PAGE
        prefetch(cache + first_row * ROW_DIM + tl.minimum(tl.arange(0, KEYS * 16) * 64, KEYS * ROW_DIM - 1))
    pdl_wait_and_launch()

    real = heads[:, None] < HEADS
    queries = tl.load(q_latent + (token * HEADS + heads[:, None]) * RANK + rank, real, other=0.0)
    if ROPE_DIM:
        rope = tl.arange(0, ROPE_DIM)[None, :]
        rope_queries = tl.load(q_rope + token * rope_stride + heads[:, None] * rope_head_stride + rope, real, other=0.0)
    row_max, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    acc = tl.zeros((QUERIES, RANK), tl.float32)
    for position in range(start, end, KEYS):
        rows = tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE + keys
        seen = position + keys < end
        latents = load_unscaled(cache + rows[:, None] * ROW_DIM + rank, seen[:, None], DTYPE)
        if cache_scales is not None:
            latents = opaque(latents)  # or each MMA widens them for itself, and one transposes them byte by byte
        if ROPE_DIM:
            rope_keys = load_unscaled(cache + rows[:, None] * ROW_DIM + RANK + rope, seen[:, None], DTYPE)
        scores = tl.dot(queries, tl.trans(latents))
        if cache_scales is not None:
            latent_scales = tl.load(cache_scales + PARTS * rows, seen, other=0.0)[None, :]
            scores *= latent_scales
        if ROPE_DIM:
            rope_scores = tl.dot(rope_queries, tl.trans(rope_keys))
            if cache_scales is not None:
                rope_scores *= tl.load(cache_scales + PARTS * rows + 1, seen, other=0.0)[None, :]
            scores += rope_scores
        scores = tl.where(seen[None, :], scores * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, decay = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * decay + tl.sum(probs, 1)
        if cache_scales is not None:
            probs *= latent_scales
        acc = tl.dot(probs.to(DTYPE), latents, acc * decay[:, None])
    total = tl.maximum(total, 1.0)  # below 1 only for an empty split
    tl.store(partial + (split * HEADS + heads[:, None]) * RANK + rank, acc * (1 / total)[:, None], real)
    tl.store(lse + split * HEADS + heads, row_max + tl.log2(total), heads < HEADS)


@triton.jit
def _merge_splits(
    partial: tl.tensor,
    lse: tl.tensor,
    of_token: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    EAGER: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    first, count = tl.load(of_token + 2 * token).to(tl.int64), tl.load(of_token + 2 * token + 1)
    if EAGER:
        pdl_launch_dependents()
    pdl_wait()
    # A finite start keeps empty splits, whose LSEs are -inf, from making NaN.
    row_max, total, acc = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, SPLITS):
        split = start + tl.arange(0, SPLITS)
        rows = (first + split) * HEADS + head
        lses = tl.load(lse + rows, split < count, other=-float("inf"))
        partials = tl.load(partial + rows[:, None] * RANK + columns[None, :], split[:, None] < count, other=0.0)
        new_max = tl.maximum(row_max, tl.max(lses))
        probs, decay = tl.exp2(lses - new_max), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * decay + tl.sum(probs)
        acc = acc * decay + tl.sum(partials.to(tl.float32) * probs[:, None], 0)
    pdl_launch_dependents()
    tl.store(out + (token * HEADS + head) * RANK + columns, acc / tl.maximum(total, 1.0))


def merge(partial: Tensor, lse: Tensor, of_token: Tensor, out: Tensor | None = None) -> Tensor:
    """Weigh each token's splits, [splits, heads, rank], by their LSEs, which are to the base 2.

    A prefill span gives `out`. One tile serves those, since their lengths do not follow from the step's.
    """
    tokens, (_, heads, rank) = of_token.shape[0], partial.shape
    splits, block, warps, eager = pick(tiles.MERGE, tokens if out is None else ANY)
    out = partial.new_empty(tokens, heads, rank) if out is None else out
    block = min(block, rank)
    arguments = partial, lse, of_token, out, heads, rank, splits, block, eager
    launch(_merge_splits, (tokens, heads, rank // block), *arguments, num_warps=warps, pdl=True)
    return out


def mla_decode(q_latent: Tensor, q_rope: Tensor, cache: CacheRows, batch: Batch, scale: float) -> Tensor:
    q_latent, q_rope, (_, heads, rank) = q_latent.contiguous(), dense_rows(q_rope), q_latent.shape
    tile = pick(tiles.DECODE if cache.scales is None else tiles.DECODE_EIGHT_BIT, heads)
    if not policy().wgmma:
        tile = tiles.AttentionTile(min(max(power_of_two(heads), 16), 32), 32, 4, 2, programs=2)
    head_blocks = cdiv(heads, tile.queries)
    wanted = max(policy().multiprocessors * tile.programs // head_blocks, 1)
    splits = batch.once(("splits", wanted, tile.keys), lambda: plan_splits(batch, wanted, tile.keys))
    most = splits.table.shape[0]
    partial, lse = q_latent.new_empty(most, heads, rank), q_latent.new_empty(most, heads, dtype=torch.float32)
    suits = tiles.hopper_decode_takes(heads, rank, q_rope.shape[2]) and batch.page_size == 64
    arguments = q_latent, q_rope, cache, batch, splits.table, partial, lse, scale * LOG2_E.value
    variant = *q_rope.shape[1:], cache.values.dtype
    if suits and try_hopper("latentserve.ops.mla.decode_hopper:attend", variant, *arguments):
        return merge(partial, lse, splits.of_token)
    launch(
        _mla_decode,
        (most * head_blocks,),
        *(q_latent, q_rope, q_rope.stride(0), q_rope.stride(1), as_bytes(cache.values), cache.scales),
        *(batch.page_table, batch.page_table.stride(0), splits.table, partial, lse, scale * LOG2_E.value),
        *(heads, rank, q_rope.shape[2], batch.page_size, tile.queries, tile.keys),
        num_warps=tile.warps,
        num_stages=tile.stages,
        pdl=True,
    )
    return merge(partial, lse, splits.of_token)
