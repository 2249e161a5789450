"""What a runner is told to do in one step, and what it answers. Plain data."""

from dataclasses import dataclass, field

from latentserve.cache.manager import CacheOrders
from latentserve.messages import Sampling, TokenScores

LAST_DRAWN = -1  # stands for the token that the previous step drew in this slot, which the host has not yet read


@dataclass(slots=True)
class Admission:
    """A sequence takes over a slot."""

    slot: int
    sampling: Sampling
    prompt_length: int
    tokens: list[int]  # all so far, for the penalties; empty if it has none


@dataclass(slots=True)
class Work:
    """One sequence's tokens in a step."""

    slot: int
    start: int
    token_ids: list[int]
    draws: bool  # whether a new token follows the last of them
    targets: list[int] | None = None  # prompt tokens to score, the first of them at position start + 1


@dataclass(slots=True)
class Plan:
    work: list[Work]
    admissions: list[Admission] = field(default_factory=list)
    orders: CacheOrders = field(default_factory=CacheOrders)


@dataclass(slots=True)
class StepResult:
    """Each dictionary is keyed by slot."""

    token_ids: dict[int, list[int]] = field(default_factory=dict)
    scores: dict[int, list[TokenScores]] = field(default_factory=dict)
    prompt_scores: dict[int, list[TokenScores]] = field(default_factory=dict)
