"""The step loop, over token ids."""

import time
from collections.abc import Sequence
from dataclasses import replace

from latentserve.engine.executor import Executor, LocalExecutor
from latentserve.engine.grammars import Grammars
from latentserve.engine.masks import MaskWorkers
from latentserve.engine.replica import Replica
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.protocol.control import EngineStats
from latentserve.protocol.request import CoreRequest, Update
from latentserve.protocol.step import Plan
from latentserve.scheduler.scheduler import Step

# A cached prefix may draw a request to a replica that has this many more than the emptiest, or a quarter more.
# Without a limit, one system prompt would send every request to the replica that saw it first.
PREFIX_PULL = 4
_IDLE_SECONDS = 0.0005  # between looks for a grammar or a mask, when there is nothing else to do


def start_core(options: EngineOptions) -> "EngineCore":
    if Layout.of(options).ranks == 1:
        return EngineCore([LocalExecutor(options)], options)
    from latentserve.engine.workers.cluster import start_replicas  # the channels, which one rank does without

    return EngineCore(start_replicas(options), options)


class EngineCore:
    """Single-threaded. It trusts its requests: the front end has checked them.

    A server reaches any public method by its name, through `EngineProcess.call`.
    """

    def __init__(self, executors: Sequence[Executor], options: EngineOptions) -> None:
        self.executor = executors[0]  # all are alike
        info, count = self.executor.spec.info, len(executors)
        self.info = replace(info, cache_tokens=info.cache_tokens * count, weight_bytes=info.weight_bytes * count)
        self._grammars, self._masks = Grammars(self.info, options), MaskWorkers(info.vocab_size)
        self.replicas = [Replica(executor, self._masks, options) for executor in executors]
        self._exchanges_tokens = Layout.of(options).exchanges_tokens
        self._counts_experts = options.enable_expert_metrics
        self._offloads_experts = bool(options.cpu_offload_gb)

    @property
    def has_work(self) -> bool:
        return any(replica.in_flight or replica.load for replica in self.replicas) or bool(self._grammars.compiling)

    def add(self, request: CoreRequest) -> None:
        if request.grammar is None:
            self._route(request)
        else:
            self._grammars.add(request)

    def abort(self, id: int) -> None:
        self._grammars.remove(id)
        self._masks.remove(id)
        for replica in self.replicas:
            replica.scheduler.remove(id)

    def step(self) -> list[Update]:
        """Launch every replica's next step, and only then read the oldest, so that no device waits for the host."""
        updates = self._admit_compiled() if self._grammars.compiling else []
        steps = {replica: replica.schedule() for replica in self.replicas}
        self._forward(steps)
        for replica, step in steps.items():
            if step:
                updates += replica.sample(step)
        for replica, step in steps.items():
            updates += replica.finish(keep=replica.depth - 1 if step else max(0, len(replica.in_flight) - 1))
        if not (updates or any(steps.values()) or any(replica.in_flight for replica in self.replicas)):
            time.sleep(_IDLE_SECONDS)
        return updates

    def stats(self) -> EngineStats:
        """Raises if a rank is lost, which is how an idle engine learns of it."""
        self.executor.check()
        parts = [replica.scheduler.stats() for replica in self.replicas]
        for part, replica in zip(parts, self.replicas, strict=True):
            part.expert_tokens = replica.executor.expert_tokens() if self._counts_experts else None
            if self._offloads_experts:
                part.expert_cache_queries, part.expert_cache_hits = replica.executor.expert_cache_totals()
        total = EngineStats.total(parts)
        total.waiting += len(self._grammars.compiling)
        return total

    def reset_prefix_cache(self) -> None:
        for replica in self.replicas:
            replica.scheduler.cache.reset_prefix_cache()

    def prepare_grammars(self) -> None:
        self._grammars.warm_up()

    def close(self) -> None:
        self._grammars.close()
        self._masks.close()
        for replica in self.replicas:
            replica.in_flight.clear()
            replica.executor.close()

    def _admit_compiled(self) -> list[Update]:
        """Returns the errors of the grammars that did not compile."""
        ready, failed = self._grammars.collect()
        for request, matcher in ready:
            self._masks.add(request, matcher)
            self._route(request)
        return failed

    def _route(self, request: CoreRequest) -> None:
        least = min(replica.load for replica in self.replicas)
        near = [replica for replica in self.replicas if replica.load <= least + max(PREFIX_PULL, least // 4)]
        if len(near) > 1:  # looking for a prefix hashes the prompt
            near.sort(key=lambda replica: (-replica.scheduler.cached_tokens(request), replica.load))
        near[0].scheduler.add(request)

    def _forward(self, steps: dict[Replica, Step | None]) -> None:
        if self._exchanges_tokens and any(steps.values()):
            # Even an idle replica runs, for the others' tokens need its experts. All must choose the same graph.
            plans = [step.plan if step else Plan([]) for step in steps.values()]
            tokens = [plan.tokens for plan in plans]
            only_decodes = sum(tokens) == sum(len(plan.work) for plan in plans)  # spares a walk over all the work
            prefill = not only_decodes and any(plan.has_prefill for plan in plans)
            for replica, plan in zip(steps, plans, strict=True):
                replica.executor.forward(replace(plan, peer_tokens=tokens, peer_has_prefill=prefill))
        else:
            for replica, step in steps.items():
                if step:
                    replica.executor.forward(step.plan)
