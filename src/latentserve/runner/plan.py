"""What a runner is told to do in one step, and what it answers. Plain data."""

from dataclasses import dataclass, field

from latentserve.cache.manager import CacheOrders
from latentserve.messages import Sampling, TokenScores
from latentserve.ops.batch import SHORT_SPAN

# Stands for the token that the previous step drew in this slot, which the host has not yet read. `LAST_DRAWN - n`
# stands for the n-th draft that the step proposed after it.
LAST_DRAWN = -1
MOST_VERIFIED = 256  # drafts never take the rows that a step draws from past this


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
    start: int  # if the previous step is still verifying drafts, as if it accepted them all
    token_ids: list[int]
    draws: bool  # whether a new token follows the last of them
    targets: list[int] | None = None  # prompt tokens to score, the first of them at position start + 1
    drafts: int = 0  # how many of the last tokens are guesses
    proposals: int = 0  # how many drafts the drafter is to make for the next step
    following: int = 0  # the next token, if none is drawn; only a drafter needs it


@dataclass(slots=True)
class Plan:
    work: list[Work]
    admissions: list[Admission] = field(default_factory=list)
    orders: CacheOrders = field(default_factory=CacheOrders)
    peer_tokens: int = 0  # the most tokens in the step of any replica that must choose the same graph

    @property
    def tokens(self) -> int:
        return sum(len(each.token_ids) for each in self.work)

    @property
    def has_long_span(self) -> bool:
        return any(len(each.token_ids) > SHORT_SPAN for each in self.work)


@dataclass(slots=True)
class StepResult:
    """Each dictionary is keyed by slot."""

    token_ids: dict[int, list[int]] = field(default_factory=dict)
    scores: dict[int, list[TokenScores]] = field(default_factory=dict)
    prompt_scores: dict[int, list[TokenScores]] = field(default_factory=dict)
    drafts: dict[int, list[int]] = field(default_factory=dict)
