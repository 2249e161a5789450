"""Which tokens run next.

There are no prefill and decode phases: under one token budget, each sequence's computed length catches up with its
length. A step takes the decodes, then the prompts that have begun, then those that wait. The most senior running
sequence is never preempted, so it always finishes.
"""

import itertools
import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineStats
from latentserve.protocol.request import CoreRequest, Update
from latentserve.protocol.step import Capacity, Plan, StepResult, Work
from latentserve.scheduler.chunks import ChunkPolicy, StepSizes
from latentserve.scheduler.drafts import DraftPolicy
from latentserve.scheduler.kv.manager import KVCacheManager
from latentserve.scheduler.kv.tiers import HostTier
from latentserve.scheduler.queue import WaitingQueue
from latentserve.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

LOOK_AHEAD = 32  # how many requests in the queue a step considers, if those before them cannot start
# Trying a prompt walks its cached prefix. So one that has others ahead of it sits out a step for each so many tokens.
_TOKENS_PER_RETRY = 2048
_NON_FINITE = (
    "The model's logits are NaN or infinite, with {prompt} tokens of prompt and {output} of output. "
    "Check the checkpoint's files, and try without quantization and kv_cache_dtype."
)


class Step(NamedTuple):
    plan: Plan
    sequences: list[Sequence]  # one for each of `plan.work`
    late: set[int]  # slots whose tokens are void, because their masks were late


class Scheduler:
    def __init__(self, capacity: Capacity, token_budget: int, overlap_scheduling: bool, options: EngineOptions) -> None:
        """With `overlap_scheduling`, a sequence is scheduled again while its last token is still being sampled."""
        tiers = [HostTier(capacity)] if capacity.host_pages else []
        self.cache = KVCacheManager(capacity, options.enable_prefix_caching, tiers)
        self._drafts = DraftPolicy(options.speculation, self.cache) if options.speculation else None
        self.chunks = ChunkPolicy(token_budget, options.long_prefill_token_threshold)
        self._waiting = WaitingQueue(capacity.slots)
        self._running: dict[int, Sequence] = {}  # in the order of admission
        self.held: dict[int, Sequence] = {}  # those of them that wait for a late mask
        self._token_budget, self._overlap_scheduling = token_budget, overlap_scheduling
        self._stages = options.pipeline_parallel_size
        self._counts = EngineStats()
        self._arrivals, self._steps = itertools.count(), 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, request: CoreRequest) -> None:
        self._enqueue(self._new_sequence(request))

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
        step, preemptions = Step(Plan([]), [], set()), self._counts.preemptions
        self._steps += 1
        # The sequences are spread over as many steps as a pipeline has stages, so that each has one to work on.
        sizes = StepSizes(self._token_budget, -(-min(len(self), self.cache.slots) // self._stages))
        self._continue_running(sizes)
        if self._counts.preemptions == preemptions:
            self._admit_waiting(step, sizes)
        if not sizes:
            return None
        if sizes.long:
            self._grow_long_prompts(sizes)
        step.sequences.extend(sizes)
        step.plan.work = [sequence.advance(size) for sequence, size in sizes.items()]
        if self._drafts:
            self._drafts.extend_step(zip(step.plan.work, sizes, strict=True), sizes.budget, len(self._running))
        for sequence in step.sequences:
            assert sequence.lease is not None
            if sequence.computed >= sequence.lease.next_commit:
                self.cache.commit(sequence.lease, sequence.computed)
        step.plan.orders = self.cache.take_orders()
        return step

    def hold(self, step: Step, slots: set[int]) -> None:
        """These slots' masks are late for the step just planned. They lose their drafts, and wait for `resume`."""
        step.late.update(slots)
        for work, sequence in zip(step.plan.work, step.sequences, strict=True):
            if work.slot in slots:
                sequence.computed -= work.drafts
                sequence.pending -= work.drafts
                sequence.held, self.held[sequence.request.id] = True, sequence

    def resume(self, ids: Iterable[int]) -> Step:
        """A step without a forward pass, which samples the tokens that these held sequences wait for."""
        step = Step(Plan([]), [self.held.pop(id) for id in ids], set())
        for sequence in step.sequences:
            assert sequence.lease is not None
            step.plan.work.append(Work(sequence.lease.slot, len(sequence.tokens) - 1, sequence.tokens[-1:], True))
            if sequence.request.sampling.has_penalties:
                step.plan.admissions.append(sequence.admission())
        return step

    def finish(self, step: Step, result: StepResult) -> list[Update]:
        """Take in a step's result. Steps finish in the order in which they were scheduled."""
        updates = []
        for work, sequence in zip(step.plan.work, step.sequences, strict=True):
            if sequence.finished:
                continue
            if work.slot in result.non_finite:
                updates += self._fail(sequence)
                continue
            if work.targets:
                positions = slice(work.start, work.start + len(work.targets))
                sequence.prompt_logprobs[positions] = result.prompt_logprobs[work.slot]
            if not work.samples or work.slot in step.late:
                continue
            token_ids = result.token_ids[work.slot]
            sequence.pending -= 1 + work.drafts
            sequence.held = False
            if self._drafts:
                accepted = len(token_ids) - 1
                sequence.computed -= work.drafts - accepted
                sequence.drafts = result.drafts.get(work.slot, [])
                self._drafts.record(sequence, work.drafts, accepted)
                self._counts.drafts += work.drafts > 0
                self._counts.draft_tokens += work.drafts
                self._counts.accepted_draft_tokens += accepted
            updates.append(update := sequence.extend(token_ids, result.logprobs.get(work.slot)))
            if update.finish_reason:
                self.remove(sequence.request.id)
        return updates

    def stats(self) -> EngineStats:
        running, waiting = len(self._running), len(self._waiting)
        return replace(self._counts, running=running, waiting=waiting, cache_usage=self.cache.usage)

    def _new_sequence(self, request: CoreRequest) -> Sequence:
        lookahead = self._drafts.lookahead if self._drafts else 0
        return Sequence(request, self.cache.page_size, lookahead, next(self._arrivals))

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)
        if self._drafts:
            self._drafts.add(sequence)

    def _fail(self, sequence: Sequence) -> list[Update]:
        """Its logits are not finite. Pages are published before anyone knows that, so after a hit it tries again."""
        self.remove(sequence.request.id)
        self.cache.forget(sequence.keys)
        if sequence.had_hit:
            self._enqueue(sequence.afresh(self.cache.page_size))
            return []
        self._counts.non_finite += 1
        prompt = len(sequence.request.prompt)
        error = _NON_FINITE.format(prompt=prompt, output=len(sequence.tokens) - prompt)
        log.error("A request failed. %s", error)
        return [Update(sequence.request.id, [], finish_reason="error", error=error, model_at_fault=True)]

    def _continue_running(self, sizes: StepSizes) -> None:
        decodes, prompts = [], []
        for sequence in self._running.values():
            length = len(sequence.tokens) + sequence.pending
            if sequence.pending and (not self._overlap_scheduling or sequence.held or length >= sequence.max_length):
                continue
            if length - sequence.computed > 1:
                prompts.append(sequence)
            else:
                decodes.append(sequence)
        self._take_decodes(sizes, decodes)
        for sequence in prompts:
            self._take_chunk(sizes, sequence)

    def _take_decodes(self, sizes: StepSizes, decodes: list[Sequence]) -> None:
        """All that fit at once, since few need a new page. If those preempt any, the rest may take their places."""
        fitting = decodes[: sizes.room]
        sizes.update(dict.fromkeys(fitting, 1))
        sizes.budget -= len(fitting)
        for sequence in fitting:
            if sequence.lease and sequence.computed == sequence.lease.reserved:
                self._reserve(sizes, sequence, 1)
        for sequence in itertools.takewhile(lambda _: sizes.room, decodes[len(fitting) :]):
            self._take(sizes, sequence, 1)

    def _admit_waiting(self, step: Step, sizes: StepSizes) -> None:
        index = 0
        while index < LOOK_AHEAD and sizes.room and self.cache.can_admit:
            if (sequence := self._waiting.peek(index)) is None:
                break
            if not index or sequence.next_try <= self._steps:
                if self._admit(step, sizes, sequence):
                    continue
                sequence.next_try = self._steps + len(sequence.tokens) // _TOKENS_PER_RETRY
            if not index and not (self._waiting.peek(1) and self._may_be_passed(sequence)):
                break
            index += 1

    def _admit(self, step: Step, sizes: StepSizes, sequence: Sequence) -> bool:
        request, keys, reusable = sequence.request, sequence.keys, sequence.reusable
        crowded = len(sizes.long) >= self.chunks.most_long
        if sequence.pending or (crowded and self.chunks.is_long(sequence, self.cache.cached_len(keys, reusable))):
            return False
        if (lease := self.cache.admit(keys, reusable, beside_others=bool(sizes))) is None:
            return False
        self._waiting.remove(request.id, admitted=True)
        self._running[request.id] = sequence
        sequence.lease, sequence.computed = lease, lease.cached_len
        sequence.had_hit |= lease.cached_len > 0
        if sequence.cached_len is None:
            sequence.cached_len, sequence.admitted_at = lease.cached_len, time.monotonic()
            self._counts.prefix_queried_tokens += len(request.prompt)
            self._counts.prefix_hit_tokens += lease.cached_len
        step.plan.admissions.append(sequence.admission())
        self._take_chunk(sizes, sequence)  # `admit` has made sure of the room, so this preempts nobody
        return True

    def _may_be_passed(self, first: Sequence) -> bool:
        """Until only those that have passed it are in its way. So it loses at most the time that they run."""
        if not first.request.interactive:
            return False
        if not (missing := self.cache.missing_pages(first.keys, first.reusable)):
            return True
        juniors = [each.lease for each in self._running.values() if each.lease and each.seniority > first.seniority]
        return len(juniors) < len(self._running) and sum(map(self.cache.own_pages, juniors)) < missing

    def _take_chunk(self, sizes: StepSizes, sequence: Sequence) -> None:
        if sequence.lease and sizes.room:
            size = self._chunk_size(sequence, min(self.chunks.least_tokens(sequence), sizes.budget))
            if self._take(sizes, sequence, size) and self.chunks.is_long(sequence, sequence.computed):
                sizes.long.append(sequence)

    def _take(self, sizes: StepSizes, sequence: Sequence, size: int) -> bool:
        """Put the sequence in the step, which is not full, unless the sequence is preempted to make room."""
        if not self._reserve(sizes, sequence, size):
            return False
        sizes[sequence] = size
        sizes.budget -= size
        return True

    def _reserve(self, sizes: StepSizes, sequence: Sequence, size: int) -> bool:
        while sequence.lease and not self.cache.reserve(sequence.lease, sequence.computed + size):
            self._preempt(sizes)
        return sequence.lease is not None

    def _grow_long_prompts(self, sizes: StepSizes) -> None:
        """Into the rest of the budget, if nobody would feel it. Otherwise, short prompts count against each."""
        watched = any(each.request.interactive and each not in sizes.long for each in self._running.values())
        beside = self._token_budget - sizes.budget - sum(sizes[each] for each in sizes.long)
        for sequence in sorted(sizes.long, key=lambda each: each.seniority):
            assert sequence.lease is not None
            most = self.chunks.most_tokens(sequence.computed, beside) if watched else self._token_budget
            size = self._chunk_size(sequence, min(most, sizes[sequence] + sizes.budget))
            if size > sizes[sequence] and self.cache.reserve(sequence.lease, sequence.computed + size):
                sizes.budget -= size - sizes[sequence]
                sizes[sequence] = size

    def _chunk_size(self, sequence: Sequence, most: int) -> int:
        assert sequence.lease is not None
        start = sequence.computed
        return self.cache.next_stop(sequence.lease, start, min(sequence.length, start + most)) - start

    def _preempt(self, sizes: StepSizes) -> None:
        sequence = max(self._running.values(), key=self._waiting.preemption_order)
        del self._running[sequence.request.id]
        sizes.budget += sizes.pop(sequence, 0)
        sizes.long = [each for each in sizes.long if each is not sequence]
        self._release(sequence)
        self._waiting.add(sequence)
        self._counts.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        if sequence.lease is not None:
            self.cache.release(sequence.lease)
            self._waiting.released(sequence)
            sequence.lease = None
        if self.held.pop(sequence.request.id, None):  # its logits go with the slot
            sequence.held, sequence.pending = False, 0
