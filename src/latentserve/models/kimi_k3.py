"""The text models of Kimi K3 and K3.1: Kimi Linear's layers with attention over depth, and experts at half width."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from latentserve.layers.builder import Block, Builder
from latentserve.layers.depth import depth_query
from latentserve.layers.indexer import IndexerConfig
from latentserve.layers.kda import KDA, KDAConfig
from latentserve.layers.mla import MLA, MLAConfig
from latentserve.layers.mlp import MLP
from latentserve.layers.moe import LatentConfig, MoE, MoEConfig
from latentserve.layers.sparse_attention import SparseMLA
from latentserve.models.decoder import Architecture, Sizes
from latentserve.models.deepseek import read_dense_layers, read_mla
from latentserve.models.kimi_linear import layer_numbers, read_kda, read_kda_layers, read_moe, spelling
from latentserve.models.raw_config import RawConfig
from latentserve.ops.depth.reference import DepthConnection, attend_over_depth
from latentserve.ops.sparse.reference import MOST_SELECTED


@dataclass(frozen=True)
class KimiK3(Architecture):
    kda: KDAConfig
    mla: MLAConfig
    indexer: IndexerConfig | None
    moe: MoEConfig
    intermediate_size: int
    layers_per_item: int  # whose outputs make one sum for attention over depth
    is_kda: tuple[bool, ...]  # by layer
    is_dense: tuple[bool, ...]
    indexed_layers: frozenset[int]

    def stream(self, dtype: torch.dtype, index: int) -> tuple[tuple[int, ...], torch.dtype]:
        sums = -(-index // self.layers_per_item)
        return ((1 + sums) * self.sizes.hidden,), dtype

    def layer(self, builder: Builder, index: int) -> list[Block]:
        """The blocks have no norms of their own: attention over depth applies them as it writes their inputs."""
        attention, mlp = self._attention(builder / "self_attn", index), self._mlp(builder, index)
        before_attention, before_mlp = self.layer_norms(builder)
        query = partial(depth_query, builder, hidden=self.sizes.hidden, eps=self.sizes.norm_eps)
        opens = index % self.layers_per_item == 0
        attention.depth = DepthConnection(query("self_attention_res"), before_attention, opens)
        mlp.depth = DepthConnection(query("mlp_res"), before_mlp, opens=False)
        return [attention, mlp]

    def _attention(self, builder: Builder, index: int) -> Block:
        if self.is_kda[index]:
            return KDA(builder, self.kda, None)
        if self.indexer and index in self.indexed_layers:
            return SparseMLA(builder, self.mla, self.indexer, None)
        return MLA(builder, self.mla, None)

    def _mlp(self, builder: Builder, index: int) -> Block:
        if self.is_dense[index]:
            return MLP(builder / "mlp", self.sizes.hidden, self.intermediate_size, None, limit=self.moe.limit)
        return MoE(builder / "block_sparse_moe", self.moe, None)

    def exit(self, builder: Builder) -> Callable[[Tensor], Tensor]:
        query = depth_query(builder, "model.output_attn_res", self.sizes.hidden, self.sizes.norm_eps)
        return partial(attend_over_depth, query=query)


def read(raw: RawConfig) -> KimiK3:
    length_key = spelling(raw, "max_position_embeddings", "model_max_length")
    sizes = Sizes.read(raw, length_key, activation=raw.choice("hidden_act", ("situ",)))
    raw.require(mla_use_nope=True, sliding_window=None, num_nextn_predict_layers=0, topk_method="noaux_tc")
    raw.choice("latent_moe_use_norm", (True,))
    raw.choice("mla_use_output_gate", (True,))
    is_kda, moe = read_kda_layers(raw, sizes.layers), read_moe(raw, sizes.hidden)
    situ = raw.number("activation_situ_beta"), raw.number("activation_situ_linear_beta")
    return KimiK3(
        sizes=sizes,
        kda=_read_kda(raw, sizes),
        mla=replace(read_mla(raw, sizes.hidden, rotated=False), gate="channel"),
        indexer=_read_indexer(raw, sizes.hidden) if "dsa_config" in raw else None,
        moe=replace(moe, limit=situ, latent=LatentConfig(raw.integer("routed_expert_hidden_size"), sizes.norm_eps)),
        intermediate_size=raw.integer("intermediate_size"),
        layers_per_item=raw.integer("attn_res_block_size"),
        is_kda=is_kda,
        is_dense=read_dense_layers(raw, sizes.layers),
        indexed_layers=_read_indexed_layers(raw.section("dsa_config"), is_kda) if "dsa_config" in raw else frozenset(),
    )


def _read_kda(raw: RawConfig, sizes: Sizes) -> KDAConfig:
    section = raw.section("linear_attn_config")
    section.choice("use_full_rank_gate", (True,))
    kda = read_kda(raw, sizes, "gate_lower_bound", "use_full_rank_gate")
    return replace(kda, floor=section.negative("gate_lower_bound"), low_rank_gates="f", spare_rates=True)


def _read_indexer(raw: RawConfig, hidden: int) -> IndexerConfig:
    """`indexer_use_fp8` is not read: it does not change the weights, and keys are cached as for V3.2."""
    section = raw.section("dsa_config")
    section.require(index_rope_dim=0, index_topk_freq=1)
    section.choice("index_k_norm_type", ("layernorm",))
    return IndexerConfig(
        hidden=hidden,
        q_rank=raw.integer("q_lora_rank"),
        heads=section.integer("index_num_heads", most=128),
        head_dim=section.choice("index_head_dim", (64, 128)),
        top_k=section.integer("index_topk", most=MOST_SELECTED),
        rope=None,
    )


def _read_indexed_layers(section: RawConfig, is_kda: tuple[bool, ...]) -> frozenset[int]:
    indices = frozenset(number - 1 for number in layer_numbers(section, "dsa_layers") if number <= len(is_kda))
    if any(is_kda[index] for index in indices):
        section.refuse("dsa_layers", "layers of full_attn_layers, counted from 1")
    return indices
