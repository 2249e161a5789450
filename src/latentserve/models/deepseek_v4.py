"""DeepSeek V4 Flash and Pro."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Block, Builder
from latentserve.layers.compressed_attention import (
    DENSE_RATIO,
    INDEXED_RATIO,
    CompressedAttention,
    CompressedAttentionConfig,
)
from latentserve.layers.moe import MoE, MoEConfig
from latentserve.layers.rope import RopeConfig
from latentserve.layers.streams import StreamsConfig
from latentserve.models.decoder import Architecture, Decoder, Predictor, Sizes
from latentserve.models.deepseek import check_routing
from latentserve.models.raw_config import RawConfig
from latentserve.models.rope_dialects import read_rope
from latentserve.ops.batch import Batch
from latentserve.ops.gemm.reference import linear
from latentserve.ops.mhc.reference import STREAMS, read_streams
from latentserve.ops.moe.reference import Routing

_COMPRESSED_KINDS = {"compressed_sparse_attention": INDEXED_RATIO, "heavily_compressed_attention": DENSE_RATIO}
_RATIO_OF_KIND = {"sliding_attention": 0, **_COMPRESSED_KINDS}
_EXPERT_NAMES = ("w1", "w3", "w2")
# What transformers saves, and what the maker publishes.
_RENAMES = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
)


@dataclass(frozen=True)
class DeepSeekV4(Architecture):
    """Hyper-connections (mHC) keep four residual streams, as one tensor of [tokens, 4 * hidden]."""

    attention: CompressedAttentionConfig
    moe: MoEConfig
    streams: StreamsConfig
    ratios: tuple[int, ...]  # by layer
    is_hashed: tuple[bool, ...]  # by layer
    has_mtp: bool

    page_size: ClassVar[int] = 256
    embedding_name: ClassVar[str] = "embed"
    layers_name: ClassVar[str] = "layers"
    norm_name: ClassVar[str] = "norm"
    head_name: ClassVar[str] = "head"

    def stream(self, dtype: torch.dtype, index: int) -> tuple[tuple[int, ...], torch.dtype]:
        return (STREAMS * self.sizes.hidden,), dtype

    def entry(self, embeddings: Tensor) -> Tensor:
        return embeddings.repeat(1, STREAMS)

    def layer(self, builder: Builder, index: int) -> list[Block]:
        return self.blocks(builder, self.ratios[index], self.is_hashed[index])

    def exit(self, builder: Builder) -> Callable[[Tensor], Tensor]:
        mixer = self.streams.mixer(builder, "hc_head", writes=False)
        return lambda streams: read_streams(streams, mixer)[0]

    def predictor(self, builder: Builder, decoder: Decoder) -> Predictor | None:
        return _MtpLayer(self, builder / "mtp" / 0, decoder) if self.has_mtp else None

    def rename(self, name: str) -> str:
        for saved, published in _RENAMES:
            name = re.sub(saved, published, name)
        return name

    def unused_tensors(self) -> list[str]:
        return [r"mtp\..*"]

    def blocks(self, builder: Builder, ratio: int, hashed: bool) -> list[Block]:
        hidden, eps = self.sizes.hidden, self.sizes.norm_eps
        attention = CompressedAttention(builder / "attn", self.attention, ratio, builder.norm("attn_norm", hidden, eps))
        norm = builder.norm("ffn_norm", hidden, eps)
        table = self._hash_table(builder / "ffn") if hashed else None
        moe = MoE(builder / "ffn", replace(self.moe, bias_name=None) if hashed else self.moe, norm, table)
        attention.mhc, moe.mhc = (self.streams.mixer(builder, name) for name in ("hc_attn", "hc_ffn"))
        return [attention, moe]

    def _hash_table(self, builder: Builder) -> Tensor:
        experts, shape = self.moe.routed, (self.sizes.vocab, self.moe.routing.top_k)

        def distinct(table: Tensor, generator: torch.Generator) -> None:
            table.copy_(
                torch.rand(len(table), experts, generator=generator, device=table.device).topk(shape[1]).indices
            )

        name = f"{builder.prefix}gate.tid2eid"
        return builder.loader.tensor(name, shape, torch.int32, distinct, below=experts)


class _MtpLayer:
    """A `Predictor` whose state is the four streams, before they are merged and normalised."""

    def __init__(self, model: DeepSeekV4, builder: Builder, decoder: Decoder) -> None:
        hidden, eps = model.sizes.hidden, model.sizes.norm_eps
        self.decoder, self.entry = decoder, model.entry
        self.token_norm, self.token_in = builder.norm("enorm", hidden, eps), builder.linear("e_proj", hidden, hidden)
        self.stream_norm, self.stream_in = builder.norm("hnorm", hidden, eps), builder.linear("h_proj", hidden, hidden)
        self.blocks = model.blocks(builder, ratio=0, hashed=False)
        self.exit, self.norm = model.exit(builder), builder.norm("norm", hidden, eps)

    def start(self, hidden: Tensor) -> Tensor:
        return hidden

    def forward(self, state: Tensor, batch: Batch, cache: Cache) -> Tensor:
        tokens = linear(self.decoder.embed(batch.token_ids), self.token_in, norm=self.token_norm)
        each_stream = state.view(-1, tokens.shape[1])
        opened = self.entry(tokens).view_as(each_stream)
        state = linear(each_stream, self.stream_in, norm=self.stream_norm, residual=opened).view_as(state)
        return self.decoder.run(self.blocks, state, batch, cache)

    def logits(self, state: Tensor) -> Tensor:
        return self.decoder.project(self.exit(state), self.norm)


def read(raw: RawConfig) -> DeepSeekV4:
    sizes = Sizes.read(raw)
    return DeepSeekV4(
        sizes=sizes,
        attention=read_attention(raw, sizes),
        moe=read_moe(raw, sizes.hidden),
        streams=read_streams_config(raw, sizes),
        ratios=_read_ratios(raw, sizes.layers),
        is_hashed=_read_hashed_layers(raw, sizes.layers),
        has_mtp=raw.integer("num_nextn_predict_layers", 0, least=0) > 0,
    )


def read_streams_config(raw: RawConfig, sizes: Sizes) -> StreamsConfig:
    raw.require(hc_mult=STREAMS)
    return StreamsConfig(sizes.hidden, sizes.norm_eps, raw.number("hc_eps", 1e-6), raw.integer("hc_sinkhorn_iters", 20))


def read_attention(raw: RawConfig, sizes: Sizes) -> CompressedAttentionConfig:
    raw.require(num_key_value_heads=1, indexer_types=None, index_topk_freq=1, index_topk_pattern=None)
    heads, groups = raw.integer("num_attention_heads"), raw.integer("o_groups")
    if heads % groups:
        raw.refuse("o_groups", f"a divisor of the {heads} attention heads")
    head_dim = raw.choice("head_dim", (64, 128, 256, 512))
    rotary = raw.choice("qk_rope_head_dim", (16, 32, 64), int(head_dim * raw.number("partial_rotary_factor", 64 / 512)))
    raw.require(partial_rotary_factor=rotary / head_dim)
    return CompressedAttentionConfig(
        hidden=sizes.hidden,
        heads=heads,
        head_dim=head_dim,
        q_rank=raw.integer("q_lora_rank"),
        groups=groups,
        out_rank=raw.integer("o_lora_rank"),
        window=raw.integer("sliding_window", most=1024),
        index_heads=raw.integer("index_n_heads"),
        index_dim=raw.choice("index_head_dim", (64, 128)),
        top_k=raw.integer("index_topk"),
        window_rope=_read_rope(raw, "main", rotary, head_dim),
        entry_rope=_read_rope(raw, "compress", rotary, head_dim),
        norm_eps=sizes.norm_eps,
    )


def _read_rope(raw: RawConfig, label: str, rotary: int, head_dim: int) -> RopeConfig:
    """transformers saves a section for each label. The maker's one section scales the compressed layers alone."""
    theta = raw.number("rope_theta", 10000) if label == "main" else raw.number("compress_rope_theta", 160000)
    key = "rope_scaling" if "rope_scaling" in raw else "rope_parameters"
    section = raw.section(key)
    if label in section:
        section = section.section(label)
        theta = section.number("rope_theta", theta)
    elif label == "main":
        return RopeConfig(rotary, theta, adjacent=True)
    # V4's YaRN changes neither magnitudes nor the softmax scale.
    section.require(partial_rotary_factor=rotary / head_dim, attention_factor=1.0, mscale=None, mscale_all_dim=None)
    plain = section.keys | {"rope_theta": theta, "partial_rotary_factor": None}
    rope, _ = read_rope(RawConfig({key: plain}), rotary, adjacent=True)
    return replace(rope, magnitude=1.0)


def read_moe(raw: RawConfig, hidden: int) -> MoEConfig:
    raw.require(scoring_func="sqrtsoftplus", topk_method="noaux_tc", norm_topk_prob=True, n_shared_experts=1, n_group=1)
    moe = MoEConfig(
        hidden=hidden,
        intermediate_size=raw.integer("moe_intermediate_size"),
        routed=raw.integer("n_routed_experts"),
        shared=1,
        routing=Routing(raw.integer("num_experts_per_tok"), "sqrtsoftplus", True, raw.number("routed_scaling_factor")),
        bias_name="gate.bias",
        routed_names=_EXPERT_NAMES,
        shared_names=_EXPERT_NAMES,
        limit=raw.number("swiglu_limit"),
    )
    check_routing(raw, moe)
    return moe


def _read_ratios(raw: RawConfig, layers: int) -> tuple[int, ...]:
    raw.require(compress_rates=_COMPRESSED_KINDS, compress_rate_csa=INDEXED_RATIO, compress_rate_hca=DENSE_RATIO)
    if "layer_types" in raw:
        return tuple(_RATIO_OF_KIND[kind] for kind in raw.by_layer("layer_types", list(_RATIO_OF_KIND), layers))
    return tuple(map(int, raw.by_layer("compress_ratios", list(_RATIO_OF_KIND.values()), layers)))


def _read_hashed_layers(raw: RawConfig, layers: int) -> tuple[bool, ...]:
    if "mlp_layer_types" in raw:
        return tuple(kind == "hash_moe" for kind in raw.by_layer("mlp_layer_types", ["hash_moe", "moe"], layers))
    return tuple(index < raw.integer("num_hash_layers", least=0) for index in range(layers))
