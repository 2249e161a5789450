"""Ling-3.0: KDA with bounded decay in most layers, and MLA with a gate on each head in the others."""

from dataclasses import dataclass, replace
from typing import ClassVar

from latentserve.layers.builder import Block, Builder
from latentserve.layers.kda import KDA, KDAConfig
from latentserve.layers.mla import MLA, MLAConfig
from latentserve.layers.mlp import MLP, USUAL_NAMES
from latentserve.layers.moe import MoE, MoEConfig
from latentserve.models.decoder import Architecture, Sizes
from latentserve.models.deepseek import read_dense_layers, read_mla
from latentserve.models.kimi_linear import KDA_HEAD_DIMS, read_moe, spelling
from latentserve.models.raw_config import RawConfig
from latentserve.ops.kda.reference import TAPS

_ARCHITECTURES = ["BailingMoeV3ForCausalLM"]
_SAVED_ARCHITECTURES = ["BailingHybridForCausalLM"]
_OFF = ("use_bias", "use_qkv_bias", "use_kda_lora", "use_mla_nope", "use_nGPT", "value_norm", "up_proj_norm")


@dataclass(frozen=True)
class Ling(Architecture):
    kda: KDAConfig
    mla: MLAConfig
    moe: MoEConfig
    intermediate_size: int
    is_kda: tuple[bool, ...]  # by layer
    is_dense: tuple[bool, ...]

    embedding_name: ClassVar[str] = "model.word_embeddings"

    def layer(self, builder: Builder, index: int) -> list[Block]:
        before_attention, before_mlp = self.layer_norms(builder)
        within = builder / "attention"
        attention = (
            KDA(within, self.kda, before_attention) if self.is_kda[index] else MLA(within, self.mla, before_attention)
        )
        if self.is_dense[index]:
            return [attention, MLP(builder / "mlp", self.sizes.hidden, self.intermediate_size, before_mlp)]
        return [attention, MoE(builder / "mlp", self.moe, before_mlp)]

    def rename(self, name: str) -> str:
        return name.replace(".attention.dense.", ".attention.o_proj.")


def read(raw: RawConfig) -> Ling:
    _refuse_variants(raw)
    sizes = Sizes.read(raw, spelling(raw, "max_position_embeddings", "model_max_length"))
    floor = raw.negative("kda_lower_bound", -5) if raw.flag("kda_safe_gate", True) else None
    # transformers saves the rotary width as `head_dim`.
    head_dim = raw.choice("linear_head_dim" if "linear_head_dim" in raw else "head_dim", KDA_HEAD_DIMS)
    # All of `qk_rope_head_dim` is rotated, whatever `partial_rotary_factor` says.
    whole = {"partial_rotary_factor": None}
    rotated = RawConfig(raw.keys | whole | {"rope_parameters": raw.section("rope_parameters").keys | whole})
    return Ling(
        sizes=sizes,
        kda=KDAConfig(
            sizes.hidden, raw.integer("num_attention_heads"), head_dim, sizes.norm_eps, floor, low_rank_gates=""
        ),
        mla=replace(read_mla(rotated, sizes.hidden), gate="head"),
        moe=replace(read_moe(raw, sizes.hidden), bias_name="gate.expert_bias", routed_names=USUAL_NAMES),
        intermediate_size=raw.integer("intermediate_size"),
        is_kda=_read_kda_layers(raw, sizes.layers),
        is_dense=read_dense_layers(raw, sizes.layers),
    )


def _refuse_variants(raw: RawConfig) -> None:
    if raw.keys.get("architectures") != _SAVED_ARCHITECTURES:  # Ling-2.x has this model_type too
        raw.choice("architectures", [_ARCHITECTURES])
    for key in ("expert_swiglu_limit_list", "share_expert_swiglu_limit_list"):
        limits = raw.keys.get(key, [])
        if not isinstance(limits, list) or any(limits):
            raw.refuse(key, "models without such limits, such as Ling-3.0-tiny")
    raw.require(**dict.fromkeys(_OFF, False), scale_router_input=False, no_kda_lora=True, linear_silu=True)
    raw.require(gated_attention_proj_granularity_type="head_wise", short_conv_kernel_size=TAPS, group_norm_size=1)
    raw.require(num_kv_heads_for_linear_attn=0, num_nextn_predict_layers=0, sliding_window=None)
    raw.require(score_function="sigmoid", scoring_func="sigmoid", topk_method="noaux_tc")
    raw.require(moe_router_enable_expert_bias=True)
    raw.require(moe_shared_expert_intermediate_size=raw.integer("moe_intermediate_size"))


def _read_kda_layers(raw: RawConfig, layers: int) -> tuple[bool, ...]:
    if "layer_types" in raw:
        kinds = raw.by_layer("layer_types", ("linear_attention", "full_attention"), layers)
        return tuple(kind == "linear_attention" for kind in kinds)
    return tuple((index + 1) % raw.integer("layer_group_size") > 0 for index in range(layers))
