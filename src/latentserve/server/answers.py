"""What chat and plain completions have in common: the envelope, usage, and the names of tokens."""

import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from latentserve.errors import RequestError
from latentserve.frontend.choice import Choice
from latentserve.frontend.inputs import Frontend, Prompt
from latentserve.frontend.outputs import prompt_logprobs
from latentserve.frontend.stream import Progress
from latentserve.sampling_params import SamplingParams
from latentserve.server.protocol import GenerationBody, StreamOptions
from latentserve.server.settings import MAX_TOKENS_IN_PROMPTS

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity
_encode = msgspec.json.Encoder().encode


def event(data: Json) -> bytes:
    return b"data: " + _encode(data) + b"\n\n"


class Answer(ABC):
    """Made on a worker thread, where the prompts are tokenised. Choice `i` continues prompt `i // n`."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, frontend: Frontend, model: str, body: GenerationBody, prompts: list[Prompt], params: SamplingParams
    ) -> None:
        if sum(len(prompt.token_ids) for prompt in prompts) * body.n > MAX_TOKENS_IN_PROMPTS:
            message = f"The prompts, times n, have more than {MAX_TOKENS_IN_PROMPTS} tokens. Send fewer at a time."
            raise RequestError(message, "prompt")
        self.streamed = body.stream
        self.choices: list[Choice] = [choice for prompt in prompts for choice in frontend.choices(prompt, params)]
        self.scores_prompts = params.prompt_logprobs is not None
        self._body = body
        self._prompts = prompts
        self._tokenizer = frontend.text.tokenizer
        self._usage_options = body.stream_options or StreamOptions()
        self._completion_tokens = [0] * len(self.choices)
        self._envelope = {
            "id": f"{self.ID_PREFIX}-{body.request_id or uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, finished: list[Progress]) -> Json:
        choices = [self._whole_choice(self._counted(progress)) for progress in finished]
        return {**self._envelope, "choices": choices, "usage": self._usage(range(len(self.choices)))}

    def events(self, news: list[Progress]) -> bytes:
        events = b""
        for progress in news:
            for choice in self._chunk_choices(self._counted(progress)):
                chunk: Json = {**self._envelope, "choices": [choice]}
                if self._usage_options.include_usage:
                    continuous = self._usage_options.continuous_usage_stats
                    chunk["usage"] = self._usage(range(progress.index, progress.index + 1)) if continuous else None
                events += event(self._decorated(chunk, progress))
        return events

    def last_events(self) -> bytes:
        if not self._usage_options.include_usage:
            return b""
        return event({**self._envelope, "choices": [], "usage": self._usage(range(len(self.choices)))})

    @abstractmethod
    def _whole_choice(self, progress: Progress) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, progress: Progress) -> list[Json]:
        """One for each event to send."""

    def _decorated(self, chunk: Json, progress: Progress) -> Json:
        return chunk

    def _counted(self, progress: Progress) -> Progress:
        if self._body.echo and self._body.max_tokens == 0:  # the core makes one token, which nobody asked for
            return replace(progress, text="", token_ids=[], logprobs=[], finish_reason="length", stop_reason=None)
        self._completion_tokens[progress.index] += len(progress.token_ids)
        return progress

    def _usage(self, indices: range) -> Json:
        firsts = [self.choices[index] for index in indices[:: self._body.n]]  # a prompt counts once
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        completion = sum(self._completion_tokens[index] for index in indices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.num_cached_tokens for choice in firsts)},
        }

    def _choice(self, progress: Progress, key: str, value: Any, logprobs: Json | None) -> Json:
        choice = {"index": progress.index, key: value, "logprobs": logprobs, "finish_reason": progress.finish_reason}
        if progress.finish_reason is not None:
            choice["stop_reason"] = progress.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = progress.token_ids
        return choice

    def _prompt_scorer(self, index: int) -> Choice:
        return self.choices[index - index % self._body.n]

    def _prompt_logprobs(self, index: int) -> Any:
        if self._body.prompt_logprobs is None:
            return None
        tables = prompt_logprobs(self._prompt_scorer(index), self._tokenizer) or []
        for table in tables:
            for entry in (table or {}).values():
                entry.logprob = max(entry.logprob, LEAST_LOGPROB)
        return tables

    def _token_name(self, token: int) -> str:
        if self._tokenizer is None or self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_text(token)


def check_room(frontend: Frontend, prompt: Prompt, max_tokens: int | None, param: str) -> None:
    """`LLM` cuts the output where the context ends. Over HTTP, clients expect to be told, in these words."""
    if frontend.room_after(prompt) < (max_tokens or 0):
        raise RequestError(
            f"This model's maximum context length is {frontend.info.max_model_len} tokens. However, you requested "
            f"{max_tokens} output tokens after a prompt of {len(prompt.token_ids)}. "
            f"Shorten the prompt, or lower {param}.",
            param,
        )
