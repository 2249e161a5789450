"""One copy of the model: its scheduler, its devices and its steps in flight."""

import math
import time
from collections import deque

from latentserve.engine.executor import Executor, Pending
from latentserve.engine.masks import Asked, MaskWorkers
from latentserve.options import EngineOptions
from latentserve.protocol.request import Update
from latentserve.protocol.step import LATE, Masks
from latentserve.scheduler.scheduler import Scheduler, Step

# A step waits for its masks for half as long as the last one took, within these seconds. On a GPU that wait costs
# nothing, since the forward pass is running.
LEAST_PATIENCE, MOST_PATIENCE = 0.002, 0.05


class Replica:
    def __init__(self, executor: Executor, masks: MaskWorkers, options: EngineOptions) -> None:
        self.executor, self._masks = executor, masks
        self._overlap = executor.spec.overlap_scheduling
        self.depth = 2 if self._overlap else options.pipeline_parallel_size  # steps in flight that keep it busy
        self.scheduler = Scheduler(executor.spec.capacity, executor.spec.token_budget, self._overlap, options)
        self.in_flight: deque[tuple[Step, Pending]] = deque()
        self._asked: Asked | None = None  # the masks of the step between `schedule` and `sample`
        self._sampled_at = 0.0

    @property
    def load(self) -> int:
        return len(self.scheduler)

    def schedule(self) -> Step | None:
        """Before it, the sequences whose late masks have come get their tokens, from the logits that were kept."""
        if held := self.scheduler.held:
            ready = {id: mask for id in held if (mask := self._masks.late_mask(id))}
            if ready:
                late = self.scheduler.resume(ready)
                masks = {work.slot: mask for work, mask in zip(late.plan.work, ready.values(), strict=True)}
                self.in_flight.append((late, self.executor.sample_held(late.plan, masks)))
        step = self.scheduler.schedule()
        if step and not self._overlap:
            self._asked = self._masks.start(step)
        return step

    def sample(self, step: Step) -> list[Update]:
        """With overlap scheduling, the previous step ends here: the grammars need its tokens to mask this one's."""
        updates = []
        if self._overlap:
            updates = self.finish(keep=0)
            self._asked = self._masks.start(step)
        masks = self._collect_masks(step, self._asked) if self._asked else {}
        self.in_flight.append((step, self.executor.sample(masks)))
        self._sampled_at = time.monotonic()
        return updates

    def finish(self, keep: int) -> list[Update]:
        """Read the oldest steps, until no more than `keep` are in flight."""
        updates = []
        while len(self.in_flight) > keep:
            step, pending = self.in_flight.popleft()
            new = self.scheduler.finish(step, pending.wait())
            for id in self._masks.advance(new):
                self.scheduler.remove(id)
            updates += new
        return updates

    def _collect_masks(self, step: Step, asked: Asked) -> Masks:
        """Where nobody watches, none is late, so that a run's batches do not depend on timing."""
        patience = min(max((time.monotonic() - self._sampled_at) / 2, LEAST_PATIENCE), MOST_PATIENCE)
        watched = any(sequence.request.interactive for sequence in step.sequences)
        masks = self._masks.collect(asked, patience if watched else math.inf)
        if late := {slot for slot, mask in masks.items() if mask == LATE}:
            self.scheduler.hold(step, late)
        return masks
