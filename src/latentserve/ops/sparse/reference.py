"""Sparse attention, in which each token reads its own list of KV cache rows, and the indexer that selects them.

All heads share a row as key and as value. The indexer scores an entry by the sum over heads of weight * relu(q . k).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.batch import SCRATCH_BYTES, Batch, Span
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.quant.reference import LARGEST, SMALLEST_RANGE
from latentserve.ops.rope.reference import Rope, rotate
from latentserve.ops.runtime.dispatch import operation, to_device

# Values that the reference gathers at once.
_GATHERED = 1 << 24
GROUP_HEADS = 64  # the rows of Hopper's MMA


class Selection(NamedTuple):
    """Token `t` reads the cache rows `rows[first : first + count]`. Tokens may share parts of the list."""

    rows: Tensor  # [n] int32
    ranges: Tensor  # [tokens, 2] int32, contiguous: first, count

    def tokens(self, which: slice) -> "Selection":
        return Selection(self.rows, self.ranges[which])


Source = tuple[CacheRows, Selection]


@operation(kernel="latentserve.ops.sparse.attention_kernels:sparse_attention")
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
    """One softmax over the rows of one or two sources: [tokens, heads, head_dim], and zeros for a token without rows.

    A row is `head_dim` values, the key for q, [tokens, heads, head_dim], and the value; then the key for
    q_rope, [tokens, heads, rope_dim]. `sinks`, [heads] float32, are logits that only enlarge the denominator.
    With `decode` the tokens may be few, so the kernel uses split-KV. So it does for a short prefill with long lists.
    `usual_rows` is the length to plan for, the same in every step; lists may have any.
    Give `token_groups` if, within a span, each source has one list in which the ranges' beginnings and ends only move
    forward: neighbouring tokens may then share their reads.
    """
    parts = [q] if q_rope is None else [q, q_rope]
    widths, queries = [part.shape[-1] for part in parts], torch.cat(parts, -1).float()
    out = q.new_empty(q.shape) if out is None else out
    most = sum(int(selection.ranges[:, 1].max()) for _, selection in sources)
    step = max(1, _GATHERED // (max(most, 1) * sum(widths)))
    for block in (slice(first, first + step) for first in range(0, len(q), step)):
        gathered = [_gather(cache, selection.tokens(block), widths) for cache, selection in sources]
        rows, real = (torch.cat(each, 1) for each in zip(*gathered, strict=True))
        logits = (queries[block] @ rows.mT * scale).masked_fill(~real[:, None], -torch.inf)
        # Without a sink, this one takes no weight unless the token has no rows.
        sink = logits.new_full((), torch.finfo(torch.float32).min) if sinks is None else sinks[:, None]
        weights = torch.cat([logits, sink.expand(*logits.shape[:2], 1)], -1).softmax(-1)[..., :-1]
        out[block] = weights @ rows[..., : widths[0]]
    return out


def token_groups(spans: Sequence[Span], heads: int, device: torch.device) -> Tensor:
    """[groups, 2]: the first token of each, counted from the first span's, and their number. None crosses spans."""
    size, groups = max(GROUP_HEADS // heads, 1), []
    for span in spans:
        done = np.arange(0, span.length, size)
        groups.append(np.stack([span.row - spans[0].row + done, np.minimum(span.length - done, size)], 1))
    return to_device(np.concatenate(groups), device)


def _gather(cache: CacheRows, selection: Selection, widths: list[int]) -> tuple[Tensor, Tensor]:
    """Each token's rows, padded with zeros to [tokens, most, row_dim], and which of them are real."""
    first, count = selection.ranges.long().unbind(1)
    places = torch.arange(int(count.max()), device=count.device)
    real = places < count[:, None]
    rows = torch.zeros(*real.shape, sum(widths), device=count.device)
    rows[real] = cache.read(selection.rows[(first[:, None] + places)[real]].long(), widths, torch.float32)
    return rows, real


# The kernel holds four times as many scores in one program's registers.
MOST_SELECTED = 4096


def visible_entries(batch: Batch, tokens: slice, ratio: int) -> Tensor:
    """Reference. An entry stands for `ratio` tokens, and is visible from the last of them on."""
    return torch.where(batch.token_slots[tokens] < 0, 0, (batch.positions[tokens] + 1) // ratio)


@operation(kernel="latentserve.ops.sparse.top_k_kernels:top_k")
def top_k(scores: Tensor, batch: Batch, tokens: slice, ratio: int, k: int, out: Selection) -> None:
    """Select the cache rows of these tokens' `k` best visible entries, by position. Ties go to the earlier entry.

    scores: [these tokens, entries] float32; those of a token that sees at most `k` entries do not matter.
    `out` covers the batch, with `k` places in its list for every token.
    """
    visible = visible_entries(batch, tokens, ratio)[:, None]
    entries = torch.arange(scores.shape[1], device=scores.device)
    ranked = scores.masked_fill(visible <= k, 0).masked_fill(entries >= visible, -torch.inf)
    best = ranked.sort(descending=True, stable=True).indices[:, :k].sort().values
    best = best.masked_fill(best >= visible, 0)
    per_page = batch.page_size // ratio
    pages = batch.page_table[batch.token_slots[tokens, None].long(), best // per_page]
    out.rows.view(-1, k)[tokens, : best.shape[1]] = pages * per_page + best % per_page
    out.ranges[tokens, 0] = torch.arange(tokens.start, tokens.stop, device=scores.device) * k
    out.ranges[tokens, 1] = visible[:, 0].clamp(max=k)


# A float32 score, and the third as much again that top-k keeps of maxima.
_BYTES_PER_SCORE = 6
# Queries that the reference scores at once, which bounds its [queries, heads, entries] matrix.
_QUERY_BLOCK = 64


class IndexQueries(NamedTuple):
    values: Tensor  # [tokens, heads, head_dim], contiguous, in the keys' dtype
    weights: Tensor  # [tokens, heads] float32, contiguous; they include the values' scales


class LayerNorm(NamedTuple):
    weight: Tensor  # [head_dim] float32
    bias: Tensor
    eps: float


@operation(kernel="latentserve.ops.sparse.indexer_kernels:store_index_keys")
def store_index_keys(keys: Tensor, norm: LayerNorm, rope: Rope, cache: CacheRows, batch: Batch) -> None:
    """Normalise keys, [tokens, head_dim], rotate their first values, and cache them."""
    normed = functional.layer_norm(keys.float(), keys.shape[-1:], norm.weight, norm.bias, norm.eps)
    cache.write(batch.cache_rows, [_rotate_from(0, normed, batch.positions, rope)])


@operation(kernel="latentserve.ops.sparse.indexer_kernels:index_queries")
def index_queries(
    q: Tensor, weights: Tensor, gain: float, rope: Rope, rope_start: int, positions: Tensor, dtype: torch.dtype
) -> IndexQueries:
    """Rotate part of q, [tokens, heads, head_dim], and quantise each head to `dtype`. weights: [tokens, heads]."""
    values, weights = _rotate_from(rope_start, q.float(), positions, rope), weights.float() * gain
    if dtype in LARGEST:
        scales = values.abs().amax(-1).clamp(min=SMALLEST_RANGE) / LARGEST[dtype]
        values, weights = values / scales[..., None], weights * scales
    return IndexQueries(values.to(dtype), weights.contiguous())


@operation(kernel="latentserve.ops.sparse.indexer_kernels:index_scores")
def index_scores(
    queries: IndexQueries, keys: CacheRows, batch: Batch, tokens: slice, ratio: int, k: int, out: Tensor
) -> None:
    """Fill out, [these tokens, entries] float32. The tokens are all of decode spans or all of prefill spans.

    Only visible entries need be scored, and only for tokens that see more than `k`.
    """
    for span in spans_within(batch.host_spans(), tokens):
        if span.end // ratio <= k:
            continue
        context = keys.read(batch.context_rows(span, ratio), [keys.values.shape[1]], torch.float32)
        for first in range(span.row, span.rows.stop, _QUERY_BLOCK):
            block = slice(first, min(first + _QUERY_BLOCK, span.rows.stop))
            scores = queries.weights[block, None] @ (queries.values[block].float() @ context.T).relu()
            out[block.start - tokens.start : block.stop - tokens.start, : len(context)] = scores[:, 0]


def select_rows(
    queries: IndexQueries, keys: CacheRows, batch: Batch, k: int, ratio: int = 1, share: slice | None = None
) -> Selection:
    """Every token's `k` best entries, as rows of any `Paged` tensor of this ratio.

    With a `share`, the prefill tokens outside those rows of the batch are left unwritten.
    """
    selection = empty_selection(batch, k)
    for tokens, scores in scored_runs(queries, keys, batch, k, ratio, share):
        top_k(scores, batch, tokens, ratio, k, selection)
    return selection


def empty_selection(batch: Batch, k: int) -> Selection:
    count = len(batch.positions)
    return Selection(batch.positions.new_empty(count * k), batch.positions.new_empty(count, 2))


def scored_runs(
    queries: IndexQueries, keys: CacheRows, batch: Batch, k: int, ratio: int, share: slice | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Runs of tokens with their `index_scores`, which the next run may overwrite."""
    decode_tokens = batch.num_decode_tokens
    prefill = share or slice(decode_tokens, len(batch.positions))
    longest = max((span.end for span in batch.prefill_spans), default=0)
    for first, stop, context in ((0, decode_tokens, batch.max_context), (prefill.start, prefill.stop, longest)):
        entries = (context // ratio // 16 + 1) * 16  # kernels are compiled for one kind of stride
        step = max(1, SCRATCH_BYTES // (entries * _BYTES_PER_SCORE))
        scratch = queries.weights.new_empty(min(step, stop - first), entries)
        for start in range(first, stop, step):
            tokens = slice(start, min(start + step, stop))
            scores = scratch[: tokens.stop - start]
            index_scores(queries, keys, batch, tokens, ratio, k, scores)
            yield tokens, scores


def spans_within(spans: list[Span], tokens: slice) -> Iterator[Span]:
    """The parts of the spans that lie within these rows of the batch."""
    for span in spans:
        first, stop = max(span.row, tokens.start), min(span.rows.stop, tokens.stop)
        if first < stop:
            yield Span(span.slot, span.start + first - span.row, stop - first, first)


def _rotate_from(start: int, x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    stop = start + 2 * len(rope.frequencies)
    return torch.cat([x[..., :start], rotate(x[..., start:stop], positions, rope), x[..., stop:]], -1)
