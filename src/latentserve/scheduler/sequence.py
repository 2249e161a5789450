"""One request's progress."""

from latentserve.protocol.request import CoreRequest, TokenLogprobs, Update
from latentserve.protocol.step import LAST_SAMPLED, Admission, Work
from latentserve.scheduler.kv.manager import Lease
from latentserve.scheduler.kv.prefix import PrefixKeys


class Sequence:
    def __init__(self, request: CoreRequest, page_size: int, lookahead: int, arrival: int = 0) -> None:
        self.request, self.arrival = request, arrival
        self.group = request.share
        # Every step reads these. Over thousands of sequences, each object on the way to them is a cache miss.
        self._id, self._prompt_length, self._stop_ids = request.id, len(request.prompt), request.sampling.stop_ids
        self.next_try = 0  # the step from which it may try again to pass those ahead of it in the queue
        self.tokens = list(request.prompt)
        self.max_length = len(request.prompt) + request.max_tokens
        self.keys = PrefixKeys(self.tokens, page_size, request.cache_salt, lookahead)
        self.lease: Lease | None = None
        self.computed = 0  # tokens that planned steps, finished or not, put in the cache
        self.pending = 0  # tokens being sampled by steps in flight, if they accept every draft
        self.drafts: list[int] = []  # what a drafter expects after `tokens`
        self.cached_len: int | None = None  # the prefix hit at its first admission
        self.admitted_at: float | None = None  # the time of that admission, for the metrics
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.held = False  # the pending token has had to wait for its mask, so no step can continue from it
        self.had_hit = False  # at any admission
        self.trusts_cache = True
        self.finished = False

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def seniority(self) -> tuple[int, int]:
        return self.request.priority, self.arrival

    @property
    def needs_prompt_logprobs(self) -> bool:
        wanted = self.request.sampling.prompt_logprobs is not None
        return wanted and len(self.prompt_logprobs) < len(self.request.prompt) - 1

    @property
    def reusable(self) -> int:
        """Tokens that may come from the prefix cache: those whose logits nobody needs."""
        if not self.trusts_cache:
            return 0
        return len(self.prompt_logprobs) if self.needs_prompt_logprobs else len(self.tokens) - 1

    def admission(self) -> Admission:
        assert self.lease is not None
        sampling = self.request.sampling
        history = list(self.tokens) if sampling.has_penalties else []
        return Admission(self.lease.slot, sampling, len(self.request.prompt), history)

    def afresh(self, page_size: int) -> "Sequence":
        """The same output so far, with nothing in flight, to be computed without the prefix cache."""
        again = Sequence(self.request, page_size, self.keys.lookahead, self.arrival)
        again.tokens += self.tokens[len(again.tokens) :]
        again.cached_len, again.prompt_logprobs, again.trusts_cache = self.cached_len, self.prompt_logprobs, False
        return again

    def drafts_in(self, work: Work) -> list[int]:
        """The ids of the work's drafts, once the step before it has finished."""
        return self.drafts[: work.drafts] if work.token_ids[-1] < 0 else work.token_ids[1 : 1 + work.drafts]

    def advance(self, size: int) -> Work:
        """Its next `size` tokens, which count as computed from now on."""
        assert self.lease is not None
        start = self.computed
        self.computed = end = start + size
        if self.pending:  # so the prompt is behind it
            self.pending += 1
            return Work(self.lease.slot, start, [LAST_SAMPLED], True)
        targets = self.request.prompt[start + 1 : end + 1] if self.needs_prompt_logprobs else None
        samples = end == len(self.tokens)
        self.pending += samples
        return Work(self.lease.slot, start, self.tokens[start:end], samples, targets)

    def extend(self, token_ids: list[int], logprobs: list[TokenLogprobs] | None) -> Update:
        """Append sampled tokens, up to the one that ends the sequence."""
        tokens, update = self.tokens, Update(self._id, token_ids, logprobs)
        before = len(tokens)
        if before == self._prompt_length:
            update.num_cached_tokens, update.admitted_at = self.cached_len, self.admitted_at
            if self.request.sampling.prompt_logprobs is not None:
                update.prompt_logprobs = self.prompt_logprobs
        for token in token_ids:
            tokens.append(token)
            if token in self._stop_ids or len(tokens) == self.max_length:
                update.finish_reason = "stop" if token in self._stop_ids else "length"
                update.token_ids, update.logprobs = tokens[before:], logprobs and logprobs[: len(tokens) - before]
                break
        return update
