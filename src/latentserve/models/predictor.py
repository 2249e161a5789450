"""Multi-token prediction: a checkpoint's own layer that guesses the token after next."""

from typing import Protocol, runtime_checkable

from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Builder
from latentserve.models.decoder import Decoder
from latentserve.ops.batch import Batch


class Predictor(Protocol):
    """A state is [tokens, any width], contiguous."""

    def start(self, hidden: Tensor) -> Tensor:
        """The state that stands for the output of `Decoder.forward`."""

    def forward(self, state: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """At position p, from the state at p and the token at p + 1 (the batch's id), a state like that at p + 1."""

    def logits(self, state: Tensor) -> Tensor:
        """[rows, vocabulary] float32, for states from `forward`."""


@runtime_checkable
class Predicts(Protocol):
    """An architecture whose checkpoints may hold such a layer."""

    def predictor(self, builder: Builder, decoder: Decoder) -> Predictor | None:
        """None if the config declares none. The builder has no prefix."""
