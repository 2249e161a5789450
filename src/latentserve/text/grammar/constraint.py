"""What the engine is told about the tokens that a sequence may sample."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from latentserve.text.tokenizer.markers import THINK


class ThinkingBudget(NamedTuple):
    tokens: int  # of reasoning, after which it is closed
    is_open: bool  # by the prompt. If not, the model may open it at the start of its output
    closing: Sequence[int]  # the tokens of `</think>`
    ends: Sequence[str]  # with which the model itself ends its reasoning
    opening: str = THINK
    element_ids: Sequence[int] = ()  # as in `ReplyShape`


@dataclass(frozen=True)
class Constraint:
    """It travels as one string, and equal strings can share one compilation."""

    grammar: str | None = None  # llguidance's JSON
    # The grammar without its long length limits. A lexer that counts is in a new state at every token, so none of its
    # masks is cached. Far from the limit this one gives the same masks, from its cache.
    relaxed: str | None = None
    # A user's own rules may be ambiguous, and a mask then takes seconds. Copies of a compiled grammar share a lock,
    # which such a mask would hold, so each sequence compiles these for itself.
    may_be_slow: bool = False
    thinking_budget: ThinkingBudget | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[Sequence[int]] = ()  # no sequence's last token may follow its others

    def encode(self) -> str | None:
        """None if every token is allowed."""
        return None if self == Constraint() else json.dumps(vars(self))

    @staticmethod
    def decode(text: str) -> "Constraint":
        fields = json.loads(text)
        budget = fields.pop("thinking_budget", None)
        return Constraint(**fields, thinking_budget=budget and ThinkingBudget(*budget))
