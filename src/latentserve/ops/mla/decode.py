"""Latent attention in its absorbed form.

The step's contexts are cut into pieces of about equal length, enough of them to fill the card, and a token's partial
results are then merged. The cuts are made on the device, so that one CUDA graph serves any mix of lengths.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.gemm.tiles import pick
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.kv.rows_kernels import as_bytes, load_unscaled
from latentserve.ops.mla import tiles
from latentserve.ops.runtime.launch import cdiv, dense_rows, launch, power_of_two
from latentserve.ops.runtime.numerics import LOG2_E
from latentserve.ops.runtime.pdl import fence, pdl_launch_dependents, pdl_wait, pdl_wait_and_launch, prefetch
from latentserve.ops.runtime.policy import policy, try_hopper


class Pieces(NamedTuple):
    table: Tensor  # [most pieces, 4] int32: token (-1 if unused), slot, first and last-plus-one position
    of_token: Tensor  # [tokens, 2] int32: its first piece, and how many it has


@triton.jit
def _context_blocks(
    positions: tl.tensor, token_slots: tl.tensor, token: tl.tensor, tokens: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    real = tl.load(token_slots + token, token < tokens, other=-1) >= 0
    return tl.where(real, tl.load(positions + token, token < tokens, other=0) // KEYS + 1, 0).to(tl.int64)


@triton.jit
def _piece_count(blocks: tl.tensor, total: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(blocks * wanted // total, blocks), 1).to(tl.int32)


@triton.jit(do_not_specialize=["tokens", "wanted"])
def _cut(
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
        counts = _piece_count(_context_blocks(positions, token_slots, start + lane, tokens, KEYS), total, wanted)
        first += tl.sum(tl.where(start + lane < token, counts, 0))
    blocks = _context_blocks(positions, token_slots, token, tokens, KEYS)
    count, slot, length = (
        _piece_count(blocks, total, wanted),
        tl.load(token_slots + token),
        tl.load(positions + token) + 1,
    )
    tl.store(of_token + 2 * token, first)
    tl.store(of_token + 2 * token + 1, count)
    entries = tl.where(token == tokens - 1, tokens + wanted - first, count)  # the last token marks the unused ones
    for start in range(0, entries, BLOCK):
        piece = start + lane
        entry, inside = table + 4 * (first + piece), piece < entries
        tl.store(entry, tl.where(piece < count, token, -1), inside)
        tl.store(entry + 1, slot, inside)
        tl.store(entry + 2, piece * blocks // count * KEYS, inside)
        tl.store(entry + 3, tl.minimum((piece + 1) * blocks // count * KEYS, length), inside)


def cut_contexts(batch: Batch, wanted: int, keys: int) -> Pieces:
    """Pieces start at multiples of `keys`. A padding token has one piece, which is empty."""
    tokens, positions = batch.num_decode_tokens, batch.positions
    pieces = Pieces(positions.new_empty(tokens + wanted, 4), positions.new_empty(tokens, 2))
    launch(_cut, (tokens,), positions, batch.token_slots, *pieces, tokens, wanted, keys, 256)
    fence()
    return pieces


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    q_latent: tl.tensor,
    q_rotary: tl.tensor,
    rotary_stride: int,
    rotary_head_stride: int,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    pieces: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    scale: float,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    HEAD_BLOCKS: tl.constexpr = (HEADS + QUERIES - 1) // QUERIES
    WIDTH: tl.constexpr = RANK + ROTARY
    DTYPE: tl.constexpr = q_latent.dtype.element_ty
    piece = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64)
    token = tl.load(pieces + 4 * piece).to(tl.int64)
    if token < 0:  # it need not wait, since the first piece is always used and does
        return
    start, end = tl.load(pieces + 4 * piece + 2), tl.load(pieces + 4 * piece + 3)
    pages = page_table + tl.maximum(tl.load(pieces + 4 * piece + 1), 0) * table_stride
    heads = tl.program_id(0) % HEAD_BLOCKS * QUERIES + tl.arange(0, QUERIES)
    rank, rotary, keys = tl.arange(0, RANK)[None, :], tl.arange(0, ROTARY)[None, :], tl.arange(0, KEYS)
    if start < end:
        first_row = tl.load(pages + start // PAGE).to(tl.int64) * PAGE + start % PAGE
        prefetch(cache + first_row * WIDTH + tl.minimum(tl.arange(0, KEYS * 16) * 64, KEYS * WIDTH - 1))
    pdl_wait_and_launch()

    real = heads[:, None] < HEADS
    queries = tl.load(q_latent + (token * HEADS + heads[:, None]) * RANK + rank, real, other=0.0)
    turned = tl.load(q_rotary + token * rotary_stride + heads[:, None] * rotary_head_stride + rotary, real, other=0.0)
    best, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    mean = tl.zeros((QUERIES, RANK), tl.float32)
    for position in range(start, end, KEYS):
        rows = tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE + keys
        seen = position + keys < end
        latents = load_unscaled(cache + rows[:, None] * WIDTH + rank, seen[:, None], DTYPE)
        shared_keys = load_unscaled(cache + rows[:, None] * WIDTH + RANK + rotary, seen[:, None], DTYPE)
        scores, rotary_scores = tl.dot(queries, tl.trans(latents)), tl.dot(turned, tl.trans(shared_keys))
        if cache_scales is not None:
            latent_scales = tl.load(cache_scales + 2 * rows, seen, other=0.0)[None, :]
            scores *= latent_scales
            rotary_scores *= tl.load(cache_scales + 2 * rows + 1, seen, other=0.0)[None, :]
        scores = tl.where(seen[None, :], (scores + rotary_scores) * scale, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        odds, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(odds, 1)
        if cache_scales is not None:
            odds *= latent_scales
        mean = tl.dot(odds.to(DTYPE), latents, mean * decay[:, None])
    total = tl.maximum(total, 1.0)  # below 1 only for an empty piece
    tl.store(partial + (piece * HEADS + heads[:, None]) * RANK + rank, mean * (1 / total)[:, None], real)
    tl.store(log_sums + piece * HEADS + heads, best + tl.log2(total), heads < HEADS)


@triton.jit
def _merge(
    partial: tl.tensor,
    log_sums: tl.tensor,
    of_token: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
    EAGER: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    first, count = tl.load(of_token + 2 * token).to(tl.int64), tl.load(of_token + 2 * token + 1)
    if EAGER:
        pdl_launch_dependents()
    pdl_wait()
    # A finite start keeps empty pieces, whose sums are -inf, from making NaN.
    best, total, mean = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, PIECES):
        piece = start + tl.arange(0, PIECES)
        rows = (first + piece) * HEADS + head
        sums = tl.load(log_sums + rows, piece < count, other=-float("inf"))
        means = tl.load(partial + rows[:, None] * RANK + columns[None, :], piece[:, None] < count, other=0.0)
        new_best = tl.maximum(best, tl.max(sums))
        odds, decay = tl.exp2(sums - new_best), tl.exp2(best - new_best)
        best, total = new_best, total * decay + tl.sum(odds)
        mean = mean * decay + tl.sum(means.to(tl.float32) * odds[:, None], 0)
    pdl_launch_dependents()
    tl.store(out + (token * HEADS + head) * RANK + columns, mean / tl.maximum(total, 1.0))


def merge(partial: Tensor, log_sums: Tensor, of_token: Tensor) -> Tensor:
    """Weigh each token's pieces, [pieces, heads, rank], by the base-2 logarithms of their softmax denominators."""
    tokens, (_, heads, rank) = of_token.shape[0], partial.shape
    out = partial.new_empty(tokens, heads, rank)
    pieces, block, warps, eager = pick(tiles.MERGE, tokens)
    block = min(block, rank)
    arguments = partial, log_sums, of_token, out, heads, rank, pieces, block, eager
    launch(_merge, (tokens, heads, rank // block), *arguments, num_warps=warps, pdl=True)
    return out


def mla_decode(q_latent: Tensor, q_rotary: Tensor, cache: CacheRows, batch: Batch, scale: float) -> Tensor:
    q_latent, q_rotary, (_, heads, rank) = q_latent.contiguous(), dense_rows(q_rotary), q_latent.shape
    tile = pick(tiles.DECODE, heads)
    if not policy().wgmma or cache.scales is not None:
        tile = tiles.AttentionTile(min(max(power_of_two(heads), 16), 32), 32, 4, 2, programs=2)
    head_blocks = cdiv(heads, tile.queries)
    wanted = max(policy().multiprocessors * tile.programs // head_blocks, 1)
    pieces = batch.once(("pieces", wanted, tile.keys), lambda: cut_contexts(batch, wanted, tile.keys))
    most = pieces.table.shape[0]
    partial, log_sums = q_latent.new_empty(most, heads, rank), q_latent.new_empty(most, heads, dtype=torch.float32)
    suits = tiles.hopper_decode_takes(heads, rank, q_rotary.shape[2]) and cache.scales is None and batch.page_size == 64
    arguments = q_latent, q_rotary, cache, batch, pieces.table, partial, log_sums, scale * LOG2_E.value
    if suits and try_hopper("latentserve.ops.mla.decode_hopper:attend", heads, *arguments):
        return merge(partial, log_sums, pieces.of_token)
    launch(
        _attend,
        (most * head_blocks,),
        *(q_latent, q_rotary, q_rotary.stride(0), q_rotary.stride(1), as_bytes(cache.values), cache.scales),
        *(batch.page_table, batch.page_table.stride(0), pieces.table, partial, log_sums, scale * LOG2_E.value),
        *(heads, rank, q_rotary.shape[2], batch.page_size, tile.queries, tile.keys),
        num_warps=tile.warps,
        num_stages=tile.stages,
        pdl=True,
    )
    return merge(partial, log_sums, pieces.of_token)
