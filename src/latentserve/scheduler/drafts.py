"""The scheduler's side of speculative decoding: how many drafts each sequence gets, and which.

Drafts get only the token budget and the pages that a planned step leaves over, so they displace nothing. While a step
is in flight its drafts count as accepted, and those that it rejects are rolled back when it finishes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

from latentserve.options import Speculation
from latentserve.protocol.step import LAST_SAMPLED, MOST_VERIFIED, Work
from latentserve.scheduler.kv.manager import KVCacheManager
from latentserve.scheduler.sequence import Sequence


class DraftCost(NamedTuple):
    """What drafts add to a step, as shares of a plain one."""

    once: float
    each: float


# A draft costs the experts that only its token reads, and a pass of its drafter. DSpark makes one pass for all.
DRAFT_COST, DSPARK_COST = DraftCost(0.0, 0.45), DraftCost(0.35, 0.15)
# The counts decay by this share each step, so a sequence that has backed off tries again every twenty steps or so.
DECAY = 0.05
PRIOR_RATE, PRIOR_WEIGHT = 0.75, 1.0  # the acceptance rate assumed at first, and how many drafts it counts for


class NgramLookup:
    """Drafts from the sequence itself. The tokens are kept as characters, so that `str.rfind` does the search."""

    def __init__(self, tokens: list[int], shortest: int, longest: int) -> None:
        self._tokens = tokens  # grows
        self._lengths = range(shortest, longest + 1)
        self._text = ""

    def guess(self, count: int) -> list[int]:
        """What followed the latest of the longest matches, repeated if it runs into the end; or nothing."""
        self._text = text = self._text + "".join([chr(token & 0xFFFFF) for token in self._tokens[len(self._text) :]])
        end, found = len(text) - 1, False
        for length in self._lengths:
            start = text.rfind(text[-length:], 0, end)  # a longer match ends no later than a shorter one
            if start < 0:
                break
            end, found = start + length, True
        return list(islice(cycle(self._tokens[end : end + count]), count)) if found else []


@dataclass(slots=True)
class _DraftState:
    """One sequence's. The acceptance rate comes from counts, not times, so that a run repeats exactly."""

    lookup: NgramLookup | None  # None if the runner's drafter makes the drafts
    last_work: Work  # its latest that sampled
    accepted: float = 0.0
    judged: float = 0.0

    def best_count(self, most: int, cost: DraftCost) -> int:
        """The number of drafts that yields the most tokens for the cost."""
        rate = (self.accepted + PRIOR_RATE * PRIOR_WEIGHT) / (self.judged + PRIOR_WEIGHT)
        best, best_speed, tokens = 0, 1.0, 1.0
        for drafts in range(1, most + 1):
            tokens += rate**drafts
            if (speed := tokens / (1 + cost.once + drafts * cost.each)) > best_speed:
                best, best_speed = drafts, speed
        return best


class DraftPolicy:
    def __init__(self, config: Speculation, cache: KVCacheManager) -> None:
        self._config, self._cache = config, cache
        self.lookahead = int(config.method == "mtp")  # of the prefix keys: an MTP row depends on the next token
        self._cost = DSPARK_COST if config.method == "dspark" else DRAFT_COST
        self._states: dict[int, _DraftState] = {}

    def add(self, sequence: Sequence) -> None:
        config, lookup = self._config, None
        if config.method == "ngram":
            lookup = NgramLookup(sequence.tokens, config.prompt_lookup_min, config.prompt_lookup_max)
        self._states[sequence.request.id] = _DraftState(lookup, Work(0, 0, [], False))

    def remove(self, id: int) -> None:
        del self._states[id]

    def extend_step(self, step: Iterable[tuple[Work, Sequence]], budget: int, running: int) -> None:
        """Append drafts to the step's decodes, and say how many the drafter is to propose for the next step."""
        most = self._most_drafts(running)
        for work, sequence in step:
            if not work.samples:
                work.following = sequence.tokens[sequence.computed]
                continue
            state = self._states[sequence.request.id]
            wanted = state.best_count(most, self._cost) if self._config.back_off else most
            if wanted and len(work.token_ids) == 1:
                count = min(wanted, budget, sequence.max_length - sequence.length)
                drafts = self._next_drafts(sequence, state, count, overlapped=work.token_ids[0] == LAST_SAMPLED)
                work.drafts = self._reserve(sequence, len(drafts))
                work.token_ids += drafts[: work.drafts]
                sequence.computed += work.drafts
                sequence.pending += work.drafts
                budget -= work.drafts
            if wanted and state.lookup is None:
                work.proposals = self._reserve(sequence, min(wanted, sequence.max_length - sequence.length - 1))
            state.last_work = work

    def record(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        """Call after every step that sampled, even without drafts. Those after the first rejection were not judged."""
        state = self._states[sequence.request.id]
        state.accepted = state.accepted * (1 - DECAY) + accepted
        state.judged = state.judged * (1 - DECAY) + min(accepted + 1, drafts)

    def _most_drafts(self, running: int) -> int:
        """A large batch keeps the device busy without drafts."""
        limit = self._config.disable_by_batch_size
        if limit is not None and running >= limit:
            return 0
        return max(0, min(self._config.num_speculative_tokens, MOST_VERIFIED // running - 1))

    def _next_drafts(self, sequence: Sequence, state: _DraftState, most: int, overlapped: bool) -> list[int]:
        """If `overlapped`, the sequence's last work is still in flight."""
        last = state.last_work
        if state.lookup is None:
            placeholders = [LAST_SAMPLED - 1 - index for index in range(last.proposals)]
            return (placeholders if overlapped else sequence.drafts)[:most]
        if not overlapped:
            return state.lookup.guess(most)
        # Skip what that work will sample if the guess is right: the drafts that agree with it, and one token more.
        verifying = sequence.drafts_in(last) if last.drafts else []
        guess = state.lookup.guess(len(verifying) + 1 + most)
        agreed = next((i for i, pair in enumerate(zip(verifying, guess, strict=False)) if pair[0] != pair[1]), None)
        return guess[1 + (len(verifying) if agreed is None else agreed) :][:most]

    def _reserve(self, sequence: Sequence, tokens: int) -> int:
        """That many more tokens, or none if their pages cannot be had."""
        assert sequence.lease is not None
        return tokens if tokens > 0 and self._cache.reserve(sequence.lease, sequence.computed + tokens) else 0
