"""The least that a step must read and compute, counted from a decoder's own layers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from latentserve.cache.storage import State
from latentserve.layers.builder import Builder
from latentserve.layers.compressed_attention import CompressedAttention, Entries
from latentserve.layers.gqa import GQA
from latentserve.layers.indexer import Indexer
from latentserve.layers.mla import MLA
from latentserve.layers.moe import MoE
from latentserve.layers.shared_entries import SharedEntries
from latentserve.layers.sparse_attention import SparseMLA
from latentserve.models.decoder import Decoder
from latentserve.ops.weight import Quantised, Weight


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops: float
    fp8_flops: float  # also taken for INT8; the same as `flops` on a device without FP8


class Reads(NamedTuple):
    """What a token attends to or scores in one layer: a row for every `ratio` tokens of context, up to `most` rows."""

    row_bytes: int
    row_flops: int
    ratio: int = 1
    most: float = math.inf
    contexts: tuple[float, float] = (0, math.inf)  # it applies above the first length, and up to the second
    fp8: bool = False

    def rows(self, contexts: np.ndarray) -> int:
        """In all, for tokens with these contexts."""
        contexts = contexts[(self.contexts[0] < contexts) & (contexts <= self.contexts[1])]
        return int(np.minimum(contexts // self.ratio, self.most).sum())


@dataclass
class Costs:
    """Routing is taken to be even. Activations, norms and the cache's writes are left out."""

    fixed_bytes: float = 0  # weights that every step reads
    routed: list[tuple[int, int, float]] = field(default_factory=list)  # by layer: experts, chosen, bytes of one
    state_bytes: float = 0  # read and written for each sequence
    reads: list[Reads] = field(default_factory=list)
    token_flops: float = 0
    token_fp8_flops: float = 0

    def step_seconds(self, ceilings: Ceilings, sequences: int, cached: int, new: int) -> float:
        """The floor of a step in which each sequence has `new` tokens after `cached` ones."""
        tokens, contexts = sequences * new, cached + 1 + np.arange(new)
        touched = sum(size * experts * (1 - (1 - chosen / experts) ** tokens) for experts, chosen, size in self.routed)
        cache_bytes = sum(each.rows(contexts[:1]) * each.row_bytes for each in self.reads)
        reading = self.fixed_bytes + touched + sequences * (cache_bytes + self.state_bytes)
        computing = tokens * (self.token_flops / ceilings.flops + self.token_fp8_flops / ceilings.fp8_flops)
        for each in self.reads:
            rate = ceilings.fp8_flops if each.fp8 else ceilings.flops
            computing += sequences * each.rows(contexts) * each.row_flops / rate
        return max(reading / ceilings.bytes_per_second, computing)

    def add_weight(self, weight: Weight, read: float = 1, multiplied: float = 1) -> None:
        """With the shares of it that every step reads, and that each token is multiplied by."""
        self.fixed_bytes += read * _bytes(weight)
        flops = multiplied * 2 * weight.rows * weight.columns
        if isinstance(weight, Quantised) and weight.encoding.activations != "plain":
            self.token_fp8_flops += flops
        else:
            self.token_flops += flops


def count_costs(decoder: Decoder, builder: Builder) -> Costs:
    costs = Costs(fixed_bytes=_bytes(decoder.head))
    states = (storage for storage in builder.storages if isinstance(storage, State))
    costs.state_bytes = 2 * sum(math.prod(state.shape) * state.dtype.itemsize for state in states)
    for projection in (block.mhc.projection for block in decoder.blocks if block.mhc):
        costs.add_weight(Weight(projection, *projection.shape))
    for part in _parts(decoder.blocks):
        if isinstance(part, Weight):
            costs.add_weight(part)
        elif isinstance(part, MoE):
            top_k, experts = part.config.routing.top_k, part.experts
            for weight in (experts.gate_up, experts.down):
                costs.add_weight(weight, experts.shared / experts.number, (top_k + experts.shared) / experts.number)
                costs.routed.append((part.config.routed, top_k, _bytes(weight) / experts.number))
        else:
            costs.reads += _reads(part, builder)
    return costs


def _reads(layer: object, builder: Builder) -> Iterator[Reads]:
    itemsize = builder.cache_dtype.itemsize
    if isinstance(layer, GQA):
        yield Reads((layer.qkv.rows - layer.heads * layer.head_dim) * itemsize, 4 * layer.heads * layer.head_dim)
    elif isinstance(layer, MLA):
        expanded = Reads(layer.row_dim * itemsize, 2 * (layer.kv_up.rows + layer.heads * layer.config.rope_dim))
        if isinstance(layer, SparseMLA):  # tokens that select their rows cannot share an expanded form of them
            absorbed = expanded._replace(row_flops=2 * layer.heads * (layer.row_dim + layer.config.kv_rank))
            yield absorbed._replace(most=layer.top_k, contexts=(layer.top_k, math.inf))
            expanded = expanded._replace(contexts=(0, layer.top_k))
        yield expanded
    elif isinstance(layer, Indexer):
        pool = layer.config.pool
        yield _index_reads(layer.config.heads, layer.config.head_dim, layer.config.top_k // pool, pool)
    elif isinstance(layer, CompressedAttention):
        config, flops = layer.config, 4 * layer.heads * layer.config.head_dim
        yield Reads(config.head_dim * builder.dtype.itemsize, flops, most=config.window)
        entries = layer.entries
        if isinstance(entries, Entries | SharedEntries):
            selects = isinstance(entries, SharedEntries) or entries.indexer
            yield Reads(config.head_dim * itemsize, flops, entries.ratio, config.top_k if selects else math.inf)
            if entries.q_parts:
                scored = _index_reads(config.index_heads, config.index_dim, config.top_k, entries.ratio)
                within = entries.within if isinstance(entries, SharedEntries) else None
                yield scored._replace(most=within.entries) if within else scored


def _index_reads(heads: int, dim: int, top_k: int, ratio: int) -> Reads:
    """A key is FP8, with a float32 scale. None need be scored while all are selected."""
    return Reads(dim + 4, 2 * heads * dim, ratio, contexts=(top_k * ratio, math.inf), fp8=True)


def _parts(holder: object) -> Iterator[object]:
    """Every layer and dense weight below this one."""
    for part in holder if isinstance(holder, list) else vars(holder).values():
        if isinstance(part, Weight):
            yield part
        elif type(part).__module__.startswith("latentserve.layers") and hasattr(part, "__dict__"):
            yield part
            yield from _parts(part)


def _bytes(weight: Weight) -> int:
    return weight.values.nbytes + (weight.scales.nbytes if isinstance(weight, Quantised) else 0)
