"""DeepSeek V2 and V3, and the models built like V3: Kimi K2, Moonlight and GLM-4.7-Flash."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Block, Builder
from latentserve.layers.mla import MLA, MLAConfig
from latentserve.layers.mlp import MLP
from latentserve.layers.moe import MoE, MoEConfig
from latentserve.models.decoder import Architecture, Decoder, Sizes
from latentserve.models.raw_config import RawConfig
from latentserve.models.rope_dialects import read_rope
from latentserve.ops.batch import Batch
from latentserve.ops.gemm.reference import linear
from latentserve.ops.moe.reference import Routing
from latentserve.ops.norm.reference import Norm, rms_norm


@dataclass(frozen=True)
class DeepSeek(Architecture):
    attention: MLAConfig
    moe: MoEConfig
    intermediate_size: int
    is_dense: tuple[bool, ...]  # by layer
    mtp_layers: int  # stored after the last layer

    def layer(self, builder: Builder, index: int) -> list[Block]:
        before_attention, before_mlp = self.layer_norms(builder)
        attention = self.attention_block(builder / "self_attn", before_attention, index)
        if index < self.sizes.layers and self.is_dense[index]:
            hidden, limit = self.sizes.hidden, self.moe.limit
            return [attention, MLP(builder / "mlp", hidden, self.intermediate_size, before_mlp, limit=limit)]
        return [attention, MoE(builder / "mlp", self.moe, before_mlp)]

    def attention_block(self, builder: Builder, norm: Norm, index: int) -> Block:
        return MLA(builder, self.attention, norm)

    def predictor(self, builder: Builder, decoder: Decoder) -> "MtpLayer | None":
        return MtpLayer(self, builder / self.layers_name / self.sizes.layers, decoder) if self.mtp_layers else None

    def unused_tensors(self) -> list[str]:
        mtp = range(self.sizes.layers, self.sizes.layers + self.mtp_layers)
        return super().unused_tensors() + [rf"model\.layers\.{index}\..*" for index in mtp]


class MtpLayer:
    """A `Predictor` whose states are normalised hidden states. It shares the decoder's embedding and head."""

    def __init__(self, architecture: DeepSeek, builder: Builder, decoder: Decoder) -> None:
        sizes, self.decoder = architecture.sizes, decoder
        self.token_norm, self.state_norm, self.norm = (
            builder.norm(name, sizes.hidden, sizes.norm_eps) for name in ("enorm", "hnorm", "shared_head.norm")
        )
        self.merge = builder.linear("eh_proj", sizes.hidden, 2 * sizes.hidden)
        self.blocks = architecture.layer(builder, sizes.layers)

    def start(self, hidden: Tensor) -> Tensor:
        return rms_norm(self.decoder.exit(hidden), self.decoder.norm)

    def forward(self, state: Tensor, batch: Batch, cache: Cache, blocks: Sequence[Block] = ()) -> Tensor:
        """`blocks`, if given, run in place of its own."""
        token = rms_norm(self.decoder.embed(batch.token_ids), self.token_norm)
        x = linear(torch.cat([token, rms_norm(state, self.state_norm)], 1), self.merge)
        return rms_norm(self.decoder.run(blocks or self.blocks, x, batch, cache), self.norm)

    def logits(self, state: Tensor) -> Tensor:
        return self.decoder.project(state, None)


def read(raw: RawConfig, attention: MLAConfig | None = None) -> DeepSeek:
    sizes = Sizes.read(raw)
    raw.require(sliding_window=None)
    is_v2 = raw.keys["model_type"] == "deepseek_v2"
    moe = MoEConfig(
        hidden=sizes.hidden,
        intermediate_size=raw.integer("moe_intermediate_size"),
        routed=raw.integer("n_routed_experts"),
        shared=raw.integer("n_shared_experts", 0, least=0),
        routing=_v2_routing(raw) if is_v2 else _v3_routing(raw),
        bias_name=None if is_v2 else "gate.e_score_correction_bias",
    )
    check_routing(raw, moe)
    return DeepSeek(
        sizes=sizes,
        attention=attention or read_mla(raw, sizes.hidden),
        moe=moe,
        intermediate_size=raw.integer("intermediate_size"),
        is_dense=read_dense_layers(raw, sizes.layers),
        mtp_layers=raw.integer("num_nextn_predict_layers", 0, least=0),
    )


def read_mla(raw: RawConfig, hidden: int, rotated: bool = True, rope_dims: Sequence[int] = (16, 32, 64)) -> MLAConfig:
    heads = raw.integer("num_attention_heads")
    raw.require(num_key_value_heads=heads)
    nope, rotary = raw.integer("qk_nope_head_dim", most=256), raw.choice("qk_rope_head_dim", rope_dims)
    rope, scale_gain = read_rope(raw, rotary, raw.flag("rope_interleave", True)) if rotated else (None, 1.0)
    return MLAConfig(
        hidden=hidden,
        heads=heads,
        q_rank=raw.integer("q_lora_rank") if "q_lora_rank" in raw else None,
        kv_rank=raw.choice("kv_lora_rank", (32, 64, 128, 256, 512)),
        nope_dim=nope,
        rope_dim=rotary,
        v_dim=raw.choice("v_head_dim", (16, 32, 64, 128, 256)),
        rope=rope,
        scale=(nope + rotary) ** -0.5 * scale_gain,
        # transformers and the makers fix this at 1e-6; vLLM takes `rms_norm_eps`.
        latent_norm_eps=raw.number("latent_norm_eps", 1e-6),
    )


def read_dense_layers(raw: RawConfig, layers: int) -> tuple[bool, ...]:
    raw.require(moe_layer_freq=1)
    if "mlp_layer_types" not in raw:
        return tuple(index < raw.integer("first_k_dense_replace", 0, least=0) for index in range(layers))
    return tuple(kind == "dense" for kind in raw.by_layer("mlp_layer_types", ("dense", "sparse"), layers))


def check_routing(raw: RawConfig, moe: MoEConfig, groups_key: str = "n_group") -> None:
    routing = moe.routing
    group_size, rest = divmod(moe.routed, routing.groups)
    if rest or group_size < routing.group_score_experts or routing.top_groups > routing.groups:
        raw.refuse(groups_key, f"a number of groups that divides the {moe.routed} experts and covers topk_group")
    if routing.top_k > group_size * routing.top_groups:
        key = "num_experts_per_tok" if "num_experts_per_tok" in raw else "num_experts_per_token"
        raw.refuse(key, f"at most the {group_size * routing.top_groups} experts that can be chosen")


def _v2_routing(raw: RawConfig) -> Routing:
    raw.require(scoring_func="softmax")
    grouped = raw.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") != "greedy"
    normalise, scale = raw.flag("norm_topk_prob", False), raw.number("routed_scaling_factor", 1)
    if normalise and scale != 1:
        raw.refuse(
            "norm_topk_prob", "False beside a routed_scaling_factor: implementations combine the two differently"
        )
    groups = (raw.integer("n_group"), raw.integer("topk_group")) if grouped else (1, 1)
    return Routing(raw.integer("num_experts_per_tok"), "softmax", normalise, scale, *groups)


def _v3_routing(raw: RawConfig) -> Routing:
    raw.require(scoring_func="sigmoid", topk_method="noaux_tc")
    return Routing(
        top_k=raw.integer("num_experts_per_tok"),
        scoring="sigmoid",
        normalise=raw.flag("norm_topk_prob", True),
        scale=raw.number("routed_scaling_factor"),
        groups=raw.integer("n_group", 1),
        top_groups=raw.integer("topk_group", 1),
        group_score_experts=2,
    )
