"""Adding drafts to a planned step. They get only the tokens and pages that are left over, so they displace nothing.

While a step is in flight its drafts count as accepted, and what it rejects is taken back when it finishes.
"""

from typing import cast

from latentserve.options import Speculation
from latentserve.protocol.request import CoreRequest, Update
from latentserve.protocol.step import LAST_SAMPLED, MOST_VERIFIED, StepResult, Work
from latentserve.scheduler.acceptance import Acceptance
from latentserve.scheduler.kv.manager import CacheManager
from latentserve.scheduler.lookup import Lookup
from latentserve.scheduler.scheduler import Scheduler, Step
from latentserve.scheduler.sequence import Sequence


class DraftingSequence(Sequence):
    def __init__(self, request: CoreRequest, page_size: int, speculation: Speculation) -> None:
        super().__init__(request, page_size, lookahead=int(speculation.method == "mtp"))
        self.acceptance = Acceptance()
        self.latest = Work(0, 0, [], False)  # its last work that drew
        self.lookup = None
        if speculation.method == "ngram":
            self.lookup = Lookup(self.tokens, speculation.prompt_lookup_min, speculation.prompt_lookup_max)

    def next_drafts(self, most: int, overlap_scheduling: bool) -> list[int]:
        """With `overlap_scheduling`, the drafts are for a step that follows `latest` while it is still in flight."""
        if self.lookup is None:
            placeholders = [LAST_SAMPLED - 1 - index for index in range(self.latest.proposals)]
            return (placeholders if overlap_scheduling else self.drafts)[:most]
        if not overlap_scheduling:
            return self.lookup.guess(most)
        # Skip what that step will draw if the guess is right: the drafts that agree with it, and one token more.
        verifying = self.drafts_in(self.latest) if self.latest.drafts else []
        guess = self.lookup.guess(len(verifying) + 1 + most)
        agreed = next((i for i, pair in enumerate(zip(verifying, guess, strict=False)) if pair[0] != pair[1]), None)
        return guess[1 + (len(verifying) if agreed is None else agreed) :][:most]


class SpeculativeScheduler(Scheduler):
    def __init__(
        self, cache: CacheManager, token_budget: int, overlap_scheduling: bool, stages: int, speculation: Speculation
    ) -> None:
        super().__init__(cache, token_budget, overlap_scheduling, stages)
        self._speculation = speculation

    def finish(self, step: Step, result: StepResult) -> list[Update]:
        for work, sequence in _pairs(step):
            if not work.samples or sequence.finished:
                continue
            accepted = len(result.token_ids[work.slot]) - 1
            sequence.pending -= work.drafts
            sequence.computed -= work.drafts - accepted
            sequence.drafts = result.drafts.get(work.slot, [])
            sequence.acceptance.record(work.drafts, accepted)
            self._counts.drafts += work.drafts > 0
            self._counts.draft_tokens += work.drafts
            self._counts.accepted_draft_tokens += accepted
        return super().finish(step, result)

    def _new_sequence(self, request: CoreRequest) -> Sequence:
        return DraftingSequence(request, self.cache.page_size, self._speculation)

    def _fill(self, step: Step) -> int:
        budget, most = super()._fill(step), self._most_drafts()
        for work, sequence in _pairs(step):
            if not work.samples:
                work.following = sequence.tokens[sequence.computed]
                continue
            wanted = sequence.acceptance.worthwhile(most) if most and self._speculation.back_off else most
            if wanted and len(work.token_ids) == 1:
                budget -= self._add_drafts(work, sequence, min(wanted, budget))
            if wanted and sequence.lookup is None:
                work.proposals = self._make_room(sequence, min(wanted, sequence.max_length - sequence.length - 1))
            sequence.latest = work
        return budget

    def _most_drafts(self) -> int:
        """A large batch keeps the device busy without drafts."""
        running, limit = max(len(self._running), 1), self._speculation.disable_by_batch_size
        if limit is not None and running >= limit:
            return 0
        return max(0, min(self._speculation.num_speculative_tokens, MOST_VERIFIED // running - 1))

    def _add_drafts(self, work: Work, sequence: DraftingSequence, most: int) -> int:
        drafts = sequence.next_drafts(
            min(most, sequence.max_length - sequence.length), work.token_ids[0] == LAST_SAMPLED
        )
        work.drafts = self._make_room(sequence, len(drafts))
        work.token_ids += drafts[: work.drafts]
        sequence.computed += work.drafts
        sequence.pending += work.drafts
        return work.drafts

    def _make_room(self, sequence: Sequence, tokens: int) -> int:
        """That many more tokens, or none if their pages cannot be had."""
        assert sequence.lease is not None
        return tokens if tokens > 0 and self.cache.reserve(sequence.lease, sequence.computed + tokens) else 0


def _pairs(step: Step) -> "zip[tuple[Work, DraftingSequence]]":
    return zip(step.plan.work, cast(list[DraftingSequence], step.sequences), strict=True)
