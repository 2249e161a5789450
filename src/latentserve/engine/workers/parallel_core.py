"""The engine on several ranks: an `EngineCore` for each data-parallel replica, and the routing of requests to them."""

import logging
from dataclasses import fields, replace
from typing import Any

from latentserve.engine.core import EngineCore
from latentserve.engine.workers.cluster import Cluster
from latentserve.engine.workers.replica import ReplicaExecutor
from latentserve.errors import ConfigError, EngineError, LatentserveError
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.protocol.control import EngineStats
from latentserve.protocol.request import CoreRequest, Update
from latentserve.protocol.step import Plan
from latentserve.runner.startup.footprint import check_layout
from latentserve.runner.startup.memory import GIB

log = logging.getLogger(__name__)

# A cached prefix may draw a request to a replica that has this many more than the emptiest, or a quarter more.
# Without a limit, one system prompt would send every request to the replica that saw it first.
PREFIX_PULL = 4


def start_parallel_core(options: EngineOptions) -> "ParallelCore":
    if options.node_rank:
        raise ConfigError("Only node 0 takes requests. On this one, run `latentserve serve` with the same options.")
    layout = Layout.of(options)
    folder = check_layout(options, layout)
    cluster = Cluster(replace(options, model=str(folder)))  # or each rank would ask the hub again
    try:
        readies = cluster.start()
        executors = [ReplicaExecutor(cluster, layout, replica, readies) for replica in range(layout.data)]
        core = ParallelCore(cluster, layout, [EngineCore(executor, options) for executor in executors])
    except BaseException as error:
        cluster.end(error if isinstance(error, LatentserveError) else EngineError("Node 0 stopped while starting."))
        raise
    log.info(
        "%s in %s on %d %s ranks: up to %.2f GiB of weights each; a cache of %d tokens for up to %d sequences.",
        *(core.info.model_type, core.info.dtype, layout.ranks, core.info.device),
        max(ready.info.weight_bytes for ready in readies) / GIB,
        *(core.info.cache_tokens, readies[0].capacity.slots * layout.data),
    )
    return core


class ParallelCore:
    """The replicas step together: each is given its plan before any is waited for."""

    def __init__(self, cluster: Cluster, layout: Layout, replicas: list[EngineCore]) -> None:
        self.replicas = replicas
        self._cluster, self._layout = cluster, layout
        for replica in replicas[1:]:
            replica.grammars.share_vocabulary(replicas[0].grammars)
        self.info = replace(
            replicas[0].info,
            cache_tokens=sum(replica.info.cache_tokens for replica in replicas),
            weight_bytes=sum(replica.info.weight_bytes for replica in replicas),
        )

    @property
    def has_work(self) -> bool:
        return any(replica.has_work for replica in self.replicas)

    def add(self, request: CoreRequest) -> None:
        self._route(request).add(request)

    def abort(self, id: int) -> None:
        for replica in self.replicas:
            replica.abort(id)

    def step(self) -> list[Update]:
        busy = any(replica.is_busy for replica in self.replicas)
        steps = [replica.schedule(busy) for replica in self.replicas]
        plans = [step and step.plan for step in steps]
        if self._layout.exchanges_tokens and any(plans):
            most = max(plan.tokens for plan in plans if plan)
            prefill = any(plan.has_prefill for plan in plans if plan)
            plans = [replace(plan or Plan([]), peer_tokens=most, peer_has_prefill=prefill) for plan in plans]
        for replica, plan in zip(self.replicas, plans, strict=True):
            if plan:
                replica.executor.forward(plan)
        for replica, step in zip(self.replicas, steps, strict=True):
            if step:
                replica.sample(step)
        return [update for replica, step in zip(self.replicas, steps, strict=True) for update in replica.collect(step)]

    def stats(self) -> EngineStats:
        self._cluster.check()
        return _total([replica.stats() for replica in self.replicas])

    def reset_prefix_cache(self) -> None:
        for replica in self.replicas:
            replica.reset_prefix_cache()

    def prepare_grammars(self) -> None:
        self.replicas[0].prepare_grammars()

    def close(self) -> None:
        for replica in self.replicas:
            replica.close()

    def _route(self, request: CoreRequest) -> EngineCore:
        least = min(replica.load for replica in self.replicas)
        near = [replica for replica in self.replicas if replica.load <= least + max(PREFIX_PULL, least // 4)]
        if len(near) == 1:
            return near[0]
        return min(near, key=lambda replica: (-replica.scheduler.cached_tokens(request), replica.load))


def _total(parts: list[EngineStats]) -> EngineStats:
    numbers = [field.name for field in fields(EngineStats) if field.name != "expert_tokens"]
    sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in numbers}
    total = EngineStats(**sums)
    total.cache_usage /= len(parts)
    if counted := [part.expert_tokens for part in parts if part.expert_tokens]:
        total.expert_tokens = {
            layer: [sum(counts) for counts in zip(*(each[layer] for each in counted), strict=True)]
            for layer in counted[0]
        }
    return total
