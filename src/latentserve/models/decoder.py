"""What every family shares: embeddings, a stack of layers, and the head."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import normal
from latentserve.layers.builder import Block, Builder
from latentserve.models.raw_config import RawConfig
from latentserve.ops.batch import Batch, embed
from latentserve.ops.linear import linear
from latentserve.ops.norm import Norm
from latentserve.ops.weight import Weight


@dataclass(frozen=True)
class Sizes:
    vocab: int
    hidden: int
    layers: int
    max_length: int
    norm_eps: float
    tied_head: bool

    @classmethod
    def read(cls, raw: RawConfig, length_key: str = "max_position_embeddings") -> "Sizes":
        raw.require(hidden_act="silu", attention_bias=False, mlp_bias=False)
        return cls(
            vocab=raw.integer("vocab_size"),
            hidden=raw.integer("hidden_size"),
            layers=raw.integer("num_hidden_layers"),
            max_length=raw.integer(length_key),
            norm_eps=raw.number("rms_norm_eps", 1e-6),
            tied_head=raw.flag("tie_word_embeddings", False),
        )


@dataclass(frozen=True)
class Architecture(ABC):
    """A family's normalised config, which knows its tensors' names and how to build its layers."""

    sizes: Sizes

    page_size: ClassVar[int] = 64
    embedding_name: ClassVar[str] = "model.embed_tokens"
    layers_name: ClassVar[str] = "model.layers"
    norm_name: ClassVar[str] = "model.norm"
    head_name: ClassVar[str] = "lm_head"

    @abstractmethod
    def layer(self, builder: Builder, index: int) -> list[Block]:
        """The blocks of one layer. The builder's prefix is that layer's."""

    def entry(self, builder: Builder) -> list[Block]:
        """Blocks between the embedding and the first layer."""
        return []

    def exit(self, builder: Builder) -> list[Block]:
        """Blocks between the last layer and the final norm."""
        return []

    def rename(self, name: str) -> str:
        """The published name of a tensor that may be stored in another dialect."""
        return name

    def unused_tensors(self) -> list[str]:
        """Patterns of tensors that a checkpoint may hold and that the decoder does not read."""
        return [r".*\.rotary_emb\.inv_freq"]

    def layer_norms(self, builder: Builder) -> tuple[Norm, Norm]:
        hidden, eps = self.sizes.hidden, self.sizes.norm_eps
        return builder.norm("input_layernorm", hidden, eps), builder.norm("post_attention_layernorm", hidden, eps)


class Decoder:
    def __init__(self, architecture: Architecture, builder: Builder) -> None:
        sizes = architecture.sizes
        shape = sizes.vocab, sizes.hidden
        self.embedding = builder.tensor(f"{architecture.embedding_name}.weight", shape, normal(1), builder.dtype)
        self.blocks = architecture.entry(builder)
        for index in range(sizes.layers):
            self.blocks += architecture.layer(builder / architecture.layers_name / index, index)
        self.blocks += architecture.exit(builder)
        self.norm = builder.norm(architecture.norm_name, sizes.hidden, sizes.norm_eps)
        if sizes.tied_head and not builder.loader.has(f"{architecture.head_name}.weight"):
            self.head = Weight(self.embedding, *shape)
        else:
            self.head = builder.loader.matrix([builder.part(architecture.head_name, *shape)], quantisable=False)

    def forward(self, batch: Batch, cache: Cache) -> Tensor:
        """The hidden states before the final norm: [tokens, hidden]."""
        x = embed(batch.token_ids, self.embedding)
        for block in self.blocks:
            x = block(x, batch, cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] float32."""
        return linear(hidden, self.head, norm=self.norm, out_dtype=torch.float32)
