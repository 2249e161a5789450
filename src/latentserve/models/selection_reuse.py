"""An MTP layer whose later draft steps attend to the rows that its first step selected, as in GLM-5.2 and 5.3."""

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.sparse_attention import SparseMLA
from latentserve.models.deepseek import MtpLayer
from latentserve.ops.batch import Batch


class SelectionReuse:
    """A `Predictor`. A state that it returns is int32: the layer's state as bits, the selected rows, and their count.

    The later steps cache no indexer keys. None is missed, since the next first step rewrites all of their positions.
    """

    def __init__(self, layer: MtpLayer, dtype: torch.dtype) -> None:
        attention, *others = layer.blocks
        assert isinstance(attention, SparseMLA)
        attention.always_selects = True
        self._layer, self._later_blocks = layer, [attention.without_indexer(), *others]
        self._dtype, self._words = dtype, len(layer.norm.weight) * dtype.itemsize // 4

    def start(self, hidden: Tensor) -> Tensor:
        return self._layer.start(hidden)

    def forward(self, state: Tensor, batch: Batch, cache: Cache) -> Tensor:
        state = self._layer.forward(state, batch, cache)
        assert batch.selection is not None
        rows, ranges = batch.selection
        return torch.cat([state.view(torch.int32), rows.view(len(state), -1), ranges[:, 1:]], 1)

    def later(self, state: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """Like `forward`, from a state that either of the two has returned."""
        firsts = torch.arange(self._words, state.numel(), state.shape[1], dtype=torch.int32, device=state.device)
        counts = state[:, -1] * (batch.token_slots >= 0)  # a padding row holds an earlier step's state
        batch.selection = state.flatten(), torch.stack([firsts, counts], 1)
        own = self._layer.forward(self._own(state), batch, cache, self._later_blocks)
        return torch.cat([own.view(torch.int32), state[:, self._words :]], 1)

    def logits(self, state: Tensor) -> Tensor:
        return self._layer.logits(self._own(state))

    def _own(self, state: Tensor) -> Tensor:
        return state[:, : self._words].clone(memory_format=torch.contiguous_format).view(self._dtype)
