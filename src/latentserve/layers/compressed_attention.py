"""Attention over a window of recent tokens and over compressed entries for the whole context, as in DeepSeek V4."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from latentserve.cache.storage import Ring
from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import Part, constant
from latentserve.layers.builder import Block, Builder
from latentserve.layers.kv_cache import IndexKeys, KVCache
from latentserve.layers.rope import RopeConfig
from latentserve.layers.selection_shares import Selector
from latentserve.ops.batch import Batch
from latentserve.ops.compress.reference import Pooling, compress, select_all_entries
from latentserve.ops.compress.window import (
    decode_windows,
    keep_last_rows,
    prefill_windows,
    prepare_heads,
    ring_history,
    rotate_back,
)
from latentserve.ops.gemm.reference import grouped_linear, linear
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.norm.reference import Norm
from latentserve.ops.rope.reference import Rope
from latentserve.ops.runtime.branch import aside, rejoin
from latentserve.ops.sparse.reference import (
    IndexQueries,
    Selection,
    Source,
    index_queries,
    spans_within,
    sparse_attention,
    token_groups,
)
from latentserve.ops.sparse.widen import prefill_sources
from latentserve.ops.weight import Weight

# At this ratio entries overlap, and an indexer picks among them. At the other, a token sees them all.
INDEXED_RATIO, DENSE_RATIO = 4, 128


@dataclass(frozen=True)
class CompressedAttentionConfig:
    hidden: int
    heads: int
    head_dim: int  # also of the one vector that is key and value to all heads
    q_rank: int
    groups: int  # of heads, each with its own low-rank output
    out_rank: int
    window: int
    index_heads: int
    index_dim: int
    top_k: int
    window_rope: RopeConfig  # for layers without entries
    entry_rope: RopeConfig  # for everything in the other layers
    norm_eps: float
    head_norm: bool = True  # whether each query head is normalised

    def index_q_part(self, builder: Builder) -> Part:
        return builder.part("wq_b", self.index_heads * self.index_dim, self.q_rank)

    def index_queries(self, q: Tensor, weights: Tensor, rope: Rope, batch: Batch, dtype: torch.dtype) -> IndexQueries:
        """From the outputs of the GEMMs with `index_q_part` and with the indexer's `weights_proj`."""
        gain, rotary_start = (self.index_heads * self.index_dim) ** -0.5, self.index_dim - self.entry_rope.dim
        q = q.unflatten(1, (self.index_heads, -1))
        return index_queries(q, weights, gain, rope, rotary_start, batch.positions, dtype)


class Context(Protocol):
    """What a layer sees beyond its window."""

    @property
    def projection(self) -> Weight | None:
        """Of the layer's normalised input."""

    @property
    def q_parts(self) -> list[Part]:
        """Of the query latent. The layer stacks them with its own, for one GEMM."""

    def store(self, inputs: Tensor, batch: Batch, cache: Cache) -> None:
        """Add this step's entries, from the output of `projection`."""

    def sees_all(self, batch: Batch) -> bool:
        """Whether `select` gives all earlier entries, in one list for each sequence."""

    def select(self, inputs: Tensor, index_q: Tensor, batch: Batch, cache: Cache) -> Source:
        """The entries that each token sees. `index_q` is the output of `q_parts`."""


class Compressor:
    """Pools tokens into entries. Its owner stacks `parts` with other projections of the same input, for one GEMM."""

    def __init__(self, builder: Builder, config: CompressedAttentionConfig, dim: int, ratio: int, rope: Rope) -> None:
        blocks = 2 if ratio == INDEXED_RATIO else 1
        self.input_dim = 2 * blocks * dim
        self.parts = [builder.part(name, blocks * dim, config.hidden) for name in ("wkv", "wgate")]
        gate_bias = builder.tensor("ape", (ratio, blocks * dim), constant(0))
        self.pooling = Pooling(gate_bias, builder.norm("norm", dim, config.norm_eps), rope)
        self.ring = builder.declare(Ring((self.input_dim,), torch.float32, ring_history(blocks * ratio)))

    def __call__(self, inputs: Tensor, entries: CacheRows, batch: Batch, cache: Cache) -> None:
        compress(inputs, self.pooling, cache[self.ring], entries, batch)
        keep_last_rows(cache[self.ring], inputs, batch)


class EntryIndexer:
    """Scores entries by small keys of its own. Every rank holds all of it, and so selects the same entries."""

    def __init__(self, builder: Builder, config: CompressedAttentionConfig, rope: Rope) -> None:
        self.config, self.rope = config, rope
        self.compressor = Compressor(builder / "compressor", config, config.index_dim, INDEXED_RATIO, rope)
        self.keys = IndexKeys(builder, config.index_dim, INDEXED_RATIO)
        self.parts = [*self.compressor.parts, builder.part("weights_proj", config.index_heads, config.hidden)]
        self.q_part = config.index_q_part(builder)
        self.selector = Selector(builder.group, config.top_k, INDEXED_RATIO)
        self.dense_context = config.top_k * INDEXED_RATIO  # up to here it would select every entry

    def store(self, inputs: Tensor, batch: Batch, cache: Cache) -> None:
        """`inputs` is the output of the GEMM with `parts`."""
        self.compressor(inputs[:, : self.compressor.input_dim], self.keys.rows(cache), batch, cache)

    def select(self, inputs: Tensor, q: Tensor, batch: Batch, cache: Cache) -> Selection:
        head_weights = inputs[:, -self.config.index_heads :]
        queries = self.config.index_queries(q, head_weights, self.rope, batch, self.keys.dtype)
        return self.selector.select_rows(queries, self.keys.rows(cache), batch)


class Entries:
    """A `Context` that is the layer's own."""

    def __init__(self, builder: Builder, config: CompressedAttentionConfig, ratio: int, rope: Rope) -> None:
        self.ratio = ratio
        self.compressor = Compressor(builder / "compressor", config, config.head_dim, ratio, rope)
        self.stored = KVCache(builder, config.head_dim, parts=1, ratio=ratio)
        self.indexer = EntryIndexer(builder / "indexer", config, rope) if ratio == INDEXED_RATIO else None
        parts = self.compressor.parts + (self.indexer.parts if self.indexer else [])
        self.projection = builder.loader.matrix(parts, quantisable=False)
        self.q_parts = [self.indexer.q_part] if self.indexer else []

    def store(self, inputs: Tensor, batch: Batch, cache: Cache) -> None:
        split = self.compressor.input_dim
        self.compressor(inputs[:, :split], self.stored.rows(cache), batch, cache)
        if self.indexer:
            self.indexer.store(inputs[:, split:], batch, cache)

    def sees_all(self, batch: Batch) -> bool:
        return not self.indexer or batch.max_context <= self.indexer.dense_context

    def select(self, inputs: Tensor, index_q: Tensor, batch: Batch, cache: Cache) -> Source:
        rows = self.stored.rows(cache)
        if self.indexer and not self.sees_all(batch):
            return rows, self.indexer.select(inputs, index_q, batch, cache)
        return rows, batch.once(("all entries", self.ratio), lambda: select_all_entries(batch, self.ratio))


class CompressedAttention(Block):
    """At ratio 0 there is only the sliding window."""

    piecewise = True

    def __init__(
        self, builder: Builder, config: CompressedAttentionConfig, ratio: int, norm: Norm, shared: Context | None = None
    ) -> None:
        """Entries that are `shared` with other layers take the place of its own."""
        self.config, self.norm, self.ratio = config, norm, ratio
        self.groups = len(builder.group.share(config.groups, "output groups of attention heads"))
        self.heads = config.heads // config.groups * self.groups
        self.rope = (config.entry_rope if ratio else config.window_rope).build(builder.device)
        self.entries: Context | None = shared or (Entries(builder, config, ratio, self.rope) if ratio else None)
        if isinstance(self.entries, Entries) and self.entries.indexer:
            self.dense_context = self.entries.indexer.dense_context
        self.window = builder.declare(Ring((config.head_dim,), builder.dtype, ring_history(config.window)))

        hidden, all_heads, ranks = config.hidden, config.heads * config.head_dim, config.groups * config.out_rank
        self.q_kv = builder.stack(
            builder.part("wq_a", config.q_rank, hidden), builder.part("wkv", config.head_dim, hidden)
        )
        self.q_norm = builder.norm("q_norm", config.q_rank, config.norm_eps)
        self.kv_norm = builder.norm("kv_norm", config.head_dim, config.norm_eps)
        index_parts = self.entries.q_parts if self.entries else []
        self.q_up = builder.stack(builder.part("wq_b", all_heads, config.q_rank, "rows"), *index_parts)
        self.sinks = builder.tensor("attn_sink", (config.heads,), constant(0), split=True)
        self.out_down = builder.linear("wo_a", ranks, all_heads // config.groups, "rows")
        self.out = builder.output("wo_b", hidden, ranks)

    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        config, projection = self.config, self.entries.projection if self.entries else None
        normed = None if projection is None else x.new_empty(x.shape)
        q_low, kv = linear(x, self.q_kv, norm=self.norm, normed=normed).split([config.q_rank, config.head_dim], 1)
        inputs = kv[:, :0]
        if normed is not None and projection is not None:
            with aside():
                inputs = linear(normed, projection, out_dtype=torch.float32)
        queries = linear(q_low, self.q_up, norm=self.q_norm)
        split, ring = self.heads * config.head_dim, cache[self.window]
        q, index_q = queries[:, :split].unflatten(1, (self.heads, -1)), queries[:, split:]
        keys = prepare_heads(q, kv, self.kv_norm, self.rope, ring, batch, config.head_norm)
        attended = x.new_empty(q.shape)
        batch.by_span(partial(self._store_and_attend, cache), q, keys, attended, inputs, index_q)
        rotate_back(attended, batch.positions, self.rope)
        low_rank = grouped_linear(attended.view(len(x), self.groups, -1), self.out_down)
        return linear(low_rank.flatten(1), self.out, residual=residual)

    def _store_and_attend(
        self, cache: Cache, batch: Batch, q: Tensor, keys: Tensor, out: Tensor, inputs: Tensor, index_q: Tensor
    ) -> None:
        ring, entries = cache[self.window], []
        if self.entries:
            with aside():
                self.entries.store(inputs, batch, cache)
            rejoin()
            entries.append(self.entries.select(inputs, index_q, batch, cache))
        self._attend(q, keys, ring, entries, batch, out)
        keep_last_rows(ring, keys, batch)

    def _attend(self, q: Tensor, keys: Tensor, ring: Tensor, entries: list[Source], batch: Batch, out: Tensor) -> None:
        window, decodes, scale = self.config.window, batch.num_decode_tokens, q.shape[-1] ** -0.5
        usual_rows = window + self.config.top_k * len(entries)

        def attend(tokens: slice, sources: list[Source], decode: bool) -> None:
            groups = None
            if not decode and (self.entries is None or self.entries.sees_all(batch)):
                groups = batch.once(
                    (token_groups, tokens.start, tokens.stop, self.heads),
                    lambda: token_groups(list(spans_within(batch.prefill_spans, tokens)), self.heads, q.device),
                )
            sparse_attention(
                q[tokens], None, sources, scale, self.sinks, decode, out[tokens], usual_rows, groups=groups
            )

        if decodes:
            recent = CacheRows(ring.flatten(0, 1)), decode_windows(batch, window, ring.shape[1])
            older = [(rows, selection.tokens(slice(decodes))) for rows, selection in entries]
            attend(slice(decodes), [recent, *older], decode=True)
        if not batch.prefill_spans:
            return
        rows, windows = prefill_windows(ring, keys, batch, window)  # for the prefill tokens alone
        if not entries:
            attend(slice(decodes, len(q)), [(rows, windows)], decode=False)
            return
        for tokens, source in prefill_sources(
            entries[0], batch.prefill_spans, batch, self.ratio, [q.shape[2]], q.dtype
        ):
            own = windows.tokens(slice(tokens.start - decodes, tokens.stop - decodes))
            attend(tokens, [(rows, own), source], decode=False)
