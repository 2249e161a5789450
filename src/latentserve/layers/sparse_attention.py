"""Latent attention over the rows that an indexer selects."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Builder
from latentserve.layers.indexer import Indexer, IndexerConfig
from latentserve.layers.mla import MLA, MLAConfig
from latentserve.ops.batch import SCRATCH_BYTES, Batch
from latentserve.ops.gemm.reference import grouped_linear, linear
from latentserve.ops.mla.reference import mla_prefill, store_and_absorb
from latentserve.ops.norm.reference import Norm
from latentserve.ops.sparse.attention import Selection, sparse_attention


class SparseAttention(MLA):
    """The first `top_k` tokens of a sequence select everything, so in a prompt they take the cheaper dense form."""

    def __init__(self, builder: Builder, config: MLAConfig, indexer: IndexerConfig, norm: Norm) -> None:
        super().__init__(builder, config, norm)
        self.q_kv = self.q_kv.with_plain_input()  # like the indexer's own projections, since it feeds them
        self.indexer = Indexer(builder / "indexer", indexer)
        self.top_k = indexer.top_k

    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        normed, q_normed = x.new_empty(x.shape), x.new_empty(len(x), self.indexer.config.q_rank)
        q, kv = self.project(x, normed, q_normed)
        out = x.new_empty(len(x), self.heads, self.config.value_width)
        batch.by_span(partial(self._select_and_attend, cache), normed, q_normed, q, kv, out)
        return linear(out.flatten(1), self.out, residual=residual)

    def _select_and_attend(
        self, cache: Cache, batch: Batch, normed: Tensor, q_normed: Tensor, q: Tensor, kv: Tensor, out: Tensor
    ) -> None:
        self.indexer.store(normed, batch, cache)
        if batch.max_context <= self.top_k:
            self.attend(cache, batch, q, kv, out)
        else:
            self._attend_to(self.indexer.select(normed, q_normed, batch, cache), cache, batch, q, kv, out)

    def _attend_to(self, selection: Selection, cache: Cache, batch: Batch, q: Tensor, kv: Tensor, out: Tensor) -> None:
        config, rows = self.config, self.latents.rows(cache)
        dense, runs = batch.once(("sparse runs", self.top_k), lambda: self._divide(batch, q.itemsize))
        absorbed = runs[-1].stop if runs else 0
        q_latent = store_and_absorb(q, kv, self.kv_norm, self.rope, self.kv_up, rows, batch, absorbed)
        for run in runs:
            sources, decode = [(rows, selection.tokens(run))], run.start < batch.num_decode_tokens
            latent = sparse_attention(
                q_latent[run], q[run, :, config.nope_width :], sources, config.scale, None, decode
            )
            grouped_linear(latent, self.kv_up, skip=config.nope_width, out=out[run])
        if dense.prefill_spans:
            mla_prefill(q, self.kv_up, rows, dense, config.scale, out)

    def _divide(self, batch: Batch, itemsize: int) -> tuple[Batch, list[slice]]:
        """The batch with only the dense beginnings of its prefill spans, and the other tokens in runs."""
        most = SCRATCH_BYTES // (self.heads * self.config.kv_rank * itemsize)
        dense, runs = [], [slice(0, batch.num_decode_tokens)] if batch.num_decode_tokens else []
        for span in batch.prefill_spans:
            length, stop = min(max(self.top_k - span.start, 0), span.length), span.rows.stop
            if length:
                dense.append(span._replace(length=length))
            runs += [slice(first, min(first + most, stop)) for first in range(span.row + length, stop, most)]
        return replace(batch, prefill_spans=dense, _memo={}), runs
