"""What the engine core needs of the devices, however many there are."""

import gc
import re
from typing import Protocol

import torch

from latentserve.options import EngineOptions
from latentserve.parallel.place import ALONE, Place
from latentserve.protocol.control import EngineInfo, RankInfo
from latentserve.protocol.step import Capacity, Masks, Plan, StepResult
from latentserve.runner.startup.start import start_runner


class Pending(Protocol):
    def wait(self) -> StepResult: ...


class Executor(Protocol):
    """Steps run in the order given. Each is a `forward` and then a `sample`, and neither waits for the result."""

    info: EngineInfo
    capacity: Capacity
    token_budget: int
    depth: int  # how many steps should be in flight at once
    overlap_scheduling: bool  # whether a step may take a token that the step before it is still sampling

    def forward(self, plan: Plan) -> None: ...

    def sample(self, masks: Masks) -> Pending: ...

    def expert_tokens(self) -> dict[int, list[int]] | None: ...

    def check(self) -> None:
        """Raises if a rank is lost."""

    def close(self) -> None: ...


class LocalExecutor:
    """One device, in this process."""

    def __init__(self, options: EngineOptions, place: Place = ALONE) -> None:
        self._started = started = start_runner(options, place)
        self.info, self.capacity, self.token_budget = started.info, started.runner.capacity, started.token_budget
        self.overlap_scheduling = (
            started.runner.kernels if options.async_scheduling is None else options.async_scheduling
        )
        self.depth = 2 if self.overlap_scheduling else 1

    def forward(self, plan: Plan) -> None:
        self._started.runner.forward(plan)

    def sample(self, masks: Masks) -> Pending:
        return self._started.runner.sample(masks)

    def expert_tokens(self) -> dict[int, list[int]] | None:
        counters = self._started.expert_counters
        return {int(re.findall(r"\d+", name)[0]): counter.tolist() for name, counter in counters.items()} or None

    def describe(self) -> RankInfo:
        return RankInfo(self.info, self.capacity, self.token_budget, self.overlap_scheduling)

    def check(self) -> None:
        """There is no other process to lose."""

    def adopt_thread(self) -> None:
        """Call this in any other thread that waits for results: left on GPU 0, it would take memory there."""
        if self.info.device == "cuda":
            torch.cuda.set_device(self._started.runner.device)

    def close(self) -> None:
        del self._started
        if self.info.device == "cuda":
            torch.cuda.synchronize()
            gc.collect()
            torch.cuda.empty_cache()
