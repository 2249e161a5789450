"""Sparse MLA, as in DeepSeek V3.2 and GLM-5: an indexer selects the cached rows that each token attends to."""

from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Builder
from latentserve.layers.indexer import Indexer, IndexerConfig
from latentserve.layers.mla import MLA, MLAConfig
from latentserve.ops.batch import SCRATCH_BYTES, Batch, Span
from latentserve.ops.gemm.reference import grouped_linear
from latentserve.ops.mla.reference import mla_prefill, store_and_absorb
from latentserve.ops.norm.reference import Norm
from latentserve.ops.runtime.branch import aside, rejoin
from latentserve.ops.sparse.mask import selection_mask
from latentserve.ops.sparse.reference import Selection, Source, sparse_attention
from latentserve.ops.sparse.widen import prefill_sources
from latentserve.parallel.group import Group

# What the two forms of a prefill span cost, as measured on an H200:
GATHER_HEADS = 56  # gathering a row takes as long as this many heads' arithmetic on it
EXPANSION_TOKENS = 400  # expanding a context takes as long as attending to it from this many tokens
FILLING_QUERIES = 16384  # the expanded form needs this many tokens x heads to fill the GPU
FEWEST_MASKED = 1024  # tokens. Spans up to here always gather, so the warm-up reaches those kernels at each size.


class SparseMLA(MLA):
    """The first `top_k` tokens of a sequence select everything, so their attention is dense, which is cheaper.

    So it is for a long span some way beyond, if the selection is applied as a mask: the tokens then share their reads.
    """

    def __init__(
        self, builder: Builder, config: MLAConfig, indexer: IndexerConfig, norm: Norm | None, shared: bool = False
    ) -> None:
        """A `shared` layer has no indexer. It reads, in its own cache, the rows that the latest indexer selected."""
        super().__init__(builder, config, norm)
        self.top_k, self.indexer = indexer.top_k, None
        self.dense_context = self.top_k
        self.always_selects = False  # also in a step of short contexts, for those that read `batch.selection` later
        if not shared:
            self.q_kv = self.q_kv.with_plain_input()  # like the indexer's own projections, since it feeds them
            self.indexer = Indexer(builder / "indexer", indexer)

    def without_indexer(self) -> "SparseMLA":
        """A shared layer with the weights and the cache of this one."""
        layer = copy(self)
        layer.indexer = None
        return layer

    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        normed = x.new_empty(x.shape) if self.norm and self.indexer else None
        q, kv = self.project_down(x, normed)
        q_normed, for_indexer = None, []
        if self.indexer is not None:
            q_normed = x.new_empty(q.shape)
            with aside():
                for_indexer = [*self.indexer.project(x if normed is None else normed), q_normed]
        q = self.project_up(q, q_normed)
        out = x.new_empty(len(x), self.heads, self.config.v_dim)
        batch.by_span(partial(self._select_and_attend, cache), q, kv, out, *for_indexer)
        return self.project_out(x, out, residual)

    def _select_and_attend(
        self, cache: Cache, batch: Batch, q: Tensor, kv: Tensor, out: Tensor, *for_indexer: Tensor
    ) -> None:
        dense = not self.always_selects and batch.max_context <= self.top_k
        if self.indexer is not None:
            keys, weights, q_normed = for_indexer
            with aside():
                self.indexer.store(keys, batch, cache)
            batch.selection = batch.selection_mask = None  # their memory serves the next ones
            if not dense:
                batch.selection = self.indexer.select(weights, q_normed, batch, cache)
        if dense:
            self.attend(cache, batch, q, kv, out)
            rejoin()
        else:
            assert batch.selection is not None
            self._attend_to(Selection(*batch.selection), cache, batch, q, kv, out)

    def _attend_to(self, selection: Selection, cache: Cache, batch: Batch, q: Tensor, kv: Tensor, out: Tensor) -> None:
        config, rows = self.config, self.latents.rows(cache)
        dense, runs = batch.once("sparse runs", lambda: self._divide(batch, q.itemsize))
        decodes, widths = slice(batch.num_decode_tokens), [config.kv_rank, config.rope_dim][: 1 + bool(config.rope_dim)]
        absorbed = runs[-1].rows.stop if runs else decodes.stop
        q_latent = store_and_absorb(q, kv, self.kv_norm, self.rope, self.kv_up, rows, batch, absorbed)

        def attend(tokens: slice, source: Source, decode: bool) -> None:
            queries = q_latent[tokens], q[tokens, :, config.nope_dim :] if config.rope_dim else None
            latent = sparse_attention(*queries, [source], config.scale, decode=decode, usual_rows=self.top_k)
            grouped_linear(latent, self.kv_up, skip=config.nope_dim, out=out[tokens])

        if decodes.stop:
            attend(decodes, (rows, selection.tokens(decodes)), decode=True)
        for run in runs:
            for tokens, source in prefill_sources((rows, selection), [run], batch, 1, widths, q.dtype):
                attend(tokens, source, decode=False)
        if batch.selection_mask is None and any(span.end > self.top_k for span in dense.prefill_spans):
            batch.selection_mask = selection_mask(selection, dense, len(rows.values) // batch.page_size)
        if dense.prefill_spans:
            mla_prefill(q, self.kv_up, rows, dense, config.scale, out, batch.selection_mask)

    def _divide(self, batch: Batch, itemsize: int) -> tuple[Batch, list[Span]]:
        """A batch of the prefill tokens that attend densely, and the others in runs that fit the scratch."""
        most = SCRATCH_BYTES // (self.heads * self.config.kv_rank * itemsize)
        dense, runs = [], []
        for span in batch.prefill_spans:
            length = span.length if self._masks(span) else min(max(self.top_k - span.start, 0), span.length)
            if length:
                dense.append(span._replace(length=length))
            for done in range(length, span.length, most):
                runs.append(Span(span.slot, span.start + done, min(most, span.length - done), span.row + done))
        return replace(batch, prefill_spans=dense, _memo={}), runs

    def _masks(self, span: Span) -> bool:
        """Whether the expanded form is the cheaper one for all of this span."""
        config, tokens = self.config, max(span.length, FILLING_QUERIES // self.heads) + EXPANSION_TOKENS
        expanded = tokens * (span.start + span.length / 2) * (self.kv_up.rows + self.heads * config.rope_dim)
        gathered = span.length * self.top_k * max(self.heads, GATHER_HEADS) * (self.row_dim + config.kv_rank)
        return span.length > FEWEST_MASKED and expanded < gathered


@dataclass(frozen=True)
class SelectionRelay:
    """Takes the latest selection to a pipeline stage that starts on a shared layer. All stages number pages alike.

    Piecewise graphs hold the transfer, and their gaps copy from and to its buffers, which later layers may overwrite.
    """

    top_k: int

    @property
    def token_bytes(self) -> int:
        return 4 * (self.top_k + 2)

    def send(self, link: Group, batch: Batch) -> None:
        def copy_out(batch: Batch, rows: Tensor, ranges: Tensor) -> None:
            if batch.selection is not None:  # a step of short contexts has none, and the receiver reads none
                rows.copy_(batch.selection[0].view_as(rows))
                ranges.copy_(batch.selection[1])

        buffers = self._buffers(batch)
        batch.by_span(copy_out, *buffers)
        for each in buffers:
            link.broadcast(each)

    def receive(self, link: Group, batch: Batch) -> None:
        def copy_in(batch: Batch, rows: Tensor, ranges: Tensor) -> None:
            batch.selection = Selection(rows.flatten().clone(), ranges.clone())

        batch.by_span(copy_in, *map(link.broadcast, self._buffers(batch)))

    def _buffers(self, batch: Batch) -> list[Tensor]:
        return [batch.token_slots.new_empty(len(batch.token_slots), width) for width in (self.top_k, 2)]
