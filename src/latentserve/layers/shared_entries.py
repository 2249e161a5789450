"""Compressed entries and selections that one layer makes and the layers after it read, as in DeepSeek V4.1."""

from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.cache.storage import Ring
from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Builder
from latentserve.layers.compressed_attention import CompressedAttentionConfig
from latentserve.layers.kv_cache import IndexKeys, KVCache
from latentserve.layers.selection_shares import Selector
from latentserve.layers.sparse_attention import SelectionRelay
from latentserve.ops.batch import Batch
from latentserve.ops.compress.entries import pool_entries, store_entries
from latentserve.ops.compress.window import keep_last_rows, ring_history
from latentserve.ops.gemm.reference import linear
from latentserve.ops.sparse.candidates import Candidates, select_within
from latentserve.ops.sparse.reference import Selection, Source
from latentserve.parallel.group import Group

POOLED, NOMINATED = "pooled entries", "candidate blocks"  # in `Batch.handed_on`


@dataclass(frozen=True)
class Role:
    """What a layer does for the entries that it reads."""

    ratio: int
    pools: bool  # it is their source
    selects: bool  # otherwise it takes the latest selection
    nominates: Candidates | None = None
    within: Candidates | None = None


class EntryWriter:
    """Declares the cache of one source's entries and of their indexer keys, and fills it from the pooled entries."""

    def __init__(self, builder: Builder, config: CompressedAttentionConfig, ratio: int) -> None:
        self.ratio, self.rope = ratio, config.entry_rope.build(builder.device)
        self.norm = builder.norm("compressor.norm", config.head_dim, config.norm_eps)
        key_part = builder.part("indexer.wk", config.index_dim, config.head_dim)
        self.to_key = builder.loader.matrix([key_part], quantisable=False)
        self.key_norm = builder.norm("indexer.k_norm", config.index_dim, config.norm_eps)
        self.stored = KVCache(builder, config.head_dim, parts=1, ratio=ratio)
        self.keys = IndexKeys(builder, config.index_dim, ratio)

    def __call__(self, pooled: Tensor, batch: Batch, cache: Cache) -> None:
        store_entries(pooled, self.norm, self.rope, self.stored.rows(cache), batch, self.ratio)
        keys = linear(pooled, self.to_key, norm=self.norm, out_dtype=torch.float32)
        store_entries(keys, self.key_norm, self.rope, self.keys.rows(cache), batch, self.ratio)


class SharedEntries:
    """One layer's `Context`. Every rank holds all of it, and so selects the same entries.

    A stage's first reader of a source writes that stage's cache: a source on an earlier stage relays its entries.
    """

    def __init__(self, builder: Builder, source: Builder, config: CompressedAttentionConfig, role: Role) -> None:
        """The builders are those of this layer's attention and of the source's."""
        self.config, self.role, self.ratio, self.within, self._dtype = (
            config,
            role,
            role.ratio,
            role.within,
            builder.dtype,
        )
        self.writer: EntryWriter | None = None
        self.selector = Selector(builder.group, config.top_k, role.ratio)

        def become_writer() -> EntryWriter:
            self.writer = EntryWriter(source, config, role.ratio)
            return self.writer

        writer = builder.shared((EntryWriter, source.prefix), become_writer)
        self.stored, self.keys, self.rope = writer.stored, writer.keys, writer.rope
        parts, self.q_parts = [], [config.index_q_part(builder / "indexer")] if role.selects else []
        if role.pools:
            parts.append(builder.part("compressor.wkv", config.head_dim, config.hidden))
        if role.pools and role.ratio > 1:
            parts.append(builder.part("compressor.wgate", config.head_dim, config.hidden))
            self.ring = builder.declare(Ring((2 * config.head_dim,), torch.float32, ring_history(role.ratio)))
        if role.selects:
            parts.append(builder.part("indexer.weights_proj", config.index_heads, config.hidden))
        self.projection = builder.loader.matrix(parts, quantisable=False) if parts else None

    def store(self, inputs: Tensor, batch: Batch, cache: Cache) -> None:
        if self.role.pools:  # a source always selects too
            batch.handed_on[POOLED] = self._pool(inputs[:, : -self.config.index_heads], batch, cache)
        if self.writer:
            self.writer(batch.handed_on[POOLED].to(self._dtype), batch, cache)

    def sees_all(self, batch: Batch) -> bool:
        return False

    def select(self, inputs: Tensor, index_q: Tensor, batch: Batch, cache: Cache) -> Source:
        if self.role.selects:
            batch.selection = None  # its memory serves the next one
            batch.selection = self._select(index_q, inputs[:, -self.config.index_heads :], batch, cache)
        assert batch.selection is not None
        return self.stored.rows(cache), Selection(*batch.selection)

    def _pool(self, inputs: Tensor, batch: Batch, cache: Cache) -> Tensor:
        if self.ratio == 1:
            return inputs.to(self._dtype, copy=True, memory_format=torch.contiguous_format)
        pooled = pool_entries(inputs, cache[self.ring], batch, self.ratio, self._dtype)
        keep_last_rows(cache[self.ring], inputs, batch)
        return pooled

    def _select(self, q: Tensor, head_weights: Tensor, batch: Batch, cache: Cache) -> Selection:
        queries = self.config.index_queries(q, head_weights, self.rope, batch, self.keys.dtype)
        common = queries, self.keys.rows(cache), batch
        if self.role.nominates:
            selection, batch.handed_on[NOMINATED] = self.selector.select_and_nominate(*common, self.role.nominates)
            return selection
        if self.within:
            return select_within(*common, self.config.top_k, self.ratio, self.within, batch.handed_on[NOMINATED])
        return self.selector.select_rows(*common)


@dataclass(frozen=True)
class EntryRelay:
    """Takes to a pipeline stage what its layers need of earlier ones: parts of `Batch.handed_on`, and the selection."""

    handed_on: dict[str, tuple[int, torch.dtype]]  # the width and type of each
    selection: SelectionRelay | None

    @property
    def token_bytes(self) -> int:
        own = sum(width * dtype.itemsize for width, dtype in self.handed_on.values())
        return own + (self.selection.token_bytes if self.selection else 0)

    def send(self, link: Group, batch: Batch) -> None:
        def copy_out(batch: Batch, *buffers: Tensor) -> None:
            for name, buffer in zip(self.handed_on, buffers, strict=True):
                buffer.copy_(batch.handed_on[name])

        if self.selection:
            self.selection.send(link, batch)
        buffers = self._buffers(batch)
        batch.by_span(copy_out, *buffers)
        for each in buffers:
            link.broadcast(each)

    def receive(self, link: Group, batch: Batch) -> None:
        def copy_in(batch: Batch, *buffers: Tensor) -> None:
            batch.handed_on |= {name: buffer.clone() for name, buffer in zip(self.handed_on, buffers, strict=True)}

        if self.selection:
            self.selection.receive(link, batch)
        batch.by_span(copy_in, *map(link.broadcast, self._buffers(batch)))

    def _buffers(self, batch: Batch) -> list[Tensor]:
        slots = batch.token_slots
        return [slots.new_empty(len(slots), width, dtype=dtype) for width, dtype in self.handed_on.values()]
