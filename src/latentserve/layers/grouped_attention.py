"""Grouped-query attention, as in Llama."""

from dataclasses import dataclass

from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.attention_cache import AttentionCache
from latentserve.layers.builder import Builder
from latentserve.layers.rope import RopeConfig
from latentserve.ops.batch import Batch
from latentserve.ops.grouped_attention import grouped_attention, rotate_and_store
from latentserve.ops.linear import linear
from latentserve.ops.norm import Norm


@dataclass(frozen=True)
class GroupedAttentionConfig:
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    rope: RopeConfig


class GroupedAttention:
    def __init__(self, builder: Builder, config: GroupedAttentionConfig, norm: Norm) -> None:
        self.norm, self.group, self.width = norm, builder.group, config.head_width
        self.heads = len(builder.group.share(config.heads, "attention heads"))
        kv_heads = len(builder.group.share(config.kv_heads, "key-value heads"))
        heads_of = {"q_proj": config.heads, "k_proj": config.kv_heads, "v_proj": config.kv_heads}
        self.qkv = builder.stack(
            *(builder.part(name, heads * self.width, config.hidden, "rows") for name, heads in heads_of.items())
        )
        self.out = builder.output("o_proj", config.hidden, config.heads * self.width)
        self.rope = config.rope.build(builder.device)
        self.keys_values = AttentionCache(builder, 2 * kv_heads * self.width, parts=2 * kv_heads)

    def __call__(self, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        qkv = linear(x, self.qkv, norm=self.norm).unflatten(1, (-1, self.width))
        rows = self.keys_values.rows(cache)
        rotate_and_store(qkv, self.heads, self.rope, rows, batch)
        attended = grouped_attention(qkv[:, : self.heads], rows, batch, self.width**-0.5)
        return self.group.all_reduce(linear(attended.flatten(1), self.out, residual=self.group.on_first(x)))
