"""The indexer of DeepSeek V3.2 and GLM-5, which chooses the rows that each token attends to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.cache.storage import Paged
from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import constant
from latentserve.layers.builder import Builder
from latentserve.layers.rope import RopeConfig
from latentserve.ops.batch import Batch
from latentserve.ops.gemm.reference import linear
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.sparse.attention import Selection
from latentserve.ops.sparse.indexer import LayerNorm, index_queries, select_rows, store_index_keys

KEY_NORM_EPS = 1e-6


@dataclass(frozen=True)
class IndexerConfig:
    hidden: int
    q_rank: int
    heads: int
    width: int
    top_k: int
    rope: RopeConfig


class IndexKeys:
    """An indexer's paged keys: FP8 with a scale each, unless the model runs in float32."""

    def __init__(self, builder: Builder, width: int, ratio: int = 1) -> None:
        exact = builder.dtype == torch.float32
        self.dtype = torch.float32 if exact else torch.float8_e4m3fn
        self._values = builder.declare(Paged((width,), self.dtype, ratio))
        self._scales = None if exact else builder.declare(Paged((1,), torch.float32, ratio))

    def rows(self, cache: Cache) -> CacheRows:
        return CacheRows(cache[self._values], None if self._scales is None else cache[self._scales])


class Indexer:
    """Every rank holds all of it, and so makes the same choice without exchanging scores."""

    def __init__(self, builder: Builder, config: IndexerConfig) -> None:
        self.config, width = config, config.width
        # Eight-bit activations on the way to the scores would swap many selected rows.
        self.q_up = builder.linear("wq_b", config.heads * width, config.q_rank).with_plain_input()
        self.key = builder.linear("wk", width, config.hidden).with_plain_input()
        self.key_norm = LayerNorm(
            builder.tensor("k_norm.weight", (width,), constant(1)),
            builder.tensor("k_norm.bias", (width,), constant(0)),
            KEY_NORM_EPS,
        )
        head_weights = builder.part("weights_proj", config.heads, config.hidden)
        self.head_weights = builder.loader.matrix([head_weights], quantisable=False)
        self.rope = config.rope.build(builder.device)
        self.keys = IndexKeys(builder, width)

    def store(self, normed: Tensor, batch: Batch, cache: Cache) -> None:
        store_index_keys(linear(normed, self.key), self.key_norm, self.rope, self.keys.rows(cache), batch)

    def select(self, normed: Tensor, q_normed: Tensor, batch: Batch, cache: Cache) -> Selection:
        config = self.config
        q = linear(q_normed, self.q_up).unflatten(1, (config.heads, config.width))
        weights = linear(normed, self.head_weights, out_dtype=torch.float32)
        gain = (config.heads * config.width) ** -0.5
        queries = index_queries(q, weights, gain, self.rope, 0, batch.positions, self.keys.dtype)
        return select_rows(queries, self.keys.rows(cache), batch, config.top_k)
