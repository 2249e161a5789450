"""The indexer, which scores a sequence's entries for each token: the sum over heads of weight * relu(query . key)."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.batch import SCRATCH_BYTES, Batch, Span
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.quant.reference import LARGEST, SMALLEST_RANGE
from latentserve.ops.rope.reference import Rope, rotate
from latentserve.ops.runtime.dispatch import Operation
from latentserve.ops.sparse.attention import Selection
from latentserve.ops.sparse.top_k import top_k

# A float32 score, and the third as much again that top-k keeps of maxima.
_BYTES_PER_SCORE = 6
# Queries that the reference scores at once, which bounds its [queries, heads, entries] matrix.
_QUERY_BLOCK = 64


class IndexQueries(NamedTuple):
    values: Tensor  # [tokens, heads, width], contiguous, in the keys' dtype
    weights: Tensor  # [tokens, heads] float32, contiguous; they include the values' scales


class LayerNorm(NamedTuple):
    weight: Tensor  # [width] float32
    bias: Tensor
    eps: float


@Operation
def store_index_keys(keys: Tensor, norm: LayerNorm, rope: Rope, cache: CacheRows, batch: Batch) -> None:
    """Normalise keys, [tokens, width], rotate their first values, and cache them."""
    normed = functional.layer_norm(keys.float(), keys.shape[-1:], norm.weight, norm.bias, norm.eps)
    cache.write(batch.cache_rows, [_rotate_from(0, normed, batch.positions, rope)])


@Operation
def index_queries(
    q: Tensor, weights: Tensor, gain: float, rope: Rope, rotary_start: int, positions: Tensor, dtype: torch.dtype
) -> IndexQueries:
    """Rotate part of q, [tokens, heads, width], and round each head to `dtype`. weights: [tokens, heads]."""
    values, weights = _rotate_from(rotary_start, q.float(), positions, rope), weights.float() * gain
    if dtype in LARGEST:
        scales = values.abs().amax(-1).clamp(min=SMALLEST_RANGE) / LARGEST[dtype]
        values, weights = values / scales[..., None], weights * scales
    return IndexQueries(values.to(dtype), weights.contiguous())


@Operation
def index_scores(
    queries: IndexQueries, keys: CacheRows, batch: Batch, tokens: slice, ratio: int, k: int, out: Tensor
) -> None:
    """Fill out, [these tokens, entries] float32. The tokens are all of decode spans or all of long ones.

    Only visible entries need be scored, and only for tokens that see more than `k`.
    """
    for piece in pieces(batch.host_spans(), tokens):
        if piece.end // ratio <= k:
            continue
        context = keys.read(batch.context_rows(piece, ratio), [keys.values.shape[1]], torch.float32)
        for first in range(piece.row, piece.rows.stop, _QUERY_BLOCK):
            block = slice(first, min(first + _QUERY_BLOCK, piece.rows.stop))
            scores = queries.weights[block, None] @ (queries.values[block].float() @ context.T).relu()
            out[block.start - tokens.start : block.stop - tokens.start, : len(context)] = scores[:, 0]


def select_rows(queries: IndexQueries, keys: CacheRows, batch: Batch, k: int, ratio: int = 1) -> Selection:
    """Every token's `k` best entries, as rows of any `Paged` tensor of this ratio."""
    count, short = len(batch.positions), batch.num_decode_tokens
    selection = Selection(batch.positions.new_empty(count * k), batch.positions.new_empty(count, 2))
    longest = max((span.end for span in batch.prefill_spans), default=0)
    for first, stop, context in ((0, short, batch.max_context), (short, count, longest)):
        entries = (context // ratio // 16 + 1) * 16  # kernels are compiled for one kind of stride
        step = max(1, SCRATCH_BYTES // (entries * _BYTES_PER_SCORE))
        scratch = queries.weights.new_empty(min(step, stop - first), entries)
        for start in range(first, stop, step):
            tokens = slice(start, min(start + step, stop))
            scores = scratch[: tokens.stop - start]
            index_scores(queries, keys, batch, tokens, ratio, k, scores)
            top_k(scores, batch, tokens, ratio, k, selection)
    return selection


def pieces(spans: list[Span], tokens: slice) -> Iterator[Span]:
    """The parts of the spans that lie within these rows of the batch."""
    for span in spans:
        first, stop = max(span.row, tokens.start), min(span.rows.stop, tokens.stop)
        if first < stop:
            yield Span(span.slot, span.start + first - span.row, stop - first, first)


def _rotate_from(start: int, x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    stop = start + 2 * len(rope.frequencies)
    return torch.cat([x[..., :start], rotate(x[..., start:stop], positions, rope), x[..., stop:]], -1)
