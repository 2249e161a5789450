"""A step that verifies drafts and then makes the next ones.

How many drafts a step accepted stays on the device, in the `Frontier`, and the next step starts from there. So steps
are launched ahead of their predecessors' results, as plain ones are.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from latentserve.models.drafters import Drafter
from latentserve.ops.embedding.reference import embed
from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.sampling.drafts import Frontier, accept
from latentserve.protocol.step import Masks, StepResult, Work
from latentserve.runner.graphs import Loaded
from latentserve.runner.inputs import SampleRows, Shape
from latentserve.runner.logprobs import to_host
from latentserve.runner.proposer import Proposer, Verified, resume_step
from latentserve.runner.runner import PendingResult, Runner
from latentserve.runner.verifier import Verifier

Run = tuple[int, int, int, int]  # as `accept` takes them


@dataclass
class PendingVerdict(PendingResult):
    runs: list[Run] = field(default_factory=list)
    last_rows: Tensor | None = None
    proposals: dict[int, int] = field(default_factory=dict)  # how many, by slot
    frontier_tokens: Tensor | None = None

    def _read_tokens(self, result: StepResult, token_ids: list[int]) -> None:
        assert self.last_rows is not None
        for (slot, first, _, row), last_row in zip(self.runs, self.last_rows.tolist(), strict=True):
            result.token_ids[slot] = token_ids[first : first + last_row - row + 1]
        if self.frontier_tokens is not None:
            table = self.frontier_tokens.numpy()
            result.drafts = {slot: table[slot, 1 : 1 + count].tolist() for slot, count in self.proposals.items()}


class SpeculativeRunner(Runner):
    """Without a drafter, the drafts come in the plans."""

    sampler: Verifier
    _pending: PendingVerdict

    def __init__(self, *args: Any, drafter: Drafter | None, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        slots = self.capacity.slots
        self.frontier = Frontier(
            tokens=torch.zeros(slots, 1 + self.max_drafts, dtype=torch.int32, device=self.device),
            positions=torch.zeros(slots, dtype=torch.int32, device=self.device),
        )
        self.proposer = drafter and Proposer(drafter, self.cache, self.frontier, self.sampler.state, self.page_table)
        self._saves: list[tuple[int, int]] = []

    def capture_graphs(self, shapes: list[Shape]) -> None:
        super().capture_graphs(shapes)
        if self.proposer:
            with self._computing():
                self.proposer.capture_graphs(self.graphs, self.max_length)

    def sample(self, masks: Masks) -> PendingResult:
        with self._computing():
            verified = None if self._to_draw is None else self._verify(*self._to_draw, masks)
            if self.proposer and self._step.inputs.work:
                self.proposer.propose(self._step, self._hidden, verified)
                self._pending.proposals = {each.slot: each.proposals for each in self._step.inputs.sampled_work}
                self._pending.frontier_tokens = self.frontier.tokens.to("cpu", non_blocking=True, copy=True)
            self.cache.copy_slots(self._saves)
        del self._hidden
        return self._close_step()

    def _new_sampler(self, vocab: int) -> Verifier:
        return Verifier(self.capacity.slots, vocab, self.device, self.max_drafts)

    def _new_pending(self) -> PendingVerdict:
        return PendingVerdict()

    def _run(self, step: Loaded) -> Tensor:
        resume_step(step, self.frontier, lookahead=0)
        return super()._run(step)

    def _save(self, saves: list[tuple[int, int]]) -> None:
        self._saves = saves  # a snapshot must wait for what the drafter writes to the slot

    def _prepare_draws(self, step: Loaded, hidden: Tensor) -> None:
        self._step, self._hidden = step, hidden
        rows: list[int] = []
        owners: list[Work] = []
        for work, span in zip(step.inputs.work, step.inputs.spans, strict=True):
            if work.samples:
                end, count = span.row + span.length, 1 + work.drafts
                self._pending.runs.append((work.slot, len(rows), count, end - count))
                rows += range(end - count, end)
                owners += [work] * count
        if rows:
            index = to_device(rows, self.device)
            self.sampler.given, positions, slots = (column.index_select(0, index) for column in step.columns())
            self._to_draw = self.decoder.logits(embed(index, hidden)), owners, SampleRows(index, slots, positions)

    def _verify(self, logits: Tensor, work: list[Work], draws: SampleRows, masks: Masks) -> Verified:
        drawn = self._draw(logits, work, draws, masks)
        token_ids, positions, _ = self._step.columns()
        runs = to_device(self._pending.runs, self.device)
        last_rows = accept(drawn, token_ids, positions, runs, self.frontier, self.sampler.state.counts)
        self._pending.last_rows = to_host(last_rows)
        return Verified(draws.rows, drawn, last_rows)
