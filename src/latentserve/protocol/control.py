"""What an engine and its executors say about themselves: fixed facts, and statistics."""

from dataclasses import dataclass, fields

from latentserve.protocol.step import Capacity


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """Facts about a started engine."""

    folder: str  # holds the config and the tokenizer's files
    model_type: str
    vocab_size: int
    max_model_len: int  # a sequence of this length fits an empty cache
    cache_tokens: int
    cache_bytes_per_token: float
    weight_bytes: int
    device: str
    dtype: str
    page_size: int = 1  # tokens


@dataclass(frozen=True, slots=True)
class ExecutorSpec:
    """Facts about a started rank or replica. The sizes in `info` are its own share."""

    info: EngineInfo
    capacity: Capacity
    token_budget: int
    overlap_scheduling: bool  # whether a step may take a token that the step before it is still sampling
    symmetric_bytes: int = 0  # all-reduces of up to this size go over symmetric memory


@dataclass(slots=True)
class EngineStats:
    """Gauges, then counters since the start."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # the share of pages held by sequences; exactly 0 when all are free
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    non_finite: int = 0  # sequences that failed on such logits
    drafts: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    expert_cache_queries: int = 0  # the routed experts that steps needed, where some are in host memory
    expert_cache_hits: int = 0
    expert_tokens: dict[int, list[int]] | None = None  # by layer, then expert; only with `enable_expert_metrics`

    @property
    def prefix_hit_rate(self) -> float:
        return self.prefix_hit_tokens / max(self.prefix_queried_tokens, 1)

    @property
    def expert_cache_hit_rate(self) -> float:
        return self.expert_cache_hits / self.expert_cache_queries if self.expert_cache_queries else 1.0

    @classmethod
    def total(cls, replicas: list["EngineStats"]) -> "EngineStats":
        total = cls()
        for name in (field.name for field in fields(cls) if field.name != "expert_tokens"):
            setattr(total, name, sum(getattr(each, name) for each in replicas))
        total.cache_usage /= len(replicas)
        if counted := [each.expert_tokens for each in replicas if each.expert_tokens]:
            total.expert_tokens = {
                layer: [sum(counts) for counts in zip(*(each[layer] for each in counted), strict=True)]
                for layer in counted[0]
            }
        return total
