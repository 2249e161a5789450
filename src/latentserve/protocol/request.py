"""What goes into and comes out of the engine core. Plain data over token ids, so that it can cross processes."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the next token is sampled. Every value is checked and resolved."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all; at most the vocabulary's size
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = 0  # 0 <= seed < 2**63. The noise depends on the seed and the position alone.
    min_tokens: int = 0  # until then, the stop ids cannot be sampled
    stop_ids: tuple[int, ...] = ()  # the request's own, and the model's unless it ignores them
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True, slots=True)
class CoreRequest:
    """One sequence. The prompt is not empty, and prompt and output together fit `max_model_len`."""

    id: int
    prompt: list[int]
    max_tokens: int  # at least 1
    sampling: Sampling = Sampling()
    cache_salt: str | None = None
    grammar: str | None = None  # from `text.grammar`
    priority: int = 0  # the lower, the earlier; the same for a whole group
    group: int | None = None  # for the choices of one request: the id of the first
    interactive: bool = True  # whether someone waits for it. If not, throughput alone counts.

    @property
    def share(self) -> int:
        """Sequences with the same share divide one request's claim on slots and cores.

        Where nobody waits, each has its own: choices then keep their order, and find their prompt still cached.
        """
        return self.group if self.interactive and self.group is not None else self.id


@dataclass(slots=True)
class TokenLogprobs:
    """Log-probabilities at one position, from the model's logits before any penalty or temperature."""

    logprob: float  # of the token that stands there
    rank: int  # of that token; 1 is the likeliest
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class Update:
    """What one step added to one sequence."""

    id: int
    token_ids: list[int]  # a stop id is included
    logprobs: list[TokenLogprobs] | None = None  # one a token
    finish_reason: FinishReason | None = None
    # These three come with a sequence's first update only.
    num_cached_tokens: int | None = None
    admitted_at: float | None = field(default=None, compare=False)  # when it left the queue, by `time.monotonic`
    prompt_logprobs: list[TokenLogprobs] | None = None  # one a prompt token but the first
    error: str | None = None  # with the finish reason "error"
    model_at_fault: bool = False  # for that error. Otherwise the request is, such as by a bad grammar.
