"""What the engine core needs of the devices, however many there are."""

import gc
import re
from typing import Protocol

import torch

from latentserve.options import EngineOptions
from latentserve.parallel.place import ALONE, Place
from latentserve.protocol.control import ExecutorSpec
from latentserve.protocol.step import Masks, Plan, StepResult
from latentserve.runner.startup.start import start_runner


class Pending(Protocol):
    def wait(self) -> StepResult: ...


class Executor(Protocol):
    """Steps run in the order given. Each is a `forward` and then a `sample`, and neither waits for the result."""

    spec: ExecutorSpec

    def forward(self, plan: Plan) -> None: ...

    def sample(self, masks: Masks) -> Pending: ...

    def sample_held(self, plan: Plan, masks: Masks) -> Pending:
        """Between two steps: a token for each slot of the plan, from the logits kept when its mask was late."""

    def expert_tokens(self) -> dict[int, list[int]] | None: ...

    def expert_cache_totals(self) -> tuple[int, int]:
        """The experts that steps have needed, and how many were on the GPU. It does not wait, so it may lag."""

    def check(self) -> None:
        """Raises if a rank is lost."""

    def close(self) -> None: ...


class LocalExecutor:
    """One device, in this process."""

    def __init__(self, options: EngineOptions, place: Place = ALONE) -> None:
        self._started = started = start_runner(options, place)
        overlap = started.runner.kernels if options.async_scheduling is None else options.async_scheduling
        # Only the last stage knows a token while it is being sampled, so a pipeline overlaps different sequences.
        overlap &= options.pipeline_parallel_size == 1
        capacity, symmetric_bytes = started.runner.capacity, place.tensor.symmetric_bytes
        self.spec = ExecutorSpec(started.info, capacity, started.token_budget, overlap, symmetric_bytes)

    def forward(self, plan: Plan) -> None:
        self._started.runner.forward(plan)

    def sample(self, masks: Masks) -> Pending:
        return self._started.runner.sample(masks)

    def sample_held(self, plan: Plan, masks: Masks) -> Pending:
        return self._started.runner.sample_held(plan, masks)

    def expert_tokens(self) -> dict[int, list[int]] | None:
        counters = self._started.expert_counters
        return {int(re.findall(r"\d+", name)[0]): counter.tolist() for name, counter in counters.items()} or None

    def expert_cache_totals(self) -> tuple[int, int]:
        totals = [pool.totals() for pool in self._started.expert_pools]
        return sum(queries for queries, _ in totals), sum(hits for _, hits in totals)

    def check(self) -> None:
        """There is no other process to lose."""

    def adopt_thread(self) -> None:
        """Call this in any other thread that waits for results: left on GPU 0, it would take memory there."""
        if self.spec.info.device == "cuda":
            torch.cuda.set_device(self._started.runner.device)

    def close(self) -> None:
        del self._started
        if self.spec.info.device == "cuda":
            torch.cuda.synchronize()
            gc.collect()
            torch.cuda.empty_cache()
