"""Exact top-k by radix selection, for a few tokens: each token's scores are spread over many programs.

A score's rank is an unsigned integer, lowest for the best. Each of four launches counts the values of one of its bytes,
among the ranks that begin like the k-th. A last launch lists the entries up to that rank.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.runtime.launch import launch
from latentserve.ops.runtime.numerics import to_key
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.sparse.reference import Selection

DIGITS, BASE = tl.constexpr(4), tl.constexpr(256)
TALLY = tl.constexpr(BASE.value + 16)  # a digit's counts, and then what `_narrow` gave for the digit before
PROGRAMS, BLOCK, WARPS = 128, 256, 4  # for each token


@triton.jit
def count_visible(positions: tl.tensor, slots: tl.tensor, token: tl.tensor, RATIO: tl.constexpr) -> tl.tensor:
    return tl.where(tl.load(slots + token) < 0, 0, (tl.load(positions + token) + 1) // RATIO)


@triton.jit
def _own_entries(length: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    each = tl.cdiv(length, BLOCK * tl.num_programs(1)) * BLOCK
    begin = tl.program_id(1) * each
    return begin, tl.minimum(begin + each, length)


@triton.jit
def _load_scores(scores: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    entries = start + tl.arange(0, BLOCK)
    return tl.load(scores + entries, entries < end, 0.0)


@triton.jit
def _ranks(scores: tl.tensor) -> tl.tensor:
    return (to_key(scores) ^ 0x7FFFFFFF).to(tl.uint32, bitcast=True)


@triton.jit
def _narrow(tally: tl.tensor, real: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The k-th rank's digits up to this tally's, and how many of the ranks that begin with them are among the k."""
    counts = tl.load(tally + tl.arange(0, BASE), real, 0)
    prefix, wanted = tl.load(tally + BASE, real, 0), tl.load(tally + BASE + 1, real, K)
    before = tl.cumsum(counts, 0) < wanted
    prefix = tl.where(real, prefix << 8 | tl.sum(before.to(tl.int32)), 0)
    return prefix.to(tl.uint32, bitcast=True), wanted - tl.sum(tl.where(before, counts, 0))


@triton.jit
def _clear_tallies(tallies: tl.tensor) -> None:
    pdl_wait_and_launch()
    tl.store(tallies + tl.program_id(0) * TALLY + tl.arange(0, BASE), 0)


@triton.jit(do_not_specialize=["first", "place"])
def _count_digits(
    scores: tl.tensor,
    score_stride: tl.tensor,
    tallies: tl.tensor,
    own_counts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    place: tl.tensor,
    K: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For each value of the last digit, `own_counts` gets how many of a program's ranks are lower, and equal."""
    row, digits = tl.program_id(0).to(tl.int64), tl.arange(0, BASE)
    length = count_visible(positions, slots, first + row, RATIO)
    begin, end = _own_entries(length, BLOCK)
    pdl_wait_and_launch()
    if (length <= K) | (begin >= end):
        return
    scores += row * score_stride
    tally = tallies + (row * DIGITS + place) * TALLY
    values = _load_scores(scores, begin, end, BLOCK)
    prefix, wanted = _narrow(tally - TALLY, place > 0, K)
    tl.store(tally + BASE, prefix.to(tl.int32, bitcast=True), begin == 0)
    tl.store(tally + BASE + 1, wanted, begin == 0)
    shift = ((3 - place) * 8).to(tl.uint32)
    counts, lower = tl.zeros([BASE], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(begin, end, BLOCK):
        leading, inside = _ranks(values) >> shift, start + tl.arange(0, BLOCK) < end
        values = _load_scores(scores, start + BLOCK, end, BLOCK)
        alike = inside & (leading >> 8 == prefix)
        lower += (inside & (leading >> 8 < prefix)).to(tl.int32)
        if tl.max(alike.to(tl.int32)) > 0:
            counts += tl.histogram((leading % BASE).to(tl.int32), BASE, alike)
    tl.atomic_add(tally + digits, counts, counts > 0, sem="relaxed")
    if place == DIGITS - 1:
        own_counts += (row * tl.num_programs(1) + tl.program_id(1)) * (2 * BASE)
        tl.store(own_counts + digits, tl.sum(lower) + tl.cumsum(counts, 0) - counts)
        tl.store(own_counts + BASE + digits, counts)


@triton.jit(do_not_specialize=["first"])
def _list_best(
    scores: tl.tensor,
    score_stride: tl.tensor,
    tallies: tl.tensor,
    own_counts: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    ranges: tl.tensor,
    PER_PAGE: tl.constexpr,
    PROGRAMS: tl.constexpr,
    K: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, programs = tl.program_id(0).to(tl.int64), tl.arange(0, PROGRAMS)
    token = first + row
    length = count_visible(positions, slots, token, RATIO)
    begin, end = _own_entries(length, BLOCK)
    page_table += tl.load(slots + token).to(tl.int64) * table_stride
    pdl_wait_and_launch()
    if tl.program_id(1) == 0:
        tl.store(ranges + token * 2, token * K)
        tl.store(ranges + token * 2 + 1, tl.minimum(length, K))
    if begin >= end:
        return
    scores += row * score_stride
    values = _load_scores(scores, begin, end, BLOCK)
    cutoff, wanted = _narrow(tallies + (row * DIGITS + DIGITS - 1) * TALLY, length > K, K)
    own_counts += (row * PROGRAMS + programs) * (2 * BASE) + (cutoff % BASE).to(tl.int32)
    earlier = (programs < tl.program_id(1)) & (length > K)
    listed = tl.sum(tl.load(own_counts, earlier, 0)) + tl.where(length > K, 0, begin)
    tied = tl.sum(tl.load(own_counts + BASE, earlier, 0))
    for start in range(begin, end, BLOCK):
        entries, ranks = start + tl.arange(0, BLOCK), _ranks(values)
        values = _load_scores(scores, start + BLOCK, end, BLOCK)
        pages = tl.load(page_table + entries // PER_PAGE, entries < end)
        better = (entries < end) & ((ranks < cutoff) | (length <= K))
        ties = (entries < end) & (ranks == cutoff) & (length > K)
        marks = better.to(tl.int32) + (ties.to(tl.int32) << 16)  # two counts in one sum
        before, total = tl.cumsum(marks, 0) - marks, tl.sum(marks)
        ties_before = tied + (before >> 16)
        places = token * K + listed + (before & 0xFFFF) + tl.minimum(ties_before, wanted)
        tl.store(rows + places, pages * PER_PAGE + entries % PER_PAGE, better | (ties & (ties_before < wanted)))
        listed, tied = listed + (total & 0xFFFF), tied + (total >> 16)


def radix_top_k(scores: Tensor, batch: Batch, tokens: slice, ratio: int, k: int, out: Selection) -> None:
    count = len(scores)
    tallies = scores.new_empty(count, DIGITS.value, TALLY.value, dtype=torch.int32)
    own_counts = tallies.new_empty(count, PROGRAMS, 2, BASE.value)
    common = scores, scores.stride(0), tallies, own_counts, batch.positions, batch.token_slots, tokens.start
    launch(_clear_tallies, (count * DIGITS.value,), tallies, pdl=True)
    for place in range(DIGITS.value):
        launch(_count_digits, (count, PROGRAMS), *common, place, k, ratio, BLOCK, pdl=True, num_warps=WARPS)
    pages = batch.page_table, batch.page_table.stride(0), *out, batch.page_size // ratio
    launch(_list_best, (count, PROGRAMS), *common, *pages, PROGRAMS, k, ratio, BLOCK, pdl=True, num_warps=WARPS)
