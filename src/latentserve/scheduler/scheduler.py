"""Which tokens run next.

There are no prefill and decode phases: under one token budget, each sequence's computed length catches up with its
length. Sequences run in the order of their admission and the last is preempted, so the first always finishes.
"""

from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple

from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineStats
from latentserve.protocol.request import CoreRequest, Update
from latentserve.protocol.step import LAST_SAMPLED, Admission, Capacity, Plan, StepResult, Work
from latentserve.scheduler.drafts import DraftPolicy
from latentserve.scheduler.kv.manager import KVCacheManager
from latentserve.scheduler.kv.tiers import HostTier
from latentserve.scheduler.sequence import Sequence


class Step(NamedTuple):
    plan: Plan
    sequences: list[Sequence]  # one for each of `plan.work`


class FcfsQueue:
    """The order in which waiting sequences are admitted: first come, first served."""

    def __init__(self) -> None:
        self._sequences: OrderedDict[int, Sequence] = OrderedDict()

    def __len__(self) -> int:
        return len(self._sequences)

    def add(self, sequence: Sequence, preempted: bool = False) -> None:
        self._sequences[sequence.request.id] = sequence
        self._sequences.move_to_end(sequence.request.id, last=not preempted)

    def peek(self) -> Sequence:
        return next(iter(self._sequences.values()))

    def remove(self, id: int) -> Sequence | None:
        return self._sequences.pop(id, None)


class Scheduler:
    def __init__(self, capacity: Capacity, token_budget: int, overlap_scheduling: bool, options: EngineOptions) -> None:
        """With `overlap_scheduling`, a sequence is scheduled again while its last token is still being sampled."""
        tiers = [HostTier(capacity)] if capacity.host_pages else []
        self.cache = KVCacheManager(capacity, options.enable_prefix_caching, tiers)
        self._drafts = DraftPolicy(options.speculation, self.cache) if options.speculation else None
        self._waiting = FcfsQueue()
        self._running: dict[int, Sequence] = {}  # in the order of admission
        self._token_budget, self._overlap_scheduling = token_budget, overlap_scheduling
        self._stages = options.pipeline_parallel_size
        self._counts = EngineStats()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, request: CoreRequest) -> None:
        sequence = self._new_sequence(request)
        self._waiting.add(sequence)
        if self._drafts:
            self._drafts.add(sequence)

    def cached_tokens(self, request: CoreRequest) -> int:
        """The prefix hit that the request would have now."""
        sequence = self._new_sequence(request)
        return self.cache.cached_len(sequence.keys, sequence.reusable)

    def remove(self, id: int) -> None:
        """End a sequence. What steps in flight compute for it is dropped."""
        if sequence := self._running.pop(id, None) or self._waiting.remove(id):
            sequence.finished = True
            self._release(sequence)
            if self._drafts:
                self._drafts.remove(id)

    def schedule(self) -> Step | None:
        step, preemptions = Step(Plan([]), []), self._counts.preemptions
        # The sequences are spread over as many steps as a pipeline has stages, so that each has one to work on.
        most = -(-min(len(self), self.cache.slots) // self._stages)
        budget = self._continue_running(step, self._token_budget, most)
        if self._counts.preemptions == preemptions:
            budget = self._admit_waiting(step, budget, most)
        if not step.sequences:
            return None
        if self._drafts:
            self._drafts.extend_step(zip(step.plan.work, step.sequences, strict=True), budget, len(self._running))
        for sequence in step.sequences:
            assert sequence.lease is not None
            self.cache.commit(sequence.lease, sequence.computed)
        step.plan.orders = self.cache.take_orders()
        return step

    def finish(self, step: Step, result: StepResult) -> list[Update]:
        """Take in a step's result. Steps finish in the order in which they were scheduled."""
        updates = []
        for work, sequence in zip(step.plan.work, step.sequences, strict=True):
            if sequence.finished:
                continue
            if work.targets:
                positions = slice(work.start, work.start + len(work.targets))
                sequence.prompt_logprobs[positions] = result.prompt_logprobs[work.slot]
            if not work.samples:
                continue
            token_ids = result.token_ids[work.slot]
            sequence.pending -= 1 + work.drafts
            if self._drafts:
                accepted = len(token_ids) - 1
                sequence.computed -= work.drafts - accepted
                sequence.drafts = result.drafts.get(work.slot, [])
                self._drafts.record(sequence, work.drafts, accepted)
                self._counts.drafts += work.drafts > 0
                self._counts.draft_tokens += work.drafts
                self._counts.accepted_draft_tokens += accepted
            updates.append(sequence.extend(token_ids, result.logprobs.get(work.slot)))
            if updates[-1].finish_reason:
                self.remove(sequence.request.id)
        return updates

    def stats(self) -> EngineStats:
        running, waiting = len(self._running), len(self._waiting)
        return replace(self._counts, running=running, waiting=waiting, cache_usage=self.cache.usage)

    def _new_sequence(self, request: CoreRequest) -> Sequence:
        return Sequence(request, self.cache.page_size, self._drafts.lookahead if self._drafts else 0)

    def _continue_running(self, step: Step, budget: int, most: int) -> int:
        """Returns what is left of the token budget, as `_admit_waiting` does."""
        for sequence in list(self._running.values()):
            # Without a lease it, and so every later one, has just been preempted.
            if not budget or len(step.sequences) == most or sequence.lease is None:
                break
            if sequence.pending and (not self._overlap_scheduling or sequence.length >= sequence.max_length):
                continue
            end = self._chunk_end(sequence, budget)
            while sequence.lease and not self.cache.reserve(sequence.lease, end):
                self._preempt_last()
            if sequence.lease:
                budget -= self._add_work(step, sequence, end)
        return budget

    def _admit_waiting(self, step: Step, budget: int, most: int) -> int:
        while budget and self._waiting and len(step.sequences) < most:
            sequence = self._waiting.peek()
            lease = None if sequence.pending else self.cache.admit(sequence.keys, sequence.reusable)
            if lease is None:
                break
            request = sequence.request
            self._waiting.remove(request.id)
            self._running[request.id] = sequence
            sequence.lease, sequence.computed = lease, lease.cached_len
            if sequence.cached_len is None:
                sequence.cached_len = lease.cached_len
                self._counts.prefix_queried_tokens += len(request.prompt)
                self._counts.prefix_hit_tokens += lease.cached_len
            history = list(sequence.tokens) if request.sampling.has_penalties else []
            step.plan.admissions.append(Admission(lease.slot, request.sampling, len(request.prompt), history))
            end = self._chunk_end(sequence, budget)
            self.cache.reserve(lease, end)  # `admit` has made sure of the room
            budget -= self._add_work(step, sequence, end)
        return budget

    def _chunk_end(self, sequence: Sequence, budget: int) -> int:
        assert sequence.lease is not None
        return self.cache.next_stop(sequence.lease, sequence.computed, min(sequence.length, sequence.computed + budget))

    def _add_work(self, step: Step, sequence: Sequence, end: int) -> int:
        assert sequence.lease is not None
        start = sequence.computed
        token_ids = [LAST_SAMPLED] if sequence.pending else sequence.tokens[start:end]
        targets = sequence.request.prompt[start + 1 : end + 1] if sequence.needs_prompt_logprobs else None
        work = Work(sequence.lease.slot, start, token_ids, end == sequence.length, targets)
        step.plan.work.append(work)
        step.sequences.append(sequence)
        sequence.computed = end
        sequence.pending += work.samples
        return end - start

    def _preempt_last(self) -> None:
        _, sequence = self._running.popitem()
        self._release(sequence)
        self._waiting.add(sequence, preempted=True)
        self._counts.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        if sequence.lease is not None:
            self.cache.release(sequence.lease)
            sequence.lease = None
