"""Exact top-k by a tournament of maxima.

Level 0 is a token's scores, and each level above holds the maxima of groups of four below. The k best entries of a
level lie in the groups of the k best maxima: an entry outside them is beaten by k others. So one kernel, spread over
the GPU, makes the only pass over the context. A second descends the levels and never looks at more than 4k values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.errors import ConfigError
from latentserve.ops.batch import Batch
from latentserve.ops.gemm.tiles import ANY, Table, pick
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.numerics import LOWEST_KEY, from_key, to_key
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.sparse.radix_kernels import count_visible, radix_top_k
from latentserve.ops.sparse.reference import Selection

LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(4096)  # 4 ** LEVELS: the scores under one maximum of the highest level
LEAST_KEPT = 256
# By the number of tokens. Many are faster with small programs, of which several share a multiprocessor.
VALUES_PER_THREAD: Table[int] = [(128, 16), (ANY, 64)]
MOST_WARPS = 8  # each step of the search is a sum across them
# One program for a token leaves most of the GPU idle. With a small k it is still quicker than more launches.
RADIX_TOKENS, RADIX_LEAST_K = 4, 1024
GUESSES = tl.constexpr(16)  # the search's steps by interpolation; bisection then ends any search in 32 more


@triton.jit
def _level_start(chunks: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Where a token's maxima of this level, from 1 up, begin. Each level has a place for every chunk's."""
    return tl.multiple_of(chunks * ((CHUNK - (CHUNK >> 2 * (level - 1))) // 3), 4)


@triton.jit
def _groups_of_four(pointer: tl.tensor, groups: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The groups' values as keys, [groups, 4]. Whole groups are loaded, for which all rows have room."""
    places = groups[:, None] * 4 + tl.arange(0, 4)
    values = tl.load(pointer + places, (groups * 4 < length)[:, None])
    if values.dtype == tl.float32:
        values = to_key(values)
    return tl.where(places < length, values, LOWEST_KEY)


@triton.jit(do_not_specialize=["first", "chunks"])
def _maxima(
    scores: tl.tensor,
    score_stride: tl.tensor,
    maxima: tl.tensor,
    maxima_stride: tl.tensor,
    chunks: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    RATIO: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    pdl_wait_and_launch()
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    length = count_visible(positions, slots, first + row, RATIO)
    if (length <= 4 * KEPT) | (chunk * CHUNK >= length):
        return
    values = _groups_of_four(scores + row * score_stride, chunk * (CHUNK // 4) + tl.arange(0, CHUNK // 4), length)
    for level in tl.static_range(1, LEVELS + 1):
        values = tl.max(tl.reshape(values, [CHUNK >> 2 * level, 4]), 1)
        places = _level_start(chunks, level) + chunk * (CHUNK >> 2 * level) + tl.arange(0, CHUNK >> 2 * level)
        tl.store(maxima + row * maxima_stride + places, values)


@triton.jit
def _cutoff(values: tl.tensor, k: tl.tensor, low: tl.tensor) -> tl.tensor:
    """At least k values reach `low`. It is raised until exactly k do, or until it is the k-th best.

    Interpolating the counts (by the Illinois rule) takes half as many steps as bisection. A guess only has to lie
    between the bounds, whatever the values are.
    """
    # |count - k| / (count + k) at each bound, at first roughly. A bound from the level above is a close one.
    surplus, shortfall = tl.where(low == LOWEST_KEY + 1, 0.5, 0.14), 1.0
    high = tl.max(values)
    low = tl.maximum(low, tl.min(tl.where(values == LOWEST_KEY, high, values)))
    steps, last_side = 0, 0
    while low < high:
        guess = to_key(from_key(low) + (from_key(high) - from_key(low)) * (surplus / (surplus + shortfall)))
        middle = (low | high) - ((low ^ high) >> 1)  # rounds up, and cannot overflow
        middle = tl.where(steps < GUESSES, tl.minimum(tl.maximum(guess, low + 1), high), middle)
        reaching = tl.sum((values >= middle).to(tl.int32))
        low = tl.where(reaching >= k, middle, low)
        high = tl.where(reaching > k, high, tl.where(reaching == k, middle, middle - 1))
        side, distance = tl.where(reaching > k, 1, -1), tl.abs(reaching - k) / (reaching + k)
        damping = tl.where(side == last_side, 0.5, 1.0)
        surplus = tl.where(side > 0, distance, surplus * damping)
        shortfall = tl.where(side > 0, shortfall * damping, distance)
        steps, last_side = steps + 1, side
    return low


@triton.jit
def _places(marked: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many of [groups, 4] are marked before each, and in all."""
    marks = marked.to(tl.int32)
    by_group = tl.sum(marks, 1)
    return (tl.cumsum(by_group, 0) - by_group)[:, None] + tl.cumsum(marks, 1) - marks, tl.sum(by_group)


@triton.jit
def _keep_best(
    values: tl.tensor, groups: tl.tensor, k: tl.tensor, low: tl.tensor, scratch: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The indices in their level of the groups' k best values, ascending, and a bound that those reach."""
    low = _cutoff(values, k, low)
    surplus = tl.sum((values >= low).to(tl.int32)) - k
    if surplus > 0:  # the last of the values that tie at the cutoff lose
        before, ties = _places(values == low)
        values -= ((values == low) & (before >= ties - surplus)).to(tl.int32)
    places, _ = _places(values >= low)
    tl.store(scratch + places, groups[:, None] * 4 + tl.arange(0, 4), values >= low)
    tl.debug_barrier()
    in_order = tl.arange(0, groups.shape[0])
    return tl.load(scratch + in_order, in_order < k, 0), low


@triton.jit(do_not_specialize=["first", "chunks"])
def _descend(
    scores: tl.tensor,
    score_stride: tl.tensor,
    maxima: tl.tensor,
    maxima_stride: tl.tensor,
    chunks: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    lists: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    ranges: tl.tensor,
    PER_PAGE: tl.constexpr,
    K: tl.constexpr,
    RATIO: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    pdl_wait_and_launch()
    row = tl.program_id(0).to(tl.int64)
    token = first + row
    length = count_visible(positions, slots, token, RATIO)
    page_table += tl.load(slots + token).to(tl.int64) * table_stride
    tl.store(ranges + token * 2, token * K)
    tl.store(ranges + token * 2 + 1, tl.minimum(length, K))
    lists += row * KEPT
    in_order = tl.arange(0, KEPT)
    entries = in_order
    if length > K:
        top = 0
        for level in tl.static_range(LEVELS):
            top += (length > (4 * KEPT << 2 * level)).to(tl.int32)
        low = LOWEST_KEY + 1
        for level in range(top, -1, -1):
            if level > 0:
                start = maxima + row * maxima_stride + _level_start(chunks, level)
                values = _groups_of_four(start, entries, ((length - 1) >> 2 * level) + 1)
            else:
                values = _groups_of_four(scores + row * score_stride, entries, length)
            entries, low = _keep_best(values, entries, tl.where(level > 0, KEPT, K), low, lists)
    chosen = in_order < tl.minimum(length, K)
    pages = tl.load(page_table + entries // PER_PAGE, chosen)
    tl.store(rows + token * K + in_order, pages * PER_PAGE + entries % PER_PAGE, chosen)


def top_k(scores: Tensor, batch: Batch, tokens: slice, ratio: int, k: int, out: Selection) -> None:
    count, entries = scores.shape
    kept, chunks = max(power_of_two(k), LEAST_KEPT), cdiv(entries, CHUNK.value)
    if chunks > 4 * kept:
        raise ConfigError(f"The indexer cannot select among {entries} entries. Lower max_model_len.")
    if scores.stride(1) != 1 or scores.stride(0) % 4:
        scores = scores.new_empty(count, cdiv(entries, 16) * 16)[:, :entries].copy_(scores)
    if count <= RADIX_TOKENS and k >= RADIX_LEAST_K:
        radix_top_k(scores, batch, tokens, ratio, k, out)
        return
    maxima = scores.new_empty(count, cdiv(chunks * CHUNK.value // 3, 16) * 16, dtype=torch.int32)
    which = batch.positions, batch.token_slots, tokens.start
    levels = scores, scores.stride(0), maxima, maxima.stride(0), chunks, *which
    if entries > 4 * kept:
        launch(_maxima, (count, chunks), *levels, ratio, kept, pdl=True)
    launch(
        _descend,
        (count,),
        *(*levels, maxima.new_empty(count, kept), batch.page_table, batch.page_table.stride(0), *out),
        *(batch.page_size // ratio, k, ratio, kept),
        pdl=True,
        num_warps=min(max(4 * kept // (32 * pick(VALUES_PER_THREAD, count)), 1), MOST_WARPS),
    )
