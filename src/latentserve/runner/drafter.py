"""Running a drafter: once over the target's step, to fill its own cache, and then once for each further draft."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.models.drafters import Drafter, Forward
from latentserve.ops.embedding.reference import embed
from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.sampling.acceptance import Frontier
from latentserve.ops.sampling.reference import SamplerState, sample_tokens
from latentserve.protocol.step import LAST_SAMPLED, Work
from latentserve.runner.graphs import Graph, LoadedStep, capture, load
from latentserve.runner.inputs import Outline, Shape, StepInputs, unpack


class Verified(NamedTuple):
    rows: Tensor  # of the batch, that were sampled from
    sampled: Tensor  # one token for each
    last_rows: Tensor  # for each sequence among them, the last that was kept


class _Pass:
    """One way through the network, with its graphs."""

    def __init__(self, forward: Forward, cache: Cache, last_tokens: Tensor, page_table: Tensor) -> None:
        self._forward, self._cache, self._tables = forward, cache, (last_tokens, page_table, cache.page_size)
        self.graphs: list[Graph] = []
        self._states = torch.empty(0)  # the graphs' input

    def capture_graphs(self, shapes: list[Shape], like: Tensor, max_length: int) -> None:
        """`like` has the states of the largest shape."""

        def forward(packed: Tensor, shape: Shape) -> Tensor:
            return self._launch(self._states[: shape.tokens], packed, shape, Outline(max_length))

        self._states = torch.zeros_like(like)
        self.graphs = capture(shapes, forward, like.device)

    def run(self, step: LoadedStep, states: Tensor, reads_states: bool) -> Tensor:
        if step.graph is None:
            return self._launch(states, step.packed, step.shape, step.inputs.outline)
        if reads_states:
            self._states[: len(states)] = states
        step.graph.graph.replay()
        return step.graph.hidden

    def _launch(self, states: Tensor, packed: Tensor, shape: Shape, outline: Outline) -> Tensor:
        return self._forward(states, unpack(packed, shape, outline, *self._tables), self._cache)


class Proposer:
    def __init__(
        self, drafter: Drafter, cache: Cache, frontier: Frontier, sampler: SamplerState, page_table: Tensor
    ) -> None:
        self._network, self._lookahead = drafter.network, drafter.lookahead
        self._frontier, self._sampler_state, self._device = frontier, sampler, page_table.device
        self._first = _Pass(drafter.network.forward, cache, sampler.last_tokens, page_table)
        self._later = _Pass(drafter.later, cache, sampler.last_tokens, page_table) if drafter.later else self._first

    def capture_graphs(self, targets: list[Graph], max_length: int) -> None:
        shapes = [graph.shape for graph in targets]
        self._first.capture_graphs(shapes, self._network.start(targets[-1].hidden), max_length)
        if self._later is not self._first:
            self._later.capture_graphs(shapes, self._first.graphs[-1].hidden, max_length)

    def propose(self, step: LoadedStep, hidden: Tensor, verified: Verified | None) -> None:
        """Leave in the frontier the drafts that each `Work` asks for."""
        states = self._extend(step, hidden, verified)
        sampling = step.inputs.sampled_work
        # Those that want the most come first, so that each round takes a prefix of the last.
        order = sorted((i for i, each in enumerate(sampling) if each.proposals), key=lambda i: -sampling[i].proposals)
        if not order or verified is None:
            return
        work = [sampling[index] for index in order]
        states = embed(verified.last_rows.index_select(0, to_device(order, self._device)), states)
        slots = to_device([each.slot for each in work], self._device)
        positions = self._frontier.positions.index_select(0, slots)
        for made in range(work[0].proposals):
            work = [each for each in work if each.proposals > made]
            count = len(work)
            if made >= self._lookahead:
                states = self._decode(work, made, states[:count])
            drafts = self._sample(self._network.logits(states[:count]), slots[:count], positions[:count] + made)
            self._frontier.tokens[:, 1 + made][slots[:count]] = drafts

    def _sample(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """With the noise that the target will have there, so that the two agree as far as their logits do."""
        return sample_tokens(logits, slots, positions, self._sampler_state, None, record=False)[0]

    def _extend(self, step: LoadedStep, hidden: Tensor, verified: Verified | None) -> Tensor:
        """Run over the target's spans. The cache rows of rejected drafts are overwritten later, as the target's are."""
        if step.graph is not None:
            graph = next(each for each in self._first.graphs if each.shape == step.shape)
            step = step._replace(packed=graph.packed.copy_(step.packed), graph=graph)
        if self._lookahead:
            token_ids, tokens = step.columns()[0], step.inputs.shape.tokens
            if verified is None or len(verified.rows) < tokens:
                following = [token for each in step.inputs.work for token in (*each.token_ids[1:], each.following)]
                token_ids[:tokens] = to_device(following, self._device)
            if verified is not None:
                token_ids[verified.rows] = verified.sampled
        return self._first.run(step, self._network.start(hidden), reads_states=bool(self._lookahead))

    def _decode(self, work: list[Work], made: int, states: Tensor) -> Tensor:
        """A decode step of the drafter, on each sequence's newest token in the frontier."""
        offset = made - self._lookahead
        spans = [
            Work(each.slot, each.start + len(each.token_ids) + offset, [LAST_SAMPLED - made], False) for each in work
        ]
        step = load(StepInputs(spans), self._later.graphs, self._device)
        step.resume(self._frontier, self._lookahead)
        return self._later.run(step, states, reads_states=bool(self._lookahead))
