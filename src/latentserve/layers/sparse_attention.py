"""Latent attention over the rows that an indexer selects."""

from dataclasses import replace

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Builder
from latentserve.layers.indexer import Indexer, IndexerConfig
from latentserve.layers.latent_attention import LatentAttention, LatentAttentionConfig
from latentserve.ops.batch import SCRATCH_BYTES, Batch
from latentserve.ops.cache_rows import CacheRows
from latentserve.ops.dispatch import to_device
from latentserve.ops.latent_attention import expanded_attention, store_and_absorb
from latentserve.ops.linear import grouped_linear
from latentserve.ops.norm import Norm
from latentserve.ops.sparse_attention import Selection, sparse_attention


class SparseAttention(LatentAttention):
    """The first `top_k` tokens of a sequence select everything, so in a prompt they take the cheaper dense form."""

    def __init__(self, builder: Builder, config: LatentAttentionConfig, indexer: IndexerConfig, norm: Norm) -> None:
        super().__init__(builder, config, norm)
        self.indexer = Indexer(builder / "indexer", indexer)
        self.top_k = indexer.top_k

    def __call__(self, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        normed, q_normed = x.new_empty(x.shape), x.new_empty(len(x), self.indexer.config.q_rank)
        q, kv = self.project(x, normed, q_normed)
        self.indexer.store(normed, batch, cache)
        if batch.max_context <= self.top_k:
            return self.finish(self.attend(q, kv, batch, cache), x)
        selection = self.indexer.select(normed, q_normed, batch, cache)
        return self.finish(self._attend_to(selection, q, kv, batch, cache), x)

    def _attend_to(self, selection: Selection, q: Tensor, kv: Tensor, batch: Batch, cache: Cache) -> Tensor:
        short, rows = batch.num_short_tokens, self.latents.rows(cache)
        q_latent = store_and_absorb(q, kv, self.kv_norm, self.rope, self.kv_up, rows, batch, short)
        out = q.new_empty(len(q), self.heads, self.config.value_width)
        if short:
            self._attend_absorbed(q_latent, q, rows, selection, slice(0, short), out, decode=True)
        if not batch.long_spans:
            return out
        dense, sparse = batch.once(("sparse", self.top_k), lambda: self._divide(batch, q.itemsize))
        if dense.long_spans:
            expanded_attention(q, self.kv_up, rows, dense, self.config.scale, out)
        if sparse:
            nope = self.config.nope_width
            key_up = self.kv_up.expand(q.dtype).view(self.heads, -1, self.config.kv_rank)[:, :nope]
            for tokens in sparse:
                q_latent = torch.bmm(q[tokens, :, :nope].transpose(0, 1), key_up).transpose(0, 1)
                self._attend_absorbed(q_latent, q, rows, selection, tokens, out, decode=False)
        return out

    def _attend_absorbed(
        self, q_latent: Tensor, q: Tensor, rows: CacheRows, chosen: Selection, tokens: slice, out: Tensor, decode: bool
    ) -> None:
        nope, sources = self.config.nope_width, [(rows, chosen.tokens(tokens))]
        latent = sparse_attention(q_latent, q[tokens, :, nope:], sources, self.config.scale, decode=decode)
        grouped_linear(latent, self.kv_up, skip=nope, out=out[tokens])

    def _divide(self, batch: Batch, itemsize: int) -> tuple[Batch, list[slice]]:
        """The long spans: a batch of their dense beginnings, and the other tokens in runs that fit the scratch."""
        most = max(1, SCRATCH_BYTES // (2 * self.heads * self.config.kv_rank * itemsize))
        dense, sparse = [], []
        for span in batch.long_spans:
            length = min(max(self.top_k - span.start, 0), span.length)
            if length:
                dense.append(span._replace(length=length))
            stop = span.rows.stop
            sparse += [slice(first, min(first + most, stop)) for first in range(span.row + length, stop, most)]
        spans = torch.cat([batch.spans[: batch.num_short_spans], to_device(dense, batch.spans.device).view(-1, 4)])
        return replace(batch, spans=spans, long_spans=dense, max_context=self.top_k, _memo={}), sparse
