"""What `LLM` and `AsyncLLM` return. Names and shapes are vLLM's."""

from dataclasses import dataclass, replace
from typing import Any

from latentserve.frontend.generation import Generation
from latentserve.protocol.request import TokenLogprobs
from latentserve.sampling_params import RequestOutputKind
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
    # Only from `LLM.chat`: the text, parsed. The calls have OpenAI's form, so they can go into the next request.
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None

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


class OutputStream:
    """The results of a generation with one prompt, in the model's own text. No read changes an earlier result."""

    def __init__(self, request_id: str, generation: Generation) -> None:
        self.finished = False
        self._request_id, self._choices, self._params = request_id, generation.choices, generation.request.params
        self._deltas = generation.request.stream and self._params.output_kind is RequestOutputKind.DELTA
        self._tokenizer = generation.tokenizer if self._params.detokenize else None
        self._prompt_tables: list[dict[int, Logprob] | None] | None = None
        self._totals = [CompletionOutput(index, "", [], None, None) for index in range(len(self._choices))]
        self._pieces_read = [0] * len(self._choices)

    def read(self, aborted: bool = False) -> RequestOutput:
        """All output so far, or only what is new. If `aborted`, this is the last."""
        first, had_tables = self._choices[0], self._prompt_tables is not None
        if self._params.prompt_logprobs is not None and first.token_ids and not had_tables:
            self._prompt_tables = prompt_logprobs(first.prompt.token_ids, first.prompt_logprobs, self._tokenizer)
        news = [self._news(index, aborted) for index, total in enumerate(self._totals) if not total.finished()]
        for new in news:
            self._totals[new.index] = _joined(self._totals[new.index], new)
        self.finished = all(total.finished() for total in self._totals)
        outputs = [new for new in news if new.token_ids or new.finished()] if self._deltas else list(self._totals)
        tables = None if self._deltas and had_tables else self._prompt_tables
        prompt, cached = first.prompt, first.num_cached_tokens
        return RequestOutput(self._request_id, prompt.text, prompt.token_ids, tables, outputs, self.finished, cached)

    def _news(self, index: int, aborted: bool) -> CompletionOutput:
        choice, total = self._choices[index], self._totals[index]
        text, self._pieces_read[index] = "".join(choice.pieces[self._pieces_read[index] :]), len(choice.pieces)
        token_ids, logprobs = choice.token_ids[len(total.token_ids) :], choice.logprobs[len(total.token_ids) :]
        reason = choice.finish_reason or ("abort" if aborted else None)
        new = CompletionOutput(index, text, token_ids, None, None, reason, choice.stop_reason)
        if choice.parser is not None:
            message = choice.parser.message()
            new.reasoning, new.content = message.reasoning or None, message.content
            new.tool_calls = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in message.calls
            ] or None
        if self._params.logprobs is not None:
            new.logprobs = [_table(*each, self._tokenizer) for each in zip(token_ids, logprobs, strict=True)]
            new.cumulative_logprob = sum((each.logprob for each in logprobs), total.cumulative_logprob or 0.0)
        return new


def _joined(old: CompletionOutput, new: CompletionOutput) -> CompletionOutput:
    logprobs = None if new.logprobs is None else (old.logprobs or []) + new.logprobs
    return replace(new, text=old.text + new.text, token_ids=old.token_ids + new.token_ids, logprobs=logprobs)


def prompt_logprobs(
    token_ids: list[int], logprobs: list[TokenLogprobs], tokenizer: Tokenizer | None
) -> list[dict[int, Logprob] | None]:
    return [None, *(_table(token, each, tokenizer) for token, each in zip(token_ids[1:], logprobs, strict=True))]


def _table(token: int, logprobs: TokenLogprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The token that stands at a position, then the likeliest ones."""
    table = {token: Logprob(logprobs.logprob, logprobs.rank)}
    for rank, (other, logprob) in enumerate(zip(logprobs.top_ids, logprobs.top_logprobs, strict=True), 1):
        table[other] = Logprob(logprob, rank)
    if tokenizer is not None:
        for other, entry in table.items():
            entry.decoded_token = tokenizer.token_text(other)
    return table
