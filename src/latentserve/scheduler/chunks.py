"""How a step's token budget is divided among prompts."""

from latentserve.scheduler.sequence import Sequence

# The default threshold, or half the budget if that is less. A step of an MoE model reads every expert, which takes as
# long as computing 1000 to 2000 tokens, so much smaller chunks spend most of their time on that.
LONG_PREFILL_TOKENS = 3072
# With this much context, a token's attention costs as much as the rest of it. By their FLOPs that is so at 15k tokens
# for DeepSeek-V2-Lite and V3 alike, at 6k for GLM-4.7-Flash and at 25k for Kimi K2.
ATTENTION_PARITY = 16384


class StepSizes(dict[Sequence, int]):
    """How many tokens each sequence has in the step being planned, and what is left of the step."""

    def __init__(self, budget: int, most_sequences: int) -> None:
        self.budget, self._most_sequences = budget, most_sequences
        self.long: list[Sequence] = []  # the long prompts among them

    @property
    def room(self) -> int:
        """How many more sequences can join."""
        return min(self.budget, self._most_sequences - len(self))


class ChunkPolicy:
    """A prompt is long while what is left of it costs more than `threshold` tokens without context.

    Short prompts go whole and first. A long one is sure of its least chunk, and grows into what they leave.
    """

    def __init__(self, token_budget: int, threshold: int | None) -> None:
        """A threshold of 0 makes no prompt long."""
        default = max(1, min(LONG_PREFILL_TOKENS, token_budget // 2))
        self._threshold = default if threshold is None else min(threshold, token_budget)
        # Each chunk expands its whole context again, which costs as much as attending from 400 more tokens.
        self._least = max(1, self._threshold // 3)
        self.most_long = max(1, token_budget // 2 // self._least)  # so half the budget is there for all else

    def is_long(self, sequence: Sequence, start: int) -> bool:
        limited = self._threshold and sequence.request.interactive
        return bool(limited) and sequence.length - start > self.most_tokens(start)

    def least_tokens(self, sequence: Sequence) -> int:
        return self._least if self.is_long(sequence, sequence.computed) else sequence.length - sequence.computed

    def most_tokens(self, start: int, beside: int = 0) -> int:
        """The chunk from `start` that, with `beside` tokens of others, costs as much as the threshold."""
        return max(self._least, (self._threshold - beside) * ATTENTION_PARITY // (ATTENTION_PARITY + start))
