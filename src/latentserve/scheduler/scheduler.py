"""Which tokens run next.

There are no prefill and decode phases: under one token budget, each sequence's computed length catches up with its
length. Older sequences go first and the youngest is preempted, so the oldest always finishes.
"""

from collections import OrderedDict
from dataclasses import replace
from typing import NamedTuple

from latentserve.protocol.control import EngineStats
from latentserve.protocol.request import CoreRequest, Update
from latentserve.protocol.step import LAST_SAMPLED, Admission, Plan, StepResult, Work
from latentserve.scheduler.kv.manager import CacheManager
from latentserve.scheduler.sequence import Sequence


class Step(NamedTuple):
    plan: Plan
    sequences: list[Sequence]  # one for each of `plan.work`


class Scheduler:
    def __init__(self, cache: CacheManager, token_budget: int, overlap_scheduling: bool, stages: int = 1) -> None:
        """With `overlap_scheduling`, a sequence is scheduled again while its last token is still being drawn.

        The sequences are spread over `stages` steps, so that every stage of a pipeline has one to work on.
        """
        self.cache = cache
        self._token_budget = token_budget
        self._runs_ahead = overlap_scheduling
        self._stages = stages
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}  # oldest first
        self._counts = EngineStats()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, request: CoreRequest) -> None:
        self._waiting[request.id] = self._new_sequence(request)

    def cached_tokens(self, request: CoreRequest) -> int:
        """The prefix hit that the request would have now."""
        sequence = self._new_sequence(request)
        return self.cache.cached_length(sequence.keys, sequence.reusable)

    def remove(self, id: int) -> None:
        """End a sequence. What steps in flight compute for it is dropped."""
        sequence = self._running.pop(id, None) or self._waiting.pop(id, None)
        if sequence is not None:
            sequence.finished = True
            self._release(sequence)

    def schedule(self) -> Step | None:
        step = Step(Plan([]), [])
        self._fill(step)
        if not step.sequences:
            return None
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
                sequence.prompt_logprobs[work.start : work.start + len(work.targets)] = result.prompt_logprobs[
                    work.slot
                ]
            if work.samples:
                sequence.pending -= 1
                updates.append(sequence.extend(result.token_ids[work.slot], result.logprobs.get(work.slot)))
                if updates[-1].finish_reason:
                    self.remove(sequence.request.id)
        return updates

    def stats(self) -> EngineStats:
        running, waiting = len(self._running), len(self._waiting)
        return replace(self._counts, running=running, waiting=waiting, cache_usage=self.cache.usage)

    def _new_sequence(self, request: CoreRequest) -> Sequence:
        return Sequence(request, self.cache.page_size)

    def _fill(self, step: Step) -> int:
        """Returns what is left of the token budget."""
        preemptions = self._counts.preemptions
        most = -(-min(len(self), self.cache.slots) // self._stages)
        budget = self._continue_running(step, self._token_budget, most)
        return self._admit_waiting(step, budget, most) if self._counts.preemptions == preemptions else budget

    def _continue_running(self, step: Step, budget: int, most: int) -> int:
        for sequence in list(self._running.values()):
            # Without a lease it, and so every younger one, has just been preempted.
            if not budget or len(step.sequences) == most or sequence.lease is None:
                break
            if sequence.pending and (not self._runs_ahead or sequence.length >= sequence.max_length):
                continue
            end = self._chunk_end(sequence, budget)
            while sequence.lease and not self.cache.reserve(sequence.lease, end):
                self._preempt_youngest()
            if sequence.lease:
                budget -= self._add_work(step, sequence, end)
        return budget

    def _admit_waiting(self, step: Step, budget: int, most: int) -> int:
        while budget and self._waiting and len(step.sequences) < most:
            sequence = next(iter(self._waiting.values()))
            lease = None if sequence.pending else self.cache.admit(sequence.keys, sequence.reusable)
            if lease is None:
                break
            request = sequence.request
            self._running[request.id] = self._waiting.pop(request.id)
            sequence.lease, sequence.computed = lease, lease.cached_length
            if sequence.cached_tokens is None:
                sequence.cached_tokens = lease.cached_length
                self._counts.prefix_queried_tokens += len(request.prompt)
                self._counts.prefix_hit_tokens += lease.cached_length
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
        targets = sequence.request.prompt[start + 1 : end + 1] if sequence.unscored else None
        work = Work(sequence.lease.slot, start, token_ids, end == sequence.length, targets)
        step.plan.work.append(work)
        step.sequences.append(sequence)
        sequence.computed = end
        sequence.pending += work.samples
        return end - start

    def _preempt_youngest(self) -> None:
        id, sequence = self._running.popitem()
        self._release(sequence)
        self._waiting[id] = sequence
        self._waiting.move_to_end(id, last=False)
        self._counts.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        if sequence.lease is not None:
            self.cache.release(sequence.lease)
            sequence.lease = None
