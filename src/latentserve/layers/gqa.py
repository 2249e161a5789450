"""Grouped-query attention (GQA), as in Llama."""

from dataclasses import dataclass, replace

from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Block, Builder
from latentserve.layers.kv_cache import KVCache
from latentserve.layers.rope import RopeConfig
from latentserve.ops.batch import Batch
from latentserve.ops.gemm.reference import linear
from latentserve.ops.gqa.reference import gqa_attention, rotate_and_store
from latentserve.ops.norm.reference import Norm
from latentserve.parallel.group import Group


@dataclass(frozen=True)
class GQAConfig:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeConfig


class GQA(Block):
    piecewise = False

    def __init__(self, builder: Builder, config: GQAConfig, norm: Norm) -> None:
        self.norm, self.head_dim = norm, config.head_dim
        self.heads = len(builder.group.share(config.heads, "attention heads"))
        kv_builder = replace(builder, group=_kv_group(builder.group, config.kv_heads))
        kv_heads = len(kv_builder.group.share(config.kv_heads, "key-value heads"))
        self.qkv = builder.stack(
            builder.part("q_proj", config.heads * self.head_dim, config.hidden, "rows"),
            kv_builder.part("k_proj", config.kv_heads * self.head_dim, config.hidden, "rows"),
            kv_builder.part("v_proj", config.kv_heads * self.head_dim, config.hidden, "rows"),
        )
        self.out = builder.output("o_proj", config.hidden, config.heads * self.head_dim)
        self.rope = config.rope.build(builder.device)
        self.kv_cache = KVCache(builder, 2 * kv_heads * self.head_dim, parts=2 * kv_heads, value_parts=kv_heads)

    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        qkv = linear(x, self.qkv, norm=self.norm).unflatten(1, (-1, self.head_dim))
        rows = self.kv_cache.rows(cache)
        rotate_and_store(qkv, self.heads, self.rope, rows, batch)
        attended = gqa_attention(qkv[:, : self.heads], rows, batch, self.head_dim**-0.5)
        return linear(attended.flatten(1), self.out, residual=residual)


def _kv_group(group: Group, kv_heads: int) -> Group:
    """With more ranks than KV heads, neighbouring ranks keep copies of one head."""
    copies, rest = divmod(group.size, kv_heads)
    return group if rest else Group(group.rank // copies, kv_heads)
