"""The step loop, over token ids."""

from collections import deque
from typing import Protocol

from latentserve.engine.executor import Executor, LocalExecutor, Pending
from latentserve.engine.grammars import Grammars
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.protocol.control import EngineInfo, EngineStats
from latentserve.protocol.request import CoreRequest, Update
from latentserve.scheduler.scheduler import Scheduler, Step

_IDLE_WAIT_SECONDS = 0.005  # for a grammar, when there is nothing else to do


class Core(Protocol):
    """Single-threaded. It trusts its requests: the front end has checked them."""

    info: EngineInfo

    @property
    def has_work(self) -> bool: ...

    def add(self, request: CoreRequest) -> None: ...

    def abort(self, id: int) -> None: ...

    def step(self) -> list[Update]: ...

    def stats(self) -> EngineStats: ...

    def reset_prefix_cache(self) -> None: ...

    def prepare_grammars(self) -> None:
        """Index the vocabulary now, so that the first grammar stalls nobody."""

    def close(self) -> None: ...


def start_core(options: EngineOptions) -> Core:
    if Layout.of(options).ranks == 1:
        return EngineCore(LocalExecutor(options), options)
    from latentserve.engine.workers.parallel_core import start_parallel_core

    return start_parallel_core(options)


class EngineCore:
    def __init__(self, executor: Executor, options: EngineOptions) -> None:
        self.info = executor.info
        self.executor = executor
        self.scheduler = Scheduler(executor.capacity, executor.token_budget, executor.overlap_scheduling, options)
        self.grammars = Grammars(self.info, options)
        self._in_flight: deque[tuple[Step, Pending]] = deque()
        self._updates: list[Update] = []
        self._counts_experts = options.enable_expert_metrics

    @property
    def has_work(self) -> bool:
        return self.is_busy or bool(self.grammars.compiling)

    @property
    def is_busy(self) -> bool:
        return bool(len(self.scheduler) or self._in_flight)

    @property
    def load(self) -> int:
        return len(self.scheduler) + len(self.grammars.compiling)

    def add(self, request: CoreRequest) -> None:
        (self.scheduler if request.grammar is None else self.grammars).add(request)

    def abort(self, id: int) -> None:
        self.scheduler.remove(id)
        self.grammars.remove(id)

    def step(self) -> list[Update]:
        """Launch the next step, and only then read the oldest, so that the device never waits for the host."""
        if step := self.schedule():
            self.executor.forward(step.plan)
            self.sample(step)
        return self.collect(step)

    def schedule(self, peers_are_busy: bool = False) -> Step | None:
        if self.grammars.compiling:
            self._collect_grammars(0 if peers_are_busy or self.is_busy else _IDLE_WAIT_SECONDS)
        return self.scheduler.schedule()

    def sample(self, step: Step) -> None:
        if self.executor.overlap_scheduling:
            self._finish_oldest()  # the grammars need its tokens before they can mask this step's
        self._in_flight.append((step, self.executor.sample(self.grammars.masks(step))))

    def collect(self, launched: Step | None) -> list[Update]:
        if launched is None or len(self._in_flight) >= self.executor.depth:
            self._finish_oldest()
        updates, self._updates = self._updates, []
        return updates

    def stats(self) -> EngineStats:
        stats = self.scheduler.stats()
        stats.waiting += len(self.grammars.compiling)
        stats.expert_tokens = self.executor.expert_tokens() if self._counts_experts else None
        return stats

    def reset_prefix_cache(self) -> None:
        self.scheduler.cache.reset_prefix_cache()

    def prepare_grammars(self) -> None:
        self.grammars.warm_up()

    def close(self) -> None:
        self.grammars.close()
        self._in_flight.clear()
        self.executor.close()

    def _collect_grammars(self, patience: float) -> None:
        ready, failed = self.grammars.collect(patience)
        for request in ready:
            self.scheduler.add(request)
        self._updates += failed

    def _finish_oldest(self) -> None:
        if not self._in_flight:
            return
        step, pending = self._in_flight.popleft()
        updates = self.scheduler.finish(step, pending.wait())
        for update in updates:
            self.grammars.advance(update)
            if update.finish_reason:
                self.abort(update.id)
        self._updates += updates
