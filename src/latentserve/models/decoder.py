"""What every family shares: embeddings, a stack of layers, and the head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import normal
from latentserve.layers.builder import Block, Builder
from latentserve.layers.depth import run_over_depth
from latentserve.models.raw_config import RawConfig
from latentserve.ops.batch import Batch
from latentserve.ops.embedding.reference import embed
from latentserve.ops.gemm.reference import linear
from latentserve.ops.mhc.reference import read_streams, write_and_read_streams, write_streams
from latentserve.ops.norm.reference import Norm
from latentserve.ops.weight import Weight
from latentserve.parallel.group import Group


@dataclass(frozen=True)
class Sizes:
    vocab: int
    hidden: int
    layers: int
    max_length: int
    norm_eps: float
    tied_head: bool

    @classmethod
    def read(cls, raw: RawConfig, length_key: str = "max_position_embeddings", activation: str = "silu") -> "Sizes":
        raw.require(hidden_act=activation, attention_bias=False, mlp_bias=False)
        return cls(
            vocab=raw.integer("vocab_size"),
            hidden=raw.integer("hidden_size"),
            layers=raw.integer("num_hidden_layers"),
            max_length=raw.integer(length_key),
            norm_eps=raw.number("rms_norm_eps", 1e-6),
            tied_head=raw.flag("tie_word_embeddings", False),
        )


class Predictor(Protocol):
    """A network that drafts, such as an MTP layer. Its states are [tokens, any size], contiguous."""

    def start(self, hidden: Tensor) -> Tensor:
        """The state that stands for the output of `Decoder.forward`."""

    def forward(self, state: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """At position p, from the state at p and the token at p + 1 (the batch's id), a state like that at p + 1."""

    def logits(self, state: Tensor) -> Tensor:
        """[rows, vocabulary] float32, for states from `forward`."""


class Relay(Protocol):
    """Passes from one stage to the next what layers leave in the batch for later ones. It goes before the stream."""

    @property
    def token_bytes(self) -> int: ...

    def send(self, link: Group, batch: Batch) -> None: ...

    def receive(self, link: Group, batch: Batch) -> None: ...


class Tap(Protocol):
    """Reads the stream between blocks within the decoder's step, for a drafter."""

    stops: list[int]  # ascending: how many of the stage's blocks run before each reading

    def read(self, stream: Tensor) -> Tensor: ...

    def finish(self, readings: list[Tensor], batch: Batch, cache: Cache) -> None: ...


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

    def entry(self, embeddings: Tensor) -> Tensor:
        """The first layer's input."""
        return embeddings

    def exit(self, builder: Builder) -> Callable[[Tensor], Tensor]:
        """What lies between the last layer and the final norm. It runs only on the rows whose logits are wanted."""
        return lambda hidden: hidden

    def predictor(self, builder: Builder, decoder: "Decoder") -> Predictor | None:
        """The checkpoint's multi-token prediction (MTP) layer, if it has one. The builder has no prefix."""
        return None

    def stream(self, dtype: torch.dtype, index: int) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and type of what a token carries into this layer, and so into a stage that starts with it."""
        return (self.sizes.hidden,), dtype

    def relay(self, index: int) -> Relay | None:
        """What a stage that starts at this layer needs beside the stream."""
        return None

    def with_tokenizer(self, folder: Callable[[], Path]) -> "Architecture":
        """The same, with whatever stored weights need of the tokenizer. `folder` finds that, and may download it."""
        return self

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
    """One stage's layers: with a single stage, the whole model. The first has the embedding, and the last the head."""

    def __init__(self, architecture: Architecture, builder: Builder, drafts: bool = False) -> None:
        """With `drafts`, the last stage keeps the embedding too."""
        sizes, self._stage = architecture.sizes, builder.stage
        is_first, self.is_last = self._stage.inlet is None, self._stage.outlet is None
        self._group, self._entry = builder.group, architecture.entry
        # A vocabulary that the ranks do not divide is small beside the layers, and each rank keeps all of it.
        words = builder.unsplit() if sizes.vocab % builder.group.size else builder
        self._vocab_group, self._first_id = words.group, words.group.share(sizes.vocab, "tokens").start
        shape = sizes.vocab, sizes.hidden
        tied = sizes.tied_head and not builder.loader.has(f"{architecture.head_name}.weight")
        if is_first or (self.is_last and (tied or drafts)):
            name = f"{architecture.embedding_name}.weight"
            self.embedding = words.tensor(name, shape, normal(1), builder.dtype, split=True)

        self.blocks: list[Block] = []
        self._preludes = builder.preludes
        layers = self._stage.layers(sizes.layers)
        self._stream = architecture.stream(builder.dtype, layers.start)
        self._relay_in = None if is_first else architecture.relay(layers.start)
        self._relay_out = None if self.is_last else architecture.relay(layers.stop)
        self.tap: Tap | None = None
        self.layer_starts = {layers.start: 0}  # the index of each layer's first block, and the end of the last layer
        for index in layers:
            self.blocks += architecture.layer(builder / architecture.layers_name / index, index)
            self.layer_starts[index + 1] = len(self.blocks)
        if not self.is_last:
            return
        self.exit = architecture.exit(builder)
        self.norm = builder.norm(architecture.norm_name, sizes.hidden, sizes.norm_eps)
        if tied:
            self.head = Weight(self.embedding, *self.embedding.shape)
        else:
            self.head = builder.loader.matrix([words.part(architecture.head_name, *shape, "rows")], quantisable=False)

    def excerpt(self, indices: Sequence[int]) -> "Decoder":
        """The same with only these blocks, for steps whose results do not matter."""
        excerpt = copy(self)
        excerpt.blocks = [self.blocks[index] for index in indices]
        return excerpt

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._vocab_group.all_reduce(embed(token_ids, self.embedding, self._first_id))

    def forward(self, batch: Batch, cache: Cache) -> Tensor:
        """The output of this stage's last layer, a row for each token."""
        for prelude in self._preludes:
            prelude(batch, cache)
        if self._stage.inlet is None:
            x = self._entry(self.embed(batch.token_ids))
        else:
            if self._relay_in:
                self._relay_in.receive(self._stage.inlet, batch)
            shape, dtype = self._stream
            x = self._stage.inlet.broadcast(batch.token_ids.new_empty(len(batch.token_ids), *shape, dtype=dtype))
        x = self._run_tapped(self.tap, x, batch, cache) if self.tap else self.run(self.blocks, x, batch, cache)
        if self._stage.outlet is None:
            return x
        if self._relay_out:
            self._relay_out.send(self._stage.outlet, batch)
        return self._stage.outlet.broadcast(x)

    def run(self, blocks: Sequence[Block], x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """Pass the stream through blocks, each within its residual connection or its hyper-connection."""
        if blocks[0].depth:
            return run_over_depth(blocks, x, lambda block, inputs: self._join(block, inputs, batch, cache, None))
        read: Sequence[Tensor] = ()  # a block's input and shares, if the block before has made them
        for block, following in zip_longest(blocks, [each.mhc for each in blocks[1:]]):
            if block.mhc is None:
                x = self._join(block, x, batch, cache, residual=x)
                continue
            inputs, shares = read or read_streams(x, block.mhc)
            output = self._join(block, inputs, batch, cache, residual=None)
            if following is None:
                x, read = write_streams(x, output, shares), ()
            else:
                x, *read = write_and_read_streams(x, output, shares, following)
        return x

    def _run_tapped(self, tap: Tap, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        readings = []
        for start, stop in pairwise([0, *tap.stops, None]):
            if blocks := self.blocks[start:stop]:
                x = self.run(blocks, x, batch, cache)
            if stop is not None:
                readings.append(tap.read(x))
        tap.finish(readings, batch, cache)
        return x

    def _join(self, block: Block, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        """The sum of the ranks' partial sums, plus the residual.

        On one rank the residual folds into the block's last GEMM. On several it is added last: it is much larger than
        the partial sums, so within the all-reduce it would make every hop round more coarsely.
        """
        if block.is_whole:
            return block(x, batch, cache, residual)
        if residual is None or self._group.size == 1:
            return self._group.all_reduce(block(x, batch, cache, residual))
        return self._group.all_reduce_add(block(x, batch, cache, None), residual)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] float32, the same on every rank."""
        return self.project(self.exit(hidden), self.norm)

    def project(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self._vocab_group.gather_columns(linear(x, self.head, norm=norm, out_dtype=torch.float32))
