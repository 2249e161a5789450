"""One replica's ranks, as the engine core sees them."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from latentserve.engine.workers.cluster import Cluster
from latentserve.engine.workers.messages import Order, Ready, Reply
from latentserve.parallel.layout import Layout
from latentserve.protocol.step import Masks, Plan, StepResult


@dataclass
class RemoteResult:
    cluster: Cluster
    answer: Future[Reply]

    def wait(self) -> StepResult:
        result = self.cluster.wait(self.answer).result
        assert result is not None
        return result


class ReplicaExecutor:
    """Every rank gets every plan. All shards of the last stage draw the same tokens, and the first reports them."""

    def __init__(self, cluster: Cluster, layout: Layout, replica: int, readies: Sequence[Ready]) -> None:
        self._cluster = cluster
        shards = range(layout.tensor)
        self._stages = [[layout.rank(stage, replica, shard) for shard in shards] for stage in range(layout.pipeline)]
        self._earlier, self._last = [rank for stage in self._stages[:-1] for rank in stage], self._stages[-1]
        own = [readies[rank] for rank in self._earlier + self._last]
        self.info = replace(
            readies[0].info,
            weight_bytes=sum(ready.info.weight_bytes for ready in own),
            cache_bytes_per_token=sum(ready.info.cache_bytes_per_token for ready in own),
        )
        self.capacity, self.token_budget = own[0].capacity, own[0].token_budget
        # Only the last stage knows a token while it is being drawn, so a pipeline overlaps different sequences instead.
        self.overlap_scheduling = own[0].overlap_scheduling and layout.pipeline == 1
        self.depth = 2 if self.overlap_scheduling else layout.pipeline

    def forward(self, plan: Plan) -> None:
        """A plan without work only serves the other replicas' tokens, and no `sample` follows it."""
        if self._earlier:
            self._cluster.send(self._earlier, Order(plan))
        self._cluster.send(self._last, Order(plan, samples=bool(plan.work)))

    def sample(self, masks: Masks) -> RemoteResult:
        result = RemoteResult(self._cluster, self._cluster.expect(self._last[0]))
        self._cluster.send(self._last[:1], Order(masks=masks, replies=True))
        self._cluster.send(self._last[1:], Order(masks=masks))
        return result

    def expert_tokens(self) -> dict[int, list[int]] | None:
        """Tokens are counted where they are routed, so each stage's first shard knows of all."""
        ranks = [stage[0] for stage in self._stages]
        answers = [self._cluster.expect(rank) for rank in ranks]
        self._cluster.send(ranks, Order(count_experts=True))
        stages = [self._cluster.wait(answer).expert_tokens or {} for answer in answers]
        return {layer: counts for stage in stages for layer, counts in stage.items()} or None

    def close(self) -> None:
        self._cluster.end()
