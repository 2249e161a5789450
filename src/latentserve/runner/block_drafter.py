"""Running DSpark: one pass after each step makes all drafts. The step itself has brought its cache up to date."""

from itertools import pairwise

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.models.dspark import DSpark
from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.sampling.acceptance import Frontier
from latentserve.ops.sampling.reference import SamplerState, sample_tokens
from latentserve.protocol.step import LAST_SAMPLED, MOST_VERIFIED, Work
from latentserve.runner.drafter import Verified
from latentserve.runner.graphs import Graph, LoadedStep, capture, load
from latentserve.runner.inputs import Outline, Shape, StepInputs, unpack

_MOST_SEQUENCES = MOST_VERIFIED // 2  # with more, the scheduler asks for no drafts


class BlockProposer:
    """A pass takes each sequence's newest token from the frontier, and is padded to a power of two of sequences.

    It is padded without graphs too, since the warm-up could not reach every multiple of the block's length.
    """

    def __init__(
        self, network: DSpark, cache: Cache, frontier: Frontier, sampler: SamplerState, page_table: Tensor
    ) -> None:
        self._network, self._cache, self._frontier, self._sampler_state = network, cache, frontier, sampler
        self._tables, self._device = (sampler.last_tokens, page_table, cache.page_size), page_table.device
        slots, room = frontier.tokens.shape
        sizes = sorted({min(2**power, slots) for power in range(_MOST_SEQUENCES.bit_length())})
        # By shape, the most drafts that the next step could verify for each sequence.
        self._counts = {
            Shape(size, size): min(room, MOST_VERIFIED // (smaller + 1)) - 1 for smaller, size in pairwise([0, *sizes])
        }
        self._graphs: list[Graph] = []

    def capture_graphs(self, targets: list[Graph], max_length: int) -> None:
        self._graphs = capture(list(self._counts), self._draft, self._device)

    def propose(self, step: LoadedStep, hidden: Tensor, verified: Verified | None) -> None:
        """Leave in the frontier the drafts that each `Work` asks for, and perhaps more."""
        slots = [each.slot for each in step.inputs.sampled_work if each.proposals][:_MOST_SEQUENCES]
        if not slots:
            return
        inputs = StepInputs([Work(slot, 0, [LAST_SAMPLED], False) for slot in slots])
        if self._graphs:
            own = load(inputs, self._graphs, self._device)
            assert own.graph is not None
            own.graph.graph.replay()
            drafts = own.graph.hidden
        else:
            shape = next(each for each in self._counts if each.tokens >= len(slots))
            own = LoadedStep(inputs, shape, to_device(inputs.pack(shape), self._device), None)
            drafts = self._draft(own.packed, shape)
        self._frontier.tokens[:, 1 : 1 + drafts.shape[1]][own.columns()[2][: len(slots)]] = drafts[: len(slots)]

    def _draft(self, packed: Tensor, shape: Shape) -> Tensor:
        """[sequences, drafts] int32."""
        LoadedStep(StepInputs([]), shape, packed, None).resume(self._frontier, lookahead=0)
        newest = unpack(packed, shape, Outline(1), *self._tables)
        slots = newest.token_slots.clamp(min=0)

        def sample(logits: Tensor, index: int) -> Tensor:
            return self._sample(logits, slots, newest.positions + index)

        return torch.stack(list(self._network.draft(newest, self._cache, self._counts[shape], sample)), 1)

    def _sample(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """With the noise that the target will have there, so that the two agree as far as their logits do."""
        return sample_tokens(logits, slots, positions, self._sampler_state, None, record=False)[0]
