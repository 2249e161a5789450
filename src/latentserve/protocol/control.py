"""What the engine core says about itself."""

from dataclasses import dataclass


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


@dataclass(slots=True)
class EngineStats:
    """Gauges, then counters since the start."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # the share of pages held by sequences; exactly 0 when all are free
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    expert_tokens: dict[int, list[int]] | None = None  # by layer, then expert; only with `enable_expert_metrics`
