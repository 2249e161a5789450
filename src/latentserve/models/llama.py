"""Llama and its look-alikes, such as SmolLM2."""

from dataclasses import dataclass

from latentserve.layers.builder import Block, Builder
from latentserve.layers.gqa import GQA, GQAConfig
from latentserve.layers.mlp import MLP
from latentserve.models.decoder import Architecture, Sizes
from latentserve.models.raw_config import RawConfig
from latentserve.models.rope_dialects import read_rope


@dataclass(frozen=True)
class Llama(Architecture):
    attention: GQAConfig
    intermediate_size: int

    def layer(self, builder: Builder, index: int) -> list[Block]:
        before_attention, before_mlp = self.layer_norms(builder)
        return [
            GQA(builder / "self_attn", self.attention, before_attention),
            MLP(builder / "mlp", self.sizes.hidden, self.intermediate_size, before_mlp),
        ]


def read(raw: RawConfig) -> Llama:
    raw.require(sliding_window=None, rope_interleaved=False)
    sizes, heads = Sizes.read(raw), raw.integer("num_attention_heads")
    kv_heads, head_dim = raw.integer("num_key_value_heads", heads), raw.integer("head_dim", sizes.hidden // heads)
    if heads % kv_heads:
        raw.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if head_dim % 2 or head_dim > 256:
        raw.refuse("head_dim", "an even head_dim of at most 256")
    rope, _ = read_rope(raw, head_dim, adjacent=False)
    attention = GQAConfig(sizes.hidden, heads, kv_heads, head_dim, rope)
    return Llama(sizes, attention, raw.integer("intermediate_size"))
