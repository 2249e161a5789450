"""Accepting drafts and resuming after them, with one program for each sequence."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.runtime.launch import launch
from latentserve.ops.sampling.acceptance import Frontier
from latentserve.protocol.step import DECODE_SPAN


@triton.jit
def _resume(
    token_ids: tl.tensor,
    positions: tl.tensor,
    spans: tl.tensor,
    frontier_tokens: tl.tensor,
    frontier_stride: int,
    frontier_positions: tl.tensor,
    lookahead: int,
    SPAN: tl.constexpr,
) -> None:
    span = spans + 4 * tl.program_id(0)
    slot, length, row = tl.load(span), tl.load(span + 2), tl.load(span + 3)
    first = tl.load(token_ids + row, length > 0, other=0)
    if first < 0:
        offsets = tl.arange(0, SPAN)
        ids = tl.load(token_ids + row + offsets, offsets < length, other=0)
        known = tl.load(frontier_tokens + slot * frontier_stride - 1 - ids, ids < 0)
        start = tl.load(frontier_positions + slot) - 1 - first - lookahead
        tl.store(token_ids + row + offsets, known, ids < 0)
        tl.store(positions + row + offsets, start + offsets, offsets < length)
        tl.store(span + 1, start)


def resume(token_ids: Tensor, positions: Tensor, spans: Tensor, frontier: Frontier, lookahead: int) -> None:
    tables = frontier.tokens, frontier.tokens.stride(0), frontier.positions
    launch(_resume, (len(spans),), token_ids, positions, spans, *tables, lookahead, SPAN=DECODE_SPAN, num_warps=1)


@triton.jit
def _accept(
    sampled: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    runs: tl.tensor,
    frontier_tokens: tl.tensor,
    frontier_stride: int,
    frontier_positions: tl.tensor,
    counts: tl.tensor,
    counts_stride: int,
    last_rows: tl.tensor,
    SPAN: tl.constexpr,
) -> None:
    run = runs + 4 * tl.program_id(0)
    slot, first, length, row = tl.load(run), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3)
    offsets = tl.arange(0, SPAN)
    tokens = tl.load(sampled + first + offsets, offsets < length, other=0)
    drafts = tl.load(token_ids + row + 1 + offsets, offsets < length - 1, other=-1)
    accepted = tl.min(tl.where(tokens == drafts, SPAN, offsets))
    # Atomic, because a token may be kept twice.
    tl.atomic_add(counts + slot.to(tl.int64) * counts_stride + tokens, 1, offsets <= accepted, sem="relaxed")
    tl.store(frontier_tokens + slot * frontier_stride, tl.load(sampled + first + accepted))
    tl.store(frontier_positions + slot, tl.load(positions + row + accepted) + 1)
    tl.store(last_rows + tl.program_id(0), row + accepted)


def accept(
    sampled: Tensor, token_ids: Tensor, positions: Tensor, runs: Tensor, frontier: Frontier, counts: Tensor
) -> Tensor:
    last_rows = runs.new_empty(len(runs))
    tables = frontier.tokens, frontier.tokens.stride(0), frontier.positions, counts, counts.stride(0)
    arguments = sampled, token_ids, positions, runs, *tables, last_rows
    launch(_accept, (len(runs),), *arguments, SPAN=DECODE_SPAN, num_warps=1)
    return last_rows
