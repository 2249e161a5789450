"""The compressor as one kernel: a token that ends a block pools, normalises, rotates and caches that block's entry."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.compress.reference import Pooling
from latentserve.ops.compress.window_kernels import end_angles, normalise_rows, rope_dim_of, rotate_pairs
from latentserve.ops.kv.kernels import as_bytes, store_parts
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.runtime.launch import cdiv, launch
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.sparse.reference import Selection

POOLED_AT_ONCE = 16  # tokens
LISTED_AT_ONCE = 1024  # entries
NO_GATE = tl.constexpr(-1e30)


@triton.jit
def pool_block(
    own: tl.tensor,
    ring: tl.tensor,
    gate_bias: tl.tensor,
    slots: tl.tensor,
    token: tl.tensor,
    position: tl.tensor,
    stride: int,
    capacity: int,
    HEAD_DIM: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """The entry that ends at this token, [1, HEAD_DIM]. `own` is the token's row of inputs, `ring` its slot's."""
    HALF: tl.constexpr = BLOCKS * HEAD_DIM
    slot = tl.load(slots + token)
    highest = tl.full([1, HEAD_DIM], NO_GATE, tl.float32)
    mass, total = tl.zeros([1, HEAD_DIM], tl.float32), tl.zeros([1, HEAD_DIM], tl.float32)
    for done in range(0, BLOCKS * RATIO, ROWS):
        place = done + tl.arange(0, ROWS)[:, None]
        back = BLOCKS * RATIO - 1 - place
        channel = place // RATIO * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
        # A slot has one span in a step, so the tokens of this slot before this one are the positions before it.
        fresh = tl.load(slots + token - back, back <= token, -1) == slot
        # Choosing between whole rows, not their starts, keeps the loads vectorised in Triton 3.9.
        rows = tl.where(fresh, own - back * stride + channel, ring + (position - back) % capacity * 2 * HALF + channel)
        exists = back <= position
        values = tl.load(rows, exists, 0.0)
        gates = tl.load(rows + HALF, exists, NO_GATE)
        if gate_bias is not None:
            gates += tl.load(gate_bias + place % RATIO * HALF + channel)
        higher = tl.maximum(highest, tl.max(gates, 0)[None, :])
        weights, decay = tl.exp(gates - higher), tl.exp(highest - higher)
        mass = mass * decay + tl.sum(weights, 0)[None, :]
        total = total * decay + tl.sum(weights * values, 0)[None, :]
        highest = higher
    return total / mass


@triton.jit(do_not_specialize=["decode_tokens", "capacity"])
def _compress(
    inputs: tl.tensor,
    ring: tl.tensor,
    gate_bias: tl.tensor,
    weight: tl.tensor,
    frequencies: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    fixed_scale: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache_rows: tl.tensor,
    block_ends: tl.tensor,
    stride: int,
    decode_tokens: int,
    capacity: int,
    eps: float,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program for each decode token, and then for each of the prefill spans' `block_ends`."""
    INPUTS: tl.constexpr = 2 * BLOCKS * HEAD_DIM
    program, column = tl.program_id(0), tl.arange(0, HEAD_DIM)[None, :]
    token = tl.load(block_ends + program - decode_tokens, program >= decode_tokens, program).to(tl.int64)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    if weight is not None:
        cos, sin = end_angles(position + 1 - RATIO, frequencies, HEAD_DIM, ROPE_DIM)
        gains = tl.load(weight + column).to(tl.float32)
    own, ring = inputs + token * stride, ring + slot.to(tl.int64) * capacity * INPUTS
    pdl_wait_and_launch()
    if (slot >= 0) & (program < decode_tokens):
        channel = tl.arange(0, INPUTS)
        tl.store(ring + position % capacity * INPUTS + channel, tl.load(own + channel))
    if (slot >= 0) & ((position + 1) % RATIO == 0):
        row = tl.load(cache_rows + token) // RATIO
        entry = pool_block(
            own, ring, gate_bias, slots, token, position, stride, capacity, HEAD_DIM, RATIO, BLOCKS, ROWS
        )
        if weight is not None:
            entry = rotate_pairs(normalise_rows(entry, eps) * gains, cos, sin)
        part = tl.zeros([1, 1], tl.int32)
        store_parts(entry, part == 0, entries, scales, fixed_scale, row, part, part, HEAD_DIM, 1, HEAD_DIM)


@triton.jit(do_not_specialize=["tokens", "pages", "most"])
def _select_all_entries(
    rows: tl.tensor,
    ranges: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    page_table: tl.tensor,
    tokens: int,
    pages: int,
    most: int,
    RATIO: tl.constexpr,
    PER_PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A span's last token lists the entries for all of them."""
    token = tl.program_id(0)
    slot, next_slot = tl.load(slots + token), tl.load(slots + token + 1, token + 1 < tokens, -1)
    count = tl.where(slot < 0, 0, (tl.load(positions + token) + 1) // RATIO)
    first = tl.maximum(slot, 0) * most
    pdl_wait_and_launch()
    tl.store(ranges + 2 * token, first)
    tl.store(ranges + 2 * token + 1, count)
    for done in range(0, tl.where(slot == next_slot, 0, count), BLOCK):
        entry = done + tl.arange(0, BLOCK)
        page = tl.load(page_table + slot * pages + entry // PER_PAGE, entry < count)
        tl.store(rows + first + entry, page * PER_PAGE + entry % PER_PAGE, entry < count)


@triton.jit
def _select_pooled_tokens(
    entry_rows: tl.tensor,
    entry_ranges: tl.tensor,
    rows: tl.tensor,
    ranges: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache_rows: tl.tensor,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_launch()
    token, places = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first, pooled = tl.load(entry_ranges + 2 * token), tl.load(entry_ranges + 2 * token + 1) * RATIO
    count = tl.where(tl.load(slots + token) < 0, 0, pooled + (tl.load(positions + token) + 1) % RATIO)
    own = (tl.load(cache_rows + token) // RATIO).to(tl.int32)
    blocks = tl.where(places < pooled, tl.load(entry_rows + first + places // RATIO, places < pooled, 0), own)
    tl.store(rows + token * WIDTH + places, blocks * RATIO + places % RATIO, places < count)
    if tl.program_id(1) == 0:
        tl.store(ranges + 2 * token, token * WIDTH)
        tl.store(ranges + 2 * token + 1, count)


def compress(inputs: Tensor, pooling: Pooling, ring: Tensor, entries: CacheRows, batch: Batch) -> None:
    ratio, decode_tokens = pooling.ratio, batch.num_decode_tokens
    block_ends = batch.once(("block ends", ratio), lambda: _block_ends(batch, ratio))
    weight, eps = pooling.norm or (None, 0.0)
    frequencies, rope_dim = (pooling.rope.frequencies, rope_dim_of(pooling.rope)) if pooling.rope else (None, 0)
    launch(
        _compress,
        (decode_tokens + len(block_ends),),
        *(inputs, ring, pooling.gate_bias, weight, frequencies),
        *(as_bytes(entries.values), entries.scales, entries.fixed_scales),
        *(batch.positions, batch.token_slots, batch.cache_rows, block_ends),
        *(inputs.stride(0), decode_tokens, ring.shape[1], eps),
        *(pooling.head_dim, rope_dim, ratio, pooling.blocks),
        min(POOLED_AT_ONCE, pooling.blocks * ratio),
        pdl=True,
    )


def select_all_entries(batch: Batch, ratio: int) -> Selection:
    table, tokens, per_page = batch.page_table, len(batch.positions), batch.page_size // ratio
    most = batch.max_context // ratio + 1
    selection = Selection(table.new_empty(len(table) * most), table.new_empty(tokens, 2))
    launch(
        _select_all_entries,
        (tokens,),
        *(*selection, batch.positions, batch.token_slots, table, tokens, table.shape[1], most),
        *(ratio, per_page, LISTED_AT_ONCE),
        pdl=True,
    )
    return selection


def select_pooled_tokens(entries: Selection, batch: Batch, ratio: int, k: int) -> Selection:
    tokens, width = len(batch.positions), (k + 1) * ratio
    selection = Selection(entries.rows.new_empty(tokens * width), entries.rows.new_empty(tokens, 2))
    launch(
        _select_pooled_tokens,
        (tokens, cdiv(width, LISTED_AT_ONCE)),
        *(*entries, *selection, batch.positions, batch.token_slots, batch.cache_rows, ratio, width, LISTED_AT_ONCE),
        pdl=True,
    )
    return selection


def _block_ends(batch: Batch, ratio: int) -> Tensor:
    """The prefill spans' tokens that complete a block, as rows of the batch."""
    if not batch.prefill_spans:
        return batch.positions.new_empty(0)
    ends = [np.arange(span.row + (-span.start - 1) % ratio, span.rows.stop, ratio) for span in batch.prefill_spans]
    return to_device(np.concatenate(ends), batch.positions.device, torch.int32)
