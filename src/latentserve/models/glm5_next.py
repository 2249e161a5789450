"""GLM-5.3-Flash's text model: KDA, and sparse MLA with pooled indexer keys, within four residual streams."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from latentserve.layers.builder import Block, Builder
from latentserve.layers.indexer import IndexerConfig
from latentserve.layers.kda import KDA, KDAConfig
from latentserve.layers.sparse_attention import SparseMLA
from latentserve.layers.streams import StreamsConfig
from latentserve.models import deepseek
from latentserve.models.decoder import Sizes
from latentserve.models.deepseek_v4 import read_streams_config
from latentserve.models.deepseek_v32 import SPARSE_KINDS, read_indexer, read_shared_layers
from latentserve.models.kimi_linear import read_kda
from latentserve.models.raw_config import RawConfig
from latentserve.ops.mhc.reference import STREAMS
from latentserve.ops.norm.reference import Norm


@dataclass(frozen=True)
class Glm5Next(deepseek.DeepSeek):
    kda: KDAConfig
    indexer: IndexerConfig
    streams: StreamsConfig
    kda_layers: frozenset[int]

    def stream(self, dtype: torch.dtype, index: int) -> tuple[tuple[int, ...], torch.dtype]:
        return (STREAMS * self.sizes.hidden,), dtype

    def entry(self, embeddings: Tensor) -> Tensor:
        return embeddings.repeat(1, STREAMS)

    def layer(self, builder: Builder, index: int) -> list[Block]:
        attention, mlp = super().layer(builder, index)
        if index < self.sizes.layers:  # the MTP layer has a plain residual
            attention.mhc, mlp.mhc = (self.streams.mixer(builder, name) for name in ("hc_attn", "hc_ffn"))
        return [attention, mlp]

    def attention_block(self, builder: Builder, norm: Norm, index: int) -> Block:
        if index in self.kda_layers:
            return KDA(builder, self.kda, norm)
        return SparseMLA(builder, self.attention, self.indexer, norm)

    def exit(self, builder: Builder) -> Callable[[Tensor], Tensor]:
        return lambda streams: streams.unflatten(1, (STREAMS, -1)).mean(1)

    def rename(self, name: str) -> str:
        """The pools' gate is a projection like any other, and is stored without `.weight`."""
        name = re.sub(r"^model\.language_model\.", "model.", name)
        return f"{name}.weight" if name.endswith(".index_kpool_compress_gate") else name

    def unused_tensors(self) -> list[str]:
        return [*super().unused_tensors(), r"model\.visual\..*"]


def read(raw: RawConfig) -> Glm5Next:
    sizes = Sizes.read(raw)
    raw.require(mhc=True, mla_use_nope=True, index_kpool_compress=True, index_kpool_always_select_tail=True)
    if read_shared_layers(raw, sizes.layers):
        raw.refuse("indexer_types", "'full' for every layer")
    mla = deepseek.read_mla(raw, sizes.hidden, rotated=False, rope_dims=(0,))
    dense = deepseek.read(raw, replace(mla, latent_norm_eps=sizes.norm_eps))
    indexer = replace(read_indexer(raw, sizes.hidden, None), pool=raw.choice("index_kpool", (4,)))
    if indexer.top_k % indexer.pool:
        raw.refuse("index_topk", "a multiple of index_kpool")
    # `kda_layers` counts from 0 here and from 1 in Kimi Linear, so it is not read.
    kinds = raw.by_layer("layer_types", ("linear_attention", *SPARSE_KINDS), sizes.layers)
    return Glm5Next(
        **vars(replace(dense, moe=replace(dense.moe, limit=raw.number("swiglu_limit")))),
        kda=replace(read_kda(raw, sizes, "gate_lower_bound"), floor=_read_floor(raw)),
        indexer=indexer,
        streams=read_streams_config(raw, sizes),
        kda_layers=frozenset(index for index, kind in enumerate(kinds) if kind == "linear_attention"),
    )


def _read_floor(raw: RawConfig) -> float:
    """Without the key, transformers takes either this bound or none, so it is required."""
    section = raw.section("linear_attn_config")
    return section.negative("gate_lower_bound") if "gate_lower_bound" in section else raw.negative("linear_lower_bound")
