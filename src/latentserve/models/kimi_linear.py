"""Kimi Linear: KDA in most layers, and MLA without RoPE in the others."""

import re
from dataclasses import dataclass

from latentserve.layers.builder import Block, Builder
from latentserve.layers.kda import KDA, KDAConfig
from latentserve.layers.mla import MLA, MLAConfig
from latentserve.layers.mlp import MLP
from latentserve.layers.moe import MoE, MoEConfig
from latentserve.models.decoder import Architecture, Sizes
from latentserve.models.deepseek import check_routing, read_dense_layers, read_mla
from latentserve.models.raw_config import RawConfig
from latentserve.ops.kda.reference import TAPS
from latentserve.ops.moe.reference import Routing

KDA_HEAD_DIMS = (16, 32, 64, 128)
# transformers saves a dense layer under the experts' prefix.
_SAVED_DENSE = re.compile(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)")


@dataclass(frozen=True)
class KimiLinear(Architecture):
    kda: KDAConfig
    mla: MLAConfig
    moe: MoEConfig
    intermediate_size: int
    is_kda: tuple[bool, ...]  # by layer
    is_dense: tuple[bool, ...]

    def layer(self, builder: Builder, index: int) -> list[Block]:
        before_attention, before_mlp = self.layer_norms(builder)
        attention: Block
        if self.is_kda[index]:
            attention = KDA(builder / "self_attn", self.kda, before_attention)
        else:
            attention = MLA(builder / "self_attn", self.mla, before_attention)
        if self.is_dense[index]:
            return [attention, MLP(builder / "mlp", self.sizes.hidden, self.intermediate_size, before_mlp)]
        return [attention, MoE(builder / "block_sparse_moe", self.moe, before_mlp)]

    def rename(self, name: str) -> str:
        return _SAVED_DENSE.sub(".mlp.", name)


def read(raw: RawConfig) -> KimiLinear:
    sizes = Sizes.read(raw, spelling(raw, "model_max_length", "max_position_embeddings"))
    raw.require(mla_use_nope=True, sliding_window=None, num_nextn_predict_layers=0)
    return KimiLinear(
        sizes=sizes,
        kda=read_kda(raw, sizes),
        mla=read_mla(raw, sizes.hidden, rotated=False),
        moe=read_moe(raw, sizes.hidden),
        intermediate_size=raw.integer("intermediate_size"),
        is_kda=read_kda_layers(raw, sizes.layers),
        is_dense=read_dense_layers(raw, sizes.layers),
    )


def spelling(raw: RawConfig, published: str, saved: str) -> str:
    """The key that this config uses, of the published one and the one that transformers may save."""
    return saved if saved in raw and published not in raw else published


def read_kda(raw: RawConfig, sizes: Sizes, *other_keys: str) -> KDAConfig:
    if "linear_attn_config" in raw:
        section = raw.section("linear_attn_config")
        heads, head_dim, taps = "num_heads", "head_dim", "short_conv_kernel_size"
        section.only(heads, head_dim, taps, "kda_layers", "full_attn_layers", *other_keys)
    else:
        section, heads, head_dim, taps = raw, "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"
    section.choice(taps, (TAPS,))
    return KDAConfig(sizes.hidden, section.integer(heads), section.choice(head_dim, KDA_HEAD_DIMS), sizes.norm_eps)


def read_kda_layers(raw: RawConfig, layers: int) -> tuple[bool, ...]:
    """Entries past the last layer are allowed, so that `num_hidden_layers` alone can shorten a model."""
    if "layer_types" in raw:
        kinds = raw.by_layer("layer_types", ("linear_attention", "full_attention"), layers)
        return tuple(kind == "linear_attention" for kind in kinds)
    section = raw.section("linear_attn_config")
    kda, mla = (layer_numbers(section, key) for key in ("kda_layers", "full_attn_layers"))
    if any((number in kda) == (number in mla) for number in range(1, layers + 1)):
        section.refuse("kda_layers", f"each layer from 1 to {layers} either there or in full_attn_layers")
    return tuple(number in kda for number in range(1, layers + 1))


def layer_numbers(section: RawConfig, key: str) -> set[int]:
    numbers = section.keys.get(key)
    if not isinstance(numbers, list) or any(type(number) is not int or number < 1 for number in numbers):
        section.refuse(key, "a list of layers, counted from 1")
    return set(numbers)


def read_moe(raw: RawConfig, hidden: int) -> MoEConfig:
    raw.require(moe_router_activation_func="sigmoid")
    groups_key = spelling(raw, "num_expert_group", "n_group")
    routing = Routing(
        top_k=raw.integer(spelling(raw, "num_experts_per_token", "num_experts_per_tok")),
        scoring="sigmoid",
        normalise=raw.flag(spelling(raw, "moe_renormalize", "norm_topk_prob"), True),
        scale=raw.number("routed_scaling_factor"),
        groups=raw.integer(groups_key, 1),
        top_groups=raw.integer("topk_group", 1),
        group_score_experts=2,
    )
    if routing.top_groups < routing.groups:
        raw.require(use_grouped_topk=True)  # vLLM obeys this key, and transformers does not
    moe = MoEConfig(
        hidden=hidden,
        intermediate_size=raw.integer("moe_intermediate_size"),
        routed=raw.integer(spelling(raw, "num_experts", "num_local_experts")),
        shared=raw.integer(spelling(raw, "num_shared_experts", "n_shared_experts"), least=0),
        routing=routing,
        bias_name="gate.e_score_correction_bias",
        routed_names=("w1", "w3", "w2"),
    )
    check_routing(raw, moe, groups_key)
    return moe
