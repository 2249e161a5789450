"""DeepSeek V3.2 and GLM-5: V3 with an indexer in every attention layer."""

from dataclasses import dataclass

from latentserve.layers.builder import Block, Builder
from latentserve.layers.sparse_attention import IndexerConfig, SparseMLA
from latentserve.models import deepseek
from latentserve.models.raw_config import RawConfig
from latentserve.models.rope_dialects import read_rope
from latentserve.ops.norm.reference import Norm
from latentserve.ops.sparse.reference import MOST_SELECTED


@dataclass(frozen=True)
class SparseDeepSeek(deepseek.DeepSeek):
    indexer: IndexerConfig

    def attention_block(self, builder: Builder, norm: Norm) -> Block:
        return SparseMLA(builder, self.attention, self.indexer, norm)


def read(raw: RawConfig) -> SparseDeepSeek:
    _refuse_later_variants(raw)
    _require_all(raw, "layer_types", "indexed_attention", "deepseek_sparse_attention")  # transformers renamed it
    dense = deepseek.read(raw)
    adjacent = raw.flag("indexer_rope_interleave", raw.keys["model_type"] == "glm_moe_dsa")
    indexer = IndexerConfig(
        hidden=dense.sizes.hidden,
        q_rank=raw.integer("q_lora_rank"),
        heads=raw.integer("index_n_heads", most=128),
        head_dim=raw.choice("index_head_dim", (64, 128)),
        top_k=raw.integer("index_topk", most=MOST_SELECTED),
        rope=read_rope(raw, dense.attention.rope_dim, adjacent)[0],
    )
    return SparseDeepSeek(**vars(dense), indexer=indexer)


def _refuse_later_variants(raw: RawConfig) -> None:
    """In later GLM models, layers reuse an earlier selection, or keys are pooled."""
    raw.require(index_topk_freq=1, index_kpool=1, index_share_for_mtp_iteration=False)
    _require_all(raw, "indexer_types", "full")
    _require_all(raw, "index_topk_pattern", "F" if isinstance(raw.keys.get("index_topk_pattern"), str) else "full")


def _require_all(raw: RawConfig, key: str, *spellings: str) -> None:
    kinds = raw.keys.get(key, [])
    if not isinstance(kinds, list | str) or any(each not in spellings for each in kinds):
        raw.refuse(key, f"{spellings[0]!r} for every layer")
