"""DeepSeek V3.2 and GLM-5: V3 with an indexer in every attention layer, or from GLM-5.2 on in some of them."""

from dataclasses import dataclass

from latentserve.layers.builder import Block, Builder
from latentserve.layers.indexer import IndexerConfig
from latentserve.layers.rope import RopeConfig
from latentserve.layers.sparse_attention import SelectionRelay, SparseMLA
from latentserve.models import deepseek
from latentserve.models.raw_config import RawConfig
from latentserve.models.rope_dialects import read_rope
from latentserve.ops.norm.reference import Norm
from latentserve.ops.sparse.reference import MOST_SELECTED

SPARSE_KINDS = ("indexed_attention", "deepseek_sparse_attention")  # transformers renamed it


@dataclass(frozen=True)
class SparseDeepSeek(deepseek.DeepSeek):
    indexer: IndexerConfig
    shared_layers: frozenset[int]  # those without an indexer. The MTP layer always has one.

    def attention_block(self, builder: Builder, norm: Norm, index: int) -> Block:
        return SparseMLA(builder, self.attention, self.indexer, norm, shared=index in self.shared_layers)

    def relay(self, index: int) -> SelectionRelay | None:
        return SelectionRelay(self.indexer.top_k) if index in self.shared_layers else None


def read(raw: RawConfig) -> SparseDeepSeek:
    raw.require(index_kpool=1)
    dense = deepseek.read(raw)
    if "layer_types" in raw:
        raw.by_layer("layer_types", SPARSE_KINDS, dense.sizes.layers)
    adjacent = raw.flag("indexer_rope_interleave", raw.keys["model_type"] == "glm_moe_dsa")
    indexer = read_indexer(raw, dense.sizes.hidden, read_rope(raw, dense.attention.rope_dim, adjacent)[0])
    return SparseDeepSeek(**vars(dense), indexer=indexer, shared_layers=read_shared_layers(raw, dense.sizes.layers))


def read_indexer(raw: RawConfig, hidden: int, rope: RopeConfig | None) -> IndexerConfig:
    return IndexerConfig(
        hidden=hidden,
        q_rank=raw.integer("q_lora_rank"),
        heads=raw.integer("index_n_heads", most=128),
        head_dim=raw.choice("index_head_dim", (64, 128)),
        top_k=raw.integer("index_topk", most=MOST_SELECTED),
        rope=rope,
    )


def read_shared_layers(raw: RawConfig, layers: int) -> frozenset[int]:
    """The first of three spellings counts, as in transformers."""
    key = next((key for key in ("indexer_types", "index_topk_pattern") if key in raw), "index_skip_topk_offset")
    if key == "index_skip_topk_offset":
        offset, period = raw.integer(key, 2, least=0), raw.integer("index_topk_freq", 1)
        shared = [max(index - offset + 1, 0) % period > 0 for index in range(layers)]
    elif isinstance(raw.keys[key], str):
        shared = [kind == "S" for kind in RawConfig({key: list(raw.keys[key])}).by_layer(key, "FS", layers)]
    else:
        shared = [kind == "shared" for kind in raw.by_layer(key, ("full", "shared"), layers)]
    if shared[0]:
        raw.refuse(key, "models whose first layer has an indexer")
    return frozenset(index for index in range(layers) if shared[index])
