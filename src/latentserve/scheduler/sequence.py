"""One request's progress."""

from latentserve.protocol.request import CoreRequest, FinishReason, TokenLogprobs, Update
from latentserve.protocol.step import Admission, Work
from latentserve.scheduler.kv.manager import Lease
from latentserve.scheduler.kv.prefix import PrefixKeys


class Sequence:
    def __init__(self, request: CoreRequest, page_size: int, lookahead: int, arrival: int = 0) -> None:
        self.request, self.arrival = request, arrival
        self.group = request.share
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

    def extend(self, token_ids: list[int], logprobs: list[TokenLogprobs] | None) -> Update:
        """Append sampled tokens, up to the one that ends the sequence."""
        update = Update(self.request.id, [])
        if len(self.tokens) == len(self.request.prompt):
            update.num_cached_tokens, update.admitted_at = self.cached_len, self.admitted_at
            if self.request.sampling.prompt_logprobs is not None:
                update.prompt_logprobs = self.prompt_logprobs
        for token in token_ids:
            self.tokens.append(token)
            update.token_ids.append(token)
            update.finish_reason = self._finish_reason()
            if update.finish_reason:
                break
        update.logprobs = logprobs and logprobs[: len(update.token_ids)]
        return update

    def _finish_reason(self) -> FinishReason | None:
        if self.tokens[-1] in self.request.sampling.stop_ids:
            return "stop"
        return "length" if len(self.tokens) == self.max_length else None
