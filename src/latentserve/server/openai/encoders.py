"""Events as OpenAI's responses, chunks and errors."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Any, Generic, TypeVar

from msgspec.json import encode

from latentserve.frontend.events import CallArguments, CallStart, Event, Finish, Reasoning, Start, Text, Tokens, Usage
from latentserve.frontend.generation import Generation
from latentserve.frontend.outputs import prompt_logprobs
from latentserve.protocol.request import TokenLogprobs
from latentserve.server.openai.bodies import ChatBody, CompletionBody, GenerationBody
from latentserve.server.service import Failure, Json

BodyType = TypeVar("BodyType", bound=GenerationBody)
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_INDEX = attrgetter("index")
_ERROR_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


def error_body(failure: Failure) -> Json:
    kind = _ERROR_TYPES.get(failure.status, "BadRequestError")
    code = "context_length_exceeded" if failure.overflow else failure.status
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": code}}


class _Encoder(ABC, Generic[BodyType]):
    """What chat and plain completions have in common: the envelope, the framing, usage and the names of tokens."""

    def __init__(self, body: BodyType, model: str, generation: Generation, id_prefix: str, kind: str) -> None:
        self._body = body
        self._tokenizer = generation.tokenizer
        self._with_usage = body.stream_options is not None and body.stream_options.include_usage
        self._continuous_usage = generation.request.continuous_usage
        self._usages: dict[int, Usage] = {}  # the latest of each choice
        self._tables: Any = None
        response_id = f"{id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self._envelope = {"id": response_id, "object": kind, "created": int(time.time()), "model": model}
        self._head = b"data: " + encode(self._envelope)[:-1] + b","  # of every chunk, encoded once

    def whole(self, events: list[Event]) -> Json:
        choices = [self._whole_choice(list(own)) for _, own in groupby(events, _INDEX)]
        return {**self._envelope, "choices": choices, "usage": self._usage(list(self._usages.values()))}

    def stream(self, events: list[Event]) -> bytes:
        data = []
        for index, own in groupby(events, _INDEX):
            for chunk in self._chunks(own):
                if self._with_usage:
                    chunk["usage"] = self._usage([self._usages[index]]) if self._continuous_usage else None
                data.append(self._head + encode(chunk)[1:] + b"\n\n")
        return b"".join(data)

    def end(self, failure: Failure | None) -> bytes:
        usage = self._usage(sorted(self._usages.values(), key=_INDEX))
        last = error_body(failure) if failure else {**self._envelope, "choices": [], "usage": usage}
        return (b"data: %b\n\n" % encode(last) if failure or self._with_usage else b"") + b"data: [DONE]\n\n"

    @abstractmethod
    def _whole_choice(self, events: list[Event]) -> Json: ...

    @abstractmethod
    def _chunks(self, events: Iterable[Event]) -> list[Json]:
        """For one choice's events of one read, without the envelope."""

    def _usage(self, usages: list[Usage]) -> Json:
        firsts = usages[:: self._body.n]  # a prompt counts once
        prompt, completion = sum(each.prompt_tokens for each in firsts), sum(each.output_tokens for each in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in usages)},
        }

    def _choice(self, key: str, value: Any, logprobs: Json | None, tokens: Tokens, finish: Finish | None) -> Json:
        choice = {"index": tokens.index, key: value, "logprobs": logprobs, "finish_reason": finish and finish.reason}
        if finish is not None:
            choice["stop_reason"] = finish.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = tokens.token_ids
        return choice

    def _prompt_logprobs(self, start: Event) -> Any:
        assert isinstance(start, Start)
        if self._body.prompt_logprobs is None:
            return None
        if start.index % self._body.n:  # a prompt's choices follow each other, and share its tables
            return self._tables
        self._tables = tables = prompt_logprobs(start.prompt, start.logprobs, self._tokenizer)
        for table in tables:
            for entry in (table or {}).values():
                entry.logprob = max(entry.logprob, _LEAST_LOGPROB)
        return tables

    def _token_name(self, token: int) -> str:
        if self._tokenizer is None or self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_text(token)


class ChatEncoder(_Encoder[ChatBody]):
    def __init__(self, body: ChatBody, model: str, generation: Generation) -> None:
        super().__init__(body, model, generation, "chatcmpl", "chat.completion" + (".chunk" if body.stream else ""))
        self._named_choice = isinstance(body.tool_choice, dict) and body.tool_choice.get("type") == "function"
        self._shows_reasoning = body.shows_reasoning
        self._echo = _last_reply(body.messages) if body.echo else ""
        self._prompt_ids = {"prompt_token_ids": generation.choices[0].request.prompt} if body.return_token_ids else {}

    def whole(self, events: list[Event]) -> Json:
        return {**super().whole(events), "prompt_logprobs": self._prompt_logprobs(events[0]), **self._prompt_ids}

    def _whole_choice(self, events: list[Event]) -> Json:
        choice = self._chunks(events)[-1]["choices"][0]  # after the opening chunk, one holds the whole reply
        delta = choice.pop("delta")
        content = self._echo + delta.get("content", "")
        has_other = any(isinstance(event, Reasoning | CallStart) for event in events)
        choice["message"] = {
            "role": "assistant",
            "content": content if content or not has_other else None,
            "reasoning": delta.get("reasoning"),
            "reasoning_content": delta.get("reasoning"),
            "tool_calls": [_call(event) for event in events if isinstance(event, CallStart)] or None,
        }
        return choice

    def _chunks(self, events: Iterable[Event]) -> list[Json]:
        chunks: list[Json] = []
        delta: Json = {}
        finish = None
        for event in events:
            match event:
                case Text():
                    delta["content"] = event.text
                case Tokens():
                    tokens = event
                case Reasoning() if self._shows_reasoning:
                    delta["reasoning"] = delta["reasoning_content"] = event.text
                case CallArguments() | CallStart():
                    delta.setdefault("tool_calls", []).append({"index": event.call, **_call(event)})
                case Start():
                    opening = {"index": event.index, "delta": {"role": "assistant", "content": self._echo}}
                    chunks.append({"choices": [opening | {"logprobs": None, "finish_reason": None}]} | self._prompt_ids)
                case Usage():
                    self._usages[event.index] = event
                case Finish():
                    finish = event
        if delta or finish or self._body.logprobs or self._body.return_token_ids:
            logprobs = self._body.logprobs and {"content": [*map(self._position, tokens.token_ids, tokens.logprobs)]}
            choice = self._choice("delta", delta, logprobs or None, tokens, finish)
            if finish and finish.reason == "stop" and finish.has_calls and not self._named_choice:
                choice["finish_reason"] = "tool_calls"
            chunks.append({"choices": [choice]})
        return chunks

    def _position(self, token: int, logprobs: TokenLogprobs) -> Json:
        likeliest = [*map(self._token, logprobs.top_ids, logprobs.top_logprobs)]
        return {**self._token(token, logprobs.logprob), "top_logprobs": likeliest}

    def _token(self, token: int, logprob: float) -> Json:
        spelling = self._tokenizer and list(self._tokenizer.token_bytes(token))
        return {"token": self._token_name(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": spelling}


class CompletionEncoder(_Encoder[CompletionBody]):
    def __init__(self, body: CompletionBody, model: str, generation: Generation) -> None:
        super().__init__(body, model, generation, "cmpl", "text_completion")
        self._offsets = [0] * len(generation.choices)
        tokenizer, echoed = self._tokenizer, [choice.prompt for choice in generation.choices[:: body.n] if body.echo]
        self._echoes = [each.text or (tokenizer.decode(each.token_ids) if tokenizer else "") for each in echoed]

    def _whole_choice(self, events: list[Event]) -> Json:
        return {**self._chunks(events)[0]["choices"][0], "prompt_logprobs": self._prompt_logprobs(events[0])}

    def _chunks(self, events: Iterable[Event]) -> list[Json]:
        by_type: dict[type, Any] = {}  # with no parser, no type comes twice
        for event in events:
            by_type[type(event)] = event
        start, tokens, text = by_type.get(Start), by_type[Tokens], by_type[Text].text if Text in by_type else ""
        if Usage in by_type:
            self._usages[tokens.index] = by_type[Usage]
        token_ids, logprobs = tokens.token_ids, tokens.logprobs
        if start and self._echoes:
            text = self._echoes[start.index // self._body.n] + text
            token_ids, logprobs = start.prompt + token_ids, [None, *start.logprobs, *logprobs]
        table = None if self._body.logprobs is None else self._logprobs(tokens.index, token_ids, logprobs)
        choice = self._choice("text", text, table, tokens, by_type.get(Finish))
        if start and self._body.return_token_ids:
            choice["prompt_token_ids"] = start.prompt
        return [{"choices": [choice]}]

    def _logprobs(self, index: int, token_ids: list[int], logprobs: Sequence[TokenLogprobs | None]) -> Json:
        names = [self._token_name(token) for token in token_ids]
        *offsets, self._offsets[index] = accumulate(map(len, names), initial=self._offsets[index])
        return {
            "tokens": names,
            "text_offset": offsets,
            "token_logprobs": [each and max(each.logprob, _LEAST_LOGPROB) for each in logprobs],
            "top_logprobs": [each and self._likeliest(name, each) for name, each in zip(names, logprobs, strict=True)],
        }

    def _likeliest(self, name: str, logprobs: TokenLogprobs) -> dict[str, float]:
        """Parts of characters all print alike. The likeliest of them keeps the key."""
        table: dict[str, float] = {}
        for token, logprob in zip(logprobs.top_ids[: self._body.logprobs], logprobs.top_logprobs, strict=False):
            table.setdefault(self._token_name(token), max(logprob, _LEAST_LOGPROB))
        table.setdefault(name, max(logprobs.logprob, _LEAST_LOGPROB))
        return table


def _call(call: CallStart | CallArguments) -> Json:
    if isinstance(call, CallArguments):
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _last_reply(messages: list[dict[str, Any]]) -> str:
    """What `echo` puts before the answer: the assistant message that it continues."""
    content = messages[-1].get("content") if messages[-1].get("role") == "assistant" else None
    parts = content if isinstance(content, list) else [content or ""]
    return "".join(part if isinstance(part, str) else part.get("text") or "" for part in parts)
