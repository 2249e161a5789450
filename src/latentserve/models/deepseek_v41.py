"""The text model of DeepSeek V4.1-Flash."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from latentserve.layers.builder import Block, Builder
from latentserve.layers.compressed_attention import CompressedAttention, CompressedAttentionConfig
from latentserve.layers.engram import Engram
from latentserve.layers.moe import MoE, MoEConfig
from latentserve.layers.shared_entries import NOMINATED, POOLED, EntryRelay, Role, SharedEntries
from latentserve.layers.sparse_attention import SelectionRelay
from latentserve.layers.streams import StreamsConfig
from latentserve.models.decoder import Architecture, Relay, Sizes
from latentserve.models.deepseek_v4 import read_attention, read_moe, read_streams_config
from latentserve.models.ngrams import Ngrams, read_ngrams
from latentserve.models.raw_config import RawConfig
from latentserve.ops.mhc.reference import STREAMS, TAIL, open_late, read_late
from latentserve.ops.sparse.candidates import Candidates
from latentserve.ops.sparse.reference import MOST_SELECTED


@dataclass(frozen=True)
class DeepSeekV41(Architecture):
    """V4's blocks, but the streams are read one block late, and so carry a tail: [tokens, 4 * hidden + TAIL]."""

    attention: CompressedAttentionConfig
    moe: MoEConfig
    streams: StreamsConfig
    roles: tuple[Role | None, ...]  # by layer; None for the window alone
    ngrams: Ngrams | None

    page_size: ClassVar[int] = 256
    embedding_name: ClassVar[str] = "embed"
    layers_name: ClassVar[str] = "layers"
    norm_name: ClassVar[str] = "norm"
    head_name: ClassVar[str] = "head"

    def stream(self, dtype: torch.dtype, index: int) -> tuple[tuple[int, ...], torch.dtype]:
        return (STREAMS * self.sizes.hidden + TAIL,), dtype

    def entry(self, embeddings: Tensor) -> Tensor:
        return open_late(embeddings)

    def layer(self, builder: Builder, index: int) -> list[Block]:
        lookup, entries = [], None
        if self.ngrams and index in self.ngrams.layers:
            lookup = [Engram(builder / "engram", self.ngrams.layers[index], self.ngrams.classes)]
        if role := self.roles[index]:
            source = max(each for each, other in enumerate(self.roles[: index + 1]) if other and other.pools)
            within = replace(builder, prefix="") / self.layers_name / source
            entries = SharedEntries(builder / "attn", within / "attn", self.attention, role)
        return [*lookup, *self.blocks(builder, self.moe, entries)]

    def blocks(self, builder: Builder, experts: MoEConfig, entries: SharedEntries | None = None) -> list[Block]:
        norms = [builder.norm(name, self.sizes.hidden, self.sizes.norm_eps) for name in ("attn_norm", "ffn_norm")]
        ratio = entries.ratio if entries else 0
        attention = CompressedAttention(builder / "attn", self.attention, ratio, norms[0], entries)
        moe = MoE(builder / "ffn", experts, norms[1])
        attention.mhc, moe.mhc = (self.streams.mixer(builder, name) for name in ("hc_attn", "hc_ffn"))
        return [attention, moe]

    def exit(self, builder: Builder) -> Callable[[Tensor], Tensor]:
        return read_late

    def relay(self, index: int) -> Relay | None:
        """What is made before this layer, and read from here on."""
        roles = [role for role in self.roles[index:] if role]
        handed_on = {POOLED: (self.attention.head_dim, torch.float32)} if roles and not roles[0].pools else {}
        if user := next((role for role in roles if role.nominates or role.within), None):
            handed_on |= {NOMINATED: (user.within.blocks, torch.int32)} if user.within else {}
        if not handed_on:
            return None
        return EntryRelay(handed_on, None if roles[0].selects else SelectionRelay(self.attention.top_k))

    def with_tokenizer(self, folder: Callable[[], Path]) -> "DeepSeekV41":
        return replace(self, ngrams=self.ngrams.with_tokenizer(folder())) if self.ngrams else self

    def unused_tensors(self) -> list[str]:
        return [r"(mtp|vision|aligner)\..*", r"image_\w+", r".*\.gate\.bias_vl"]


def read(raw: RawConfig) -> DeepSeekV41:
    raw.require(num_hash_layers=0)
    sizes, engram_layers = Sizes.read(raw), _layer_ids(raw, "engram_layer_ids")
    return DeepSeekV41(
        sizes=sizes,
        attention=replace(read_attention(raw, sizes), head_norm=False),
        moe=read_moe(raw, sizes.hidden),
        streams=replace(read_streams_config(raw, sizes), late=True),
        roles=_read_roles(raw, sizes.layers),
        ngrams=read_ngrams(raw, sizes, engram_layers) if engram_layers else None,
    )


def _read_roles(raw: RawConfig, layers: int) -> tuple[Role | None, ...]:
    ratios = list(map(int, raw.by_layer("compress_ratios", (0, 1, 2), layers)))
    sources, indexers = _layer_ids(raw, "kv_source_layer_ids"), _layer_ids(raw, "index_source_layer_ids")
    if not set(sources) <= set(indexers):
        raw.refuse("index_source_layer_ids", "a list that has all of kv_source_layer_ids")
    if any(layer < layers and not ratios[layer] for layer in indexers):
        raw.refuse("index_source_layer_ids", "layers whose value in compress_ratios is not 0")
    nominator, candidates = raw.integer("candidate_source_layer_id", -1, least=-1), None
    if nominator >= 0:
        blocks = raw.integer("candidate_topk_blocks", most=MOST_SELECTED)
        candidates = Candidates(blocks, raw.choice("candidate_block_size", (4, 8, 16, 32)))
        if nominator not in indexers or any(nominator < layer < layers for layer in sources):
            raw.refuse("candidate_source_layer_id", "one of index_source_layer_ids that no source of entries follows")
    roles: list[Role | None] = []
    for layer, ratio in enumerate(ratios):
        source = max((each for each in sources if each <= layer), default=None)
        if ratio and (source is None or ratios[source] != ratio):
            raw.refuse("kv_source_layer_ids", f"a list whose last layer up to {layer} also has the ratio {ratio}")
        selects = layer in indexers
        nominates, within = (candidates if applies else None for applies in (layer == nominator, layer > nominator))
        roles.append(Role(ratio, layer == source, selects, nominates, within if selects else None) if ratio else None)
    return tuple(roles)


def _layer_ids(raw: RawConfig, key: str) -> list[int]:
    """Those past the last layer are allowed: `num_hidden_layers` may have shortened the model."""
    ids = raw.keys.get(key)
    if not isinstance(ids, list) or any(type(each) is not int or each < 0 for each in ids) or len(set(ids)) < len(ids):
        raw.refuse(key, "a list of different layers")
    return ids
