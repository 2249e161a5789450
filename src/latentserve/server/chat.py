"""/v1/chat/completions."""

from typing import Any

from latentserve.errors import RequestError
from latentserve.frontend.inputs import Frontend
from latentserve.frontend.stream import Progress
from latentserve.protocol.request import TokenLogprobs
from latentserve.server.answers import LEAST_LOGPROB, Answer, Json, check_room
from latentserve.server.protocol import ChatBody
from latentserve.text.chat.prompt import ChatRequest
from latentserve.text.chat.reply import CallDelta, Delta


class ChatAnswer(Answer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, frontend: Frontend, model: str, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        limit_name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        max_tokens = getattr(body, limit_name)
        params = body.sampling_params(
            frontend.text.sampling_defaults,
            max_tokens=max_tokens,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        )
        request = ChatRequest(
            messages=body.messages,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            structured_outputs=params.structured_outputs,
            reasoning_effort=body.reasoning_effort,
            **body.template_fields(),
        )
        prompt = frontend.chat_prompt(request, body.cache_salt)
        check_room(frontend, prompt, max_tokens, limit_name)
        super().__init__(frontend, model, body, [prompt], params)
        assert prompt.chat is not None
        self._parsers = [prompt.chat.new_parser() for _ in self.choices]
        self._include_reasoning = body.include_reasoning
        self._wants_logprobs = body.logprobs
        self._named_choice = isinstance(body.tool_choice, dict) and body.tool_choice.get("type") == "function"
        self._echo = _last_reply(body.messages) if body.echo else ""

    def whole(self, finished: list[Progress]) -> Json:
        return {**super().whole(finished), "prompt_logprobs": self._prompt_logprobs(0), **self._prompt_ids()}

    def _whole_choice(self, progress: Progress) -> Json:
        parser = self._parsers[progress.index]
        parser.push(progress.text)
        parser.finish()
        reply = parser.message()
        reasoning = reply.reasoning if reply.reasoning and self._include_reasoning else None
        content = self._echo + reply.content
        message: Json = {
            "role": "assistant",
            "content": content if content or not (reply.calls or reply.reasoning) else None,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "tool_calls": [_call(call) for call in reply.calls],
        }
        return self._reply_choice(progress, "message", message)

    def _chunk_choices(self, progress: Progress) -> list[Json]:
        parser, choices = self._parsers[progress.index], []
        if progress.first:
            opening = {"role": "assistant", "content": self._echo}
            choices.append({"index": progress.index, "delta": opening, "logprobs": None, "finish_reason": None})
        delta = self._delta(parser.push(progress.text))
        if progress.finish_reason is not None and (rest := self._delta(parser.finish())):
            if delta:
                choices.append({"index": progress.index, "delta": delta, "logprobs": None, "finish_reason": None})
            delta = rest
        if delta or progress.finish_reason or self._wants_logprobs or self._body.return_token_ids:
            choices.append(self._reply_choice(progress, "delta", delta))
        return choices

    def _decorated(self, chunk: Json, progress: Progress) -> Json:
        return chunk | self._prompt_ids() if progress.first and "role" in chunk["choices"][0]["delta"] else chunk

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self._prompts[0].token_ids} if self._body.return_token_ids else {}

    def _delta(self, delta: Delta) -> Json:
        fields: Json = {}
        if delta.reasoning and self._include_reasoning:
            fields["reasoning"] = fields["reasoning_content"] = delta.reasoning
        if delta.content:
            fields["content"] = delta.content
        if delta.calls:
            fields["tool_calls"] = [{"index": call.index, **_call(call)} for call in delta.calls]
        return fields

    def _reply_choice(self, progress: Progress, key: str, value: Json) -> Json:
        logprobs = None
        if self._wants_logprobs:
            scored = zip(progress.token_ids, progress.logprobs, strict=True)
            logprobs = {"content": [self._position(token, logprobs) for token, logprobs in scored]}
        choice = self._choice(progress, key, value, logprobs)
        if progress.finish_reason == "stop" and self._parsers[progress.index].has_calls and not self._named_choice:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _position(self, token: int, logprobs: TokenLogprobs) -> Json:
        likeliest = [self._token(*each) for each in zip(logprobs.top_ids, logprobs.top_logprobs, strict=True)]
        return {**self._token(token, logprobs.logprob), "top_logprobs": likeliest}

    def _token(self, token: int, logprob: float) -> Json:
        spelling = self._tokenizer and list(self._tokenizer.token_bytes(token))
        return {"token": self._token_name(token), "logprob": max(logprob, LEAST_LOGPROB), "bytes": spelling}


def _call(call: CallDelta) -> Json:
    if call.name is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _last_reply(messages: list[dict[str, Any]]) -> str:
    """What `echo` puts before the answer: the assistant message that it continues."""
    content = messages[-1].get("content") if messages[-1].get("role") == "assistant" else None
    return "".join(part.get("text") or "" for part in content) if isinstance(content, list) else content or ""
