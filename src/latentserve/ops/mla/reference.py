"""Multi-head latent attention, in its absorbed form (decode spans) and its expanded form (prefill spans).

A cached row is the normalised latent (`rank` values), then the RoPE key that all heads share. `kv_up` maps a latent
to each head's `nope` key values, then its value. A query head is `nope` values, then the RoPE ones, of which there
may be none.
"""

import torch
from torch import Tensor

from latentserve.ops.batch import Batch, Span
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.rope.reference import Rope, rotate
from latentserve.ops.runtime.dispatch import operation
from latentserve.ops.weight import Weight

# Queries that a reference scores at once, which bounds its [heads, queries, context] matrix.
QUERY_BLOCK = 256


@operation(kernel="latentserve.ops.mla.kernels:store_and_absorb")
def store_and_absorb(
    q: Tensor, kv: Tensor, norm: Norm, rope: Rope | None, kv_up: Weight, cache: CacheRows, batch: Batch, absorb: int
) -> Tensor:
    """Cache kv, [tokens, rank + rope], and rotate q, [tokens, heads, nope + rope], in place.

    Returns the first `absorb` tokens' queries in the latent's space: [absorb, heads, rank].
    """
    rank = kv_up.columns
    nope = q.shape[-1] - (kv.shape[-1] - rank)
    parts = rms_norm.reference(kv[:, :rank], norm), rotate(kv[:, rank:], batch.positions, rope)
    cache.write(batch.cache_rows, [part for part in parts if part.shape[1]])
    q[..., nope:] = rotate(q[..., nope:], batch.positions, rope)
    key_up = kv_up.expand(q.dtype).view(q.shape[1], -1, rank)[:, :nope]
    return torch.einsum("thn,hnr->thr", q[:absorb, :, :nope], key_up).contiguous()


@operation(kernel="latentserve.ops.mla.decode:mla_decode")
def mla_decode(q_latent: Tensor, q_rope: Tensor, cache: CacheRows, batch: Batch, scale: float) -> Tensor:
    """For the decode spans' tokens, each head's mean latent: [decode tokens, heads, rank]. Padding gives zeros."""
    rank = q_latent.shape[-1]
    out = torch.zeros_like(q_latent)
    for span in batch.host_spans()[: batch.num_decode_spans]:
        rows = _read(cache, batch, span, rank, torch.float32)
        queries = torch.cat([q_latent[span.rows], q_rope[span.rows]], -1).float()
        weights = _causal_softmax(torch.einsum("thc,sc->hts", queries, rows) * scale, span.start)
        out[span.rows] = torch.einsum("hts,sr->thr", weights, rows[:, :rank]).to(out.dtype)
    return out


@operation(kernel="latentserve.ops.mla.prefill:mla_prefill")
def mla_prefill(
    q: Tensor, kv_up: Weight, cache: CacheRows, batch: Batch, scale: float, out: Tensor, mask: Tensor | None = None
) -> None:
    """Fill the prefill spans' rows of out, [tokens, heads, v_dim]. q and out cover the whole batch.

    With `mask`, from `selection_mask`, a token attends only to the positions whose bits are set. There must be some.
    """
    rank, heads = kv_up.columns, q.shape[1]
    rope_dim = cache.values.shape[-1] - rank
    for span in batch.prefill_spans:
        rows = _read(cache, batch, span, rank, q.dtype)
        expanded = (rows[:, :rank] @ kv_up.expand(q.dtype).T).view(span.end, heads, -1).float()
        keys, values = expanded.split([q.shape[-1] - rope_dim, out.shape[-1]], -1)
        keys = torch.cat([keys, rows[:, None, rank:].expand(-1, heads, -1)], -1)
        for done in range(0, span.length, QUERY_BLOCK):
            block = Span(span.slot, span.start + done, min(QUERY_BLOCK, span.length - done), span.row + done)
            scores = torch.einsum("thc,shc->hts", q[block.rows].float(), keys[: block.end]) * scale
            if mask is not None:
                bits = mask[block.rows, :, None] >> torch.arange(32, device=mask.device) & 1
                scores = scores.masked_fill(bits.flatten(1)[:, : block.end] == 0, -torch.inf)
            weights = _causal_softmax(scores, block.start)
            out[block.rows] = torch.einsum("hts,shv->thv", weights, values[: block.end]).to(out.dtype)


def _read(cache: CacheRows, batch: Batch, span: Span, rank: int, dtype: torch.dtype) -> Tensor:
    return cache.read(batch.context_rows(span), [part for part in (rank, cache.values.shape[-1] - rank) if part], dtype)


def _causal_softmax(scores: Tensor, start: int) -> Tensor:
    """scores: [heads, queries, keys], where the first query stands at position `start`."""
    future = torch.ones_like(scores[0], dtype=torch.bool).triu(start + 1)
    return scores.masked_fill(future, -torch.inf).softmax(-1)
