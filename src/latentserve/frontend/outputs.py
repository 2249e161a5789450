"""What `LLM` returns. Names and shapes are vLLM's."""

from dataclasses import dataclass

from latentserve.frontend.choice import Choice
from latentserve.protocol.request import TokenLogprobs
from latentserve.text.tokenizer.vocabulary import Tokenizer


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One of a request's `n` continuations."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # the request's own stop string or stop id, if one ended it

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token, which nothing predicts
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0


def logprob_table(token: int, logprobs: TokenLogprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The token that stands at a position, then the likeliest ones."""
    table = {token: Logprob(logprobs.logprob, logprobs.rank)}
    for rank, (other, logprob) in enumerate(zip(logprobs.top_ids, logprobs.top_logprobs, strict=True), 1):
        table[other] = Logprob(logprob, rank)
    if tokenizer is not None:
        for other, entry in table.items():
            entry.decoded_token = tokenizer.token_text(other)
    return table


def prompt_logprobs(choice: Choice, tokenizer: Tokenizer | None) -> list[dict[int, Logprob] | None] | None:
    if choice.request.sampling.prompt_logprobs is None:
        return None
    scored = zip(choice.request.prompt[1:], choice.prompt_logprobs, strict=True)
    return [None, *(logprob_table(token, logprobs, tokenizer) for token, logprobs in scored)]


def completion_output(index: int, choice: Choice, tokenizer: Tokenizer | None) -> CompletionOutput:
    output = CompletionOutput(
        index, choice.text, choice.token_ids, None, None, choice.finish_reason, choice.stop_reason
    )
    if choice.request.sampling.logprobs is not None:
        scored = zip(choice.token_ids, choice.logprobs, strict=True)
        output.logprobs = [logprob_table(token, logprobs, tokenizer) for token, logprobs in scored]
        output.cumulative_logprob = sum(logprobs.logprob for logprobs in choice.logprobs)
    return output
