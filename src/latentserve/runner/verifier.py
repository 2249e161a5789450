"""Drawing the target's token after each draft, as if the drafts before it had been drawn.

The noise depends on seed, position and token alone. So the token drawn at a position is the one that plain decoding
would draw there, and keeping the drafts that equal it is exact rejection sampling.
"""

import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.sampling.reference import penalise, sample_tokens
from latentserve.protocol.step import Masks, Work
from latentserve.runner.sampler import Needs, Sampler


class Verifier(Sampler):
    """A `Work` stands in `work` once for each of its rows. Nothing is recorded: `accept` does that."""

    def __init__(self, slots: int, vocab: int, device: torch.device, max_drafts: int) -> None:
        super().__init__(slots, vocab, device)
        self._max_drafts = max_drafts
        self.given = torch.empty(0)  # the token at each row of the coming draw

    def draw(self, logits: Tensor, work: list[Work], slots: Tensor, positions: Tensor, masks: Masks) -> Tensor:
        cutoffs = self._adjust(logits, work, slots, positions, masks)
        return sample_tokens(logits, slots, positions, self.state, cutoffs, record=False)

    def _penalise(self, logits: Tensor, work: list[Work], slots: Tensor) -> None:
        """Each row becomes a slot of its own, whose counts include the drafts up to that row."""
        pairs: list[tuple[int, int]] = []
        first = 0
        for row, each in enumerate(work):
            first = first if each is work[first] else row
            pairs += [(row, draft) for draft in range(first + 1, row + 1)]
        counts = self.state.counts[slots]
        if pairs:
            rows, drafts = to_device(pairs, self._device, torch.int64).unbind(1)
            counts.view(-1).index_add_(0, rows * counts.shape[1] + self.given[drafts], counts.new_ones(len(pairs)))
        own = torch.arange(len(work), dtype=slots.dtype, device=self._device)
        penalise(logits, own, self.state._replace(settings=self.state.settings[slots], counts=counts))

    def _hold_back_stops(self, logits: Tensor, work: list[Work], needs: list[Needs], positions: Tensor) -> None:
        """Only the device knows the positions; the host's are up to `max_drafts` too high."""
        maybe = [
            (row, token, slot.stops_from)
            for row, (each, slot) in enumerate(zip(work, needs, strict=True))
            if slot.sampling.min_tokens and each.start - self._max_drafts < slot.stops_from
            for token in slot.sampling.stop_ids
        ]
        if maybe:
            rows, tokens, stops_from = to_device(maybe, self._device, torch.int64).unbind(1)
            logits[rows, tokens] = logits[rows, tokens].masked_fill(positions[rows] + 1 < stops_from, -torch.inf)
