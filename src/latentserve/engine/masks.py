"""The masks of constrained sequences, computed beside the forward pass. llguidance works without the GIL.

A request's masks are computed one after another, so a slow grammar takes one core however many choices it has.
Waking a thread costs more than most masks, so a few threads share a step's requests, and more join if those stall.
"""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from latentserve.protocol.request import CoreRequest, Update
from latentserve.protocol.step import LATE, Masks
from latentserve.scheduler.scheduler import Step

if TYPE_CHECKING:
    from latentserve.text.grammar.matcher import Matcher

log = logging.getLogger(__name__)

# A request's budget of processor time: so much for each mask, and a reserve for the dearer ones, which refills.
SECONDS_PER_MASK, RESERVE_SECONDS = 0.1, 2.0
_WAIT_PER_MASK = 0.0002  # seconds that a step waits for each of its masks, beyond its patience
_SLOW_SECONDS = 0.001  # after such a mask a request has a thread to itself, and after such a stall another joins
_REQUESTS_PER_THREAD = 64
_MOST_THREADS = 1024  # they are made as needed


@dataclass(slots=True)
class _Job:
    follower: "_Follower"
    drafts: list[int]
    masks: bytes = LATE


@dataclass(eq=False)
class _Lane:
    """One request's jobs and budget."""

    jobs: deque[_Job] = field(default_factory=deque)
    lock: threading.Lock = field(default_factory=threading.Lock)
    sequences: int = 0
    reserve: float = RESERVE_SECONDS
    last_seconds: float = 0.0  # that its latest job took

    def work(self) -> None:
        """If another thread is at it, that one takes the new jobs too."""
        while self.jobs and self.lock.acquire(blocking=False):
            while self.jobs:
                job, begun = self.jobs.popleft(), time.thread_time()
                if job is job.follower.job:  # otherwise its sequence has ended, or asked again
                    masks = job.follower.masks_along(job.drafts)
                    self._charge(time.thread_time() - begun, 1 + len(job.drafts))
                    job.masks = masks
            self.lock.release()

    def _charge(self, seconds: float, masks: int) -> None:
        self.last_seconds = seconds
        if self.reserve >= 0:  # once overdrawn, it stays so
            self.reserve = min(RESERVE_SECONDS, self.reserve + masks * SECONDS_PER_MASK - seconds)


class _Follower:
    """One sequence's matcher. It belongs to the lane until its job has the masks, and then to the step loop."""

    def __init__(self, compiled: "Matcher", words: int, group: int, lane: _Lane) -> None:
        self.group, self.lane, self._words = group, lane, words
        self.job: _Job | None = None
        self._compiled = self._matcher = compiled  # which is shared, and so copied at the first mask
        self._error: str | None = None

    def masks_along(self, drafts: list[int]) -> bytes:
        """The mask now, and after each draft. One that the grammar refuses is never sampled, so later rows are moot."""
        masks, taken = np.full((1 + len(drafts), self._words), -1, np.int32), 0
        try:
            if self._matcher is self._compiled:
                self._matcher = self._compiled.copy()
            self._matcher.fill_mask(masks[0])
            while taken < len(drafts) and self._matcher.accept(drafts[taken]):
                taken += 1
                self._matcher.fill_mask(masks[taken])
            self._matcher.rollback(taken)
        except Exception:  # nobody would see it on this thread, and the sequence would wait for ever
            log.exception("A mask could not be computed.")
            self._error = "The grammar could not be enforced. The engine's log has the details."
        return masks.tobytes()

    def follow(self, update: Update) -> None:
        """If the grammar cannot follow the new tokens, the update becomes an error."""
        matcher, error = self._matcher, None
        if self._error:
            update.token_ids, update.finish_reason, update.error = [], "error", self._error
            return
        filler = matcher.ends_with_filler
        followed = update.token_ids[:-1] if update.finish_reason and not filler else update.token_ids
        for count, token in enumerate(followed, 0 if filler else 1):
            # A finished grammar is reached only if the request ignores the model's stop ids, or there are none.
            if not matcher.finished:
                if matcher.accept(token):
                    continue
                error = "The grammar could not be followed. Simplify it."
            update.token_ids = update.token_ids[:count]
            update.logprobs = update.logprobs and update.logprobs[:count]
            update.finish_reason = "stop"
            break
        if self.lane.reserve < 0:
            error = (
                f"The grammar is too slow to enforce: a request's masks may take {SECONDS_PER_MASK:g} s a token, "
                f"and {RESERVE_SECONDS:g} s more. Simplify it, or make it less ambiguous."
            )
        # After an error the matcher allows only stop ids, which must not pass for a clean end.
        if error := matcher.error or error:
            update.finish_reason, update.error = "error", error
            self._compiled.spoiled = True


def _work_through(lanes: deque[_Lane]) -> None:
    with suppress(IndexError):
        while True:
            lanes.popleft().work()


class Asked(NamedTuple):
    """One step's masks, under way."""

    jobs: dict[int, _Job]  # by slot
    unclaimed: deque[_Lane]  # that no thread has begun
    tasks: dict[Future[None], float]  # with the seconds that a mask of theirs is expected to take


class MaskWorkers:
    def __init__(self, vocab_size: int) -> None:
        self._words = -(-vocab_size // 32)
        self._followers: dict[int, _Follower] = {}
        self._lanes: dict[int, _Lane] = {}  # by group
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "mask")

    def add(self, request: CoreRequest, compiled: "Matcher") -> None:
        lane = self._lanes.setdefault(request.share, _Lane())
        lane.sequences += 1
        self._followers[request.id] = _Follower(compiled, self._words, request.share, lane)

    def remove(self, id: int) -> None:
        if follower := self._followers.pop(id, None):
            follower.job = None
            follower.lane.sequences -= 1
            if not follower.lane.sequences:
                del self._lanes[follower.group]

    def start(self, step: Step) -> Asked | None:
        """Call once the tokens before the step's are known."""
        jobs = {}
        for work, sequence in zip(step.plan.work, step.sequences, strict=True) if self._followers else ():
            if work.samples and not sequence.finished and (follower := self._followers.get(sequence.request.id)):
                jobs[work.slot] = follower.job = _Job(follower, sequence.drafts_in(work))
                follower.lane.jobs.append(follower.job)
        if not jobs:
            return None
        asked = Asked(jobs, deque(), {})
        for lane in dict.fromkeys(job.follower.lane for job in jobs.values()):
            if lane.last_seconds > _SLOW_SECONDS:
                asked.tasks[self._pool.submit(lane.work)] = lane.last_seconds
            else:
                asked.unclaimed.append(lane)
        self._add_threads(asked, -(-len(asked.unclaimed) // _REQUESTS_PER_THREAD))
        return asked

    def collect(self, asked: Asked, patience: float) -> Masks:
        """Waits about `patience` seconds, but not for a request whose last mask took longer."""
        deadline = time.monotonic() + patience + _WAIT_PER_MASK * len(asked.jobs)
        while time.monotonic() < deadline:
            unclaimed = len(asked.unclaimed)
            if not wait([task for task, seconds in asked.tasks.items() if seconds <= patience], _SLOW_SECONDS).not_done:
                break
            self._add_threads(asked, 0 < unclaimed == len(asked.unclaimed))
        self._add_threads(asked, len(asked.unclaimed))
        return {slot: job.masks for slot, job in asked.jobs.items()}

    def late_mask(self, id: int) -> bytes:
        """Without the rows for drafts. `LATE` while it is still being computed."""
        job = self._followers[id].job
        return job.masks[: 4 * self._words] if job else LATE

    def advance(self, updates: list[Update]) -> list[int]:
        """Move the grammars past the new tokens. Returns the ids of the requests with a grammar that have ended."""
        ended = []
        for update in updates if self._followers else ():
            if follower := self._followers.get(update.id):
                if update.finish_reason != "error":
                    follower.follow(update)
                if update.finish_reason:
                    self.remove(update.id)
                    ended.append(update.id)
        return ended

    def close(self) -> None:
        for id in list(self._followers):
            self.remove(id)
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _add_threads(self, asked: Asked, count: int) -> None:
        for _ in range(count):
            asked.tasks[self._pool.submit(_work_through, asked.unclaimed)] = 0.0
