"""The indexer of sparse MLA, which scores the context for each token and selects the cached rows that it attends to."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.cache.storage import Ring
from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import constant
from latentserve.layers.builder import Builder
from latentserve.layers.kv_cache import IndexKeys
from latentserve.layers.rope import RopeConfig
from latentserve.layers.selection_shares import Selector
from latentserve.ops.batch import Batch
from latentserve.ops.compress.reference import Pooling, compress, select_pooled_tokens
from latentserve.ops.compress.window import keep_last_rows, ring_history
from latentserve.ops.gemm.reference import linear
from latentserve.ops.rope.reference import Rope
from latentserve.ops.runtime.branch import rejoin
from latentserve.ops.sparse.reference import LayerNorm, Selection, index_queries, store_index_keys

KEY_NORM_EPS = 1e-6


@dataclass(frozen=True)
class IndexerConfig:
    hidden: int
    q_rank: int
    heads: int
    head_dim: int
    top_k: int  # tokens
    rope: RopeConfig | None  # always None with pools
    pool: int = 1  # tokens that share a key. Those of a token's own unfinished pool are selected beside `top_k`.


class Indexer:
    """Every rank holds all of it, and so can select for any token without exchanging scores."""

    def __init__(self, builder: Builder, config: IndexerConfig) -> None:
        self.config, head_dim, hidden = config, config.head_dim, config.hidden
        # Activation quantisation on the way to the scores would swap many selected rows.
        self.q_up = builder.linear("wq_b", config.heads * head_dim, config.q_rank).with_plain_input()
        self.key_norm = LayerNorm(
            builder.tensor("k_norm.weight", (head_dim,), constant(1)),
            builder.tensor("k_norm.bias", (head_dim,), constant(0)),
            KEY_NORM_EPS,
        )
        parts = [builder.part("wk", head_dim, hidden), builder.part("weights_proj", config.heads, hidden)]
        if config.pool > 1:
            parts.insert(1, builder.part("index_kpool_compress_gate", head_dim, hidden))
            self.pooling = Pooling(builder.tensor("index_kpool_compress_ape", (config.pool, head_dim), constant(0)))
            self.ring = builder.declare(Ring((2 * head_dim,), torch.float32, ring_history(config.pool)))
        self.key_and_weights = builder.loader.matrix(parts, quantisable=False)
        if config.rope is None:  # a frequency of zero rotates nothing
            self.rope = Rope(torch.zeros(1, device=builder.device), 1.0, adjacent=True)
        else:
            self.rope = config.rope.build(builder.device)
        self.keys = IndexKeys(builder, head_dim, config.pool)
        self.selector = Selector(builder.group, config.top_k // config.pool, config.pool)

    def project(self, normed: Tensor) -> tuple[Tensor, ...]:
        """Each token's key, [tokens, head_dim], and its weights for the heads, [tokens, heads].

        With pools the key is already normalised, and is followed by as many gates.
        """
        both = linear(normed, self.key_and_weights, out_dtype=torch.float32)
        if self.config.pool > 1:
            keys = both[:, : self.config.head_dim]
            keys.copy_(functional.layer_norm(keys, keys.shape[1:], *self.key_norm))
        return both.tensor_split([-self.config.heads], 1)

    def store(self, keys: Tensor, batch: Batch, cache: Cache) -> None:
        if self.config.pool == 1:
            store_index_keys(keys, self.key_norm, self.rope, self.keys.rows(cache), batch)
        else:
            compress(keys, self.pooling, cache[self.ring], self.keys.rows(cache), batch)
            keep_last_rows(cache[self.ring], keys, batch)

    def select(self, weights: Tensor, q_normed: Tensor, batch: Batch, cache: Cache) -> Selection:
        config, k = self.config, self.selector.k
        q = linear(q_normed, self.q_up).unflatten(1, (config.heads, config.head_dim))
        gain = (config.heads * config.head_dim) ** -0.5
        rejoin()  # the weights and the keys come from the graph's branch
        queries = index_queries(q, weights, gain, self.rope, 0, batch.positions, self.keys.dtype)
        selection = self.selector.select_rows(queries, self.keys.rows(cache), batch)
        return selection if config.pool == 1 else select_pooled_tokens(selection, batch, config.pool, k)
