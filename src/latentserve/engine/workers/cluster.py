"""The driver's hold on all ranks. It takes part in no collective, so it can always tell when a rank is lost."""

import logging
import socket
import subprocess
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from latentserve.engine.workers.channel import TICK_SECONDS, Channel
from latentserve.engine.workers.nodes import OtherNodes, listen
from latentserve.engine.workers.rank import SILENCE_SECONDS, local_ranks, start_rank, store_host
from latentserve.engine.workers.supervisor import Supervisor, Worker
from latentserve.errors import ConfigError, EngineError, LatentserveError
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.protocol.control import ExecutorSpec
from latentserve.protocol.messages import Call, Report
from latentserve.protocol.step import Masks, Plan, StepResult
from latentserve.runner.startup.footprint import check_layout
from latentserve.runner.startup.memory import GIB

log = logging.getLogger(__name__)

STEP_SECONDS = 300  # a step that takes longer has hung, even if every rank still sends heartbeats
_STARTING_PATIENCE = 15  # times the usual silence: loading a library from a slow disk holds the heartbeat back
_BLAME_SECONDS = 0.5  # when a rank dies, its neighbours crash too, and its death is the cause to report


def start_replicas(options: EngineOptions) -> list["ReplicaExecutor"]:
    if options.node_rank:
        raise ConfigError("Only node 0 takes requests. On this one, run `latentserve serve` with the same options.")
    layout = Layout.of(options)
    cluster = Cluster(replace(options, model=str(check_layout(options, layout))))  # or each rank would ask the hub
    ranks = cluster.start()
    info = ranks[0].info
    log.info(
        "%s in %s on %d %s ranks: up to %.2f GiB of weights each; a cache of %d tokens for up to %d sequences.",
        *(info.model_type, info.dtype, layout.ranks, info.device, max(rank.info.weight_bytes for rank in ranks) / GIB),
        *(info.cache_tokens * layout.data, ranks[0].capacity.slots * layout.data),
    )
    if size := ranks[0].symmetric_bytes:
        log.info("All-reduces of up to %d KiB use symmetric memory, which beat NCCL in a trial.", size // 1024)
    return [ReplicaExecutor(cluster, layout, replica, ranks) for replica in range(layout.data)]


class Cluster:
    def __init__(self, options: EngineOptions) -> None:
        self._options, self._nodes = options, OtherNodes(options)
        self._closed = EngineError("The engine has been closed.")
        self.ranks = Supervisor(self._explain, lambda why: self._nodes.dismiss(None if why is self._closed else why))

    def start(self) -> list[ExecutorSpec]:
        try:
            with listen(store_host(self._options), 0) as store:
                port = store.getsockname()[1]
                self._nodes.admit(self.ranks.workers, port)
                for rank in local_ranks(self._options, 0):
                    ours, theirs = socket.socketpair()
                    process = start_rank(self._options, rank, theirs, port, None if rank else store.fileno())
                    self.ranks.workers[rank] = Worker(Channel(ours), process)
            self.ranks.patience = SILENCE_SECONDS * _STARTING_PATIENCE
            started = [reply.result() for reply in self.ranks.watch(ExecutorSpec)]
        except BaseException as why:
            self.ranks.end(why if isinstance(why, LatentserveError) else EngineError("Node 0 stopped while starting."))
            raise
        self.ranks.patience = SILENCE_SECONDS
        return started

    def close(self) -> None:
        self.ranks.end(self._closed)

    def _explain(self, rank: int, report: Report | None, silence: float) -> LatentserveError:
        node = rank // len(local_ranks(self._options, 0))
        name = f"Rank {rank}" + (f" on node {node}" if self._options.nnodes > 1 else "")
        if report is None:
            what = f"has been silent for {silence:g} s" if silence else self._death(rank)
            return EngineError(f"{name} {what}, so all ranks were ended. Check its machine and start again.")
        if report.traceback is None:
            return ConfigError(report.failure)
        time.sleep(_BLAME_SECONDS)
        if self.ranks.failure is None:
            log.error("%s failed:\n%s", name, report.traceback)
        return EngineError(f"{name} failed: {report.traceback.strip().splitlines()[-1]}")

    def _death(self, rank: int) -> str:
        if (process := self.ranks.workers[rank].process) is None:
            return "has died or lost its connection"
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(_BLAME_SECONDS / 2)
            return "was killed (most often for lack of memory)" if status == -9 else f"ended with status {status}"
        return "has died"


@dataclass
class PendingReply:
    ranks: Supervisor
    reply: Future[Any]

    def wait(self) -> Any:
        for _ in range(int(STEP_SECONDS / TICK_SECONDS)):
            with suppress(TimeoutError):
                return self.reply.result(TICK_SECONDS)
        hung = f"A step has not ended after {STEP_SECONDS} s, so a rank has hung. Check the GPUs and their links."
        self.ranks.end(EngineError(hung))
        return self.reply.result()


class ReplicaExecutor:
    """Every rank gets every plan. All shards of the last stage sample the same tokens, and the first reports them."""

    def __init__(self, cluster: Cluster, layout: Layout, replica: int, ranks: list[ExecutorSpec]) -> None:
        self._ranks, self.check, self.close = cluster.ranks, cluster.ranks.check, cluster.close
        shards = range(layout.tensor)
        self._stages = [[layout.rank(stage, replica, shard) for shard in shards] for stage in range(layout.pipeline)]
        self._earlier, self._last = [rank for stage in self._stages[:-1] for rank in stage], self._stages[-1]
        shares = [ranks[rank].info for rank in self._earlier + self._last]
        info = replace(
            ranks[0].info,
            weight_bytes=sum(share.weight_bytes for share in shares),
            cache_bytes_per_token=sum(share.cache_bytes_per_token for share in shares),
        )
        self.spec = replace(ranks[0], info=info)
        self._cache_totals: tuple[int, int] = 0, 0
        self._asked: list[Future[Any]] = []

    def forward(self, plan: Plan) -> None:
        """Ranks with nothing to sample end their step at once: earlier stages, and all if the plan has no work."""
        forward, end = Call.of("forward", plan), Call.of("sample", {})
        self._ranks.send(self._earlier, forward, end)
        self._ranks.send(self._last, *([forward] if plan.work else [forward, end]))

    def sample(self, masks: Masks) -> PendingReply:
        return self._on_last_stage("sample", masks)

    def sample_held(self, plan: Plan, masks: Masks) -> PendingReply:
        return self._on_last_stage("sample_held", plan, masks)

    def _on_last_stage(self, name: str, *args: Any) -> PendingReply:
        reply = self._ranks.call(self._last[0], name, *args, returns=StepResult)
        self._ranks.send(self._last[1:], Call.of(name, *args))
        return PendingReply(self._ranks, reply)

    def expert_cache_totals(self) -> tuple[int, int]:
        """The answers to an earlier question: a rank replies only after the steps that it was sent before."""
        if all(reply.done() for reply in self._asked):
            totals = [reply.result() for reply in self._asked]
            self._cache_totals = sum(queries for queries, _ in totals), sum(hits for _, hits in totals)
            self._asked = [self._ranks.call(rank, "expert_cache_totals") for rank in self._earlier + self._last]
        return self._cache_totals

    def expert_tokens(self) -> dict[int, list[int]] | None:
        """Tokens are counted where they are routed, so each stage's first shard knows of all."""
        replies = [PendingReply(self._ranks, self._ranks.call(stage[0], "expert_tokens")) for stage in self._stages]
        return {layer: counts for reply in replies for layer, counts in (reply.wait() or {}).items()} or None
