"""What `LLM` returns. Names and shapes are vLLM's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from latentserve.frontend.generation import Choice, Generation
from latentserve.frontend.inputs import ModelText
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


def request_output(request_id: str, generation: Generation) -> RequestOutput:
    """For a generation with one prompt."""
    first, params = generation.choices[0], generation.request.params
    tokenizer = generation.tokenizer if params.detokenize else None
    outputs = [_completion_output(index, choice, tokenizer) for index, choice in enumerate(generation.choices)]
    token_ids, asked = first.prompt.token_ids, params.prompt_logprobs is not None
    tables = prompt_logprobs(token_ids, first.prompt_logprobs, tokenizer) if asked else None
    return RequestOutput(request_id, first.prompt.text, token_ids, tables, outputs, True, first.num_cached_tokens)


def prompt_logprobs(
    token_ids: list[int], logprobs: list[TokenLogprobs], tokenizer: Tokenizer | None
) -> list[dict[int, Logprob] | None]:
    return [None, *(_table(token, each, tokenizer) for token, each in zip(token_ids[1:], logprobs, strict=True))]


def _completion_output(index: int, choice: Choice, tokenizer: Tokenizer | None) -> CompletionOutput:
    text = "".join(choice.pieces)
    output = CompletionOutput(index, text, choice.token_ids, None, None, choice.finish_reason, choice.stop_reason)
    if choice.request.sampling.logprobs is not None:
        output.logprobs = [_table(*each, tokenizer) for each in zip(choice.token_ids, choice.logprobs, strict=True)]
        output.cumulative_logprob = sum(logprobs.logprob for logprobs in choice.logprobs)
    return output


def _table(token: int, logprobs: TokenLogprobs, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    """The token that stands at a position, then the likeliest ones."""
    table = {token: Logprob(logprobs.logprob, logprobs.rank)}
    for rank, (other, logprob) in enumerate(zip(logprobs.top_ids, logprobs.top_logprobs, strict=True), 1):
        table[other] = Logprob(logprob, rank)
    if tokenizer is not None:
        for other, entry in table.items():
            entry.decoded_token = tokenizer.token_text(other)
    return table


class TokenizerView:
    """The parts of a transformers tokenizer that generation scripts use."""

    def __init__(self, text: ModelText) -> None:
        self._text = text
        self._tokenizer = text.need_tokenizer("get_tokenizer")
        self.eos_token_id = self._tokenizer.eos_id
        self.eos_token = None if self.eos_token_id is None else self.decode([self.eos_token_id])

    def __len__(self) -> int:
        return self._tokenizer.size

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else [int(token) for token in token_ids]
        return self._tokenizer.decode(ids, skip_special_tokens)

    def apply_chat_template(
        self,
        conversation: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **template_arguments: Any,
    ) -> str | list[int]:
        from latentserve.text.chat.prompt import ChatRequest

        request = ChatRequest(
            messages=conversation,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=template_arguments,
        )
        prompt = self._text.chat.prepare(request)
        return prompt.token_ids if tokenize else prompt.text
