"""Events as Anthropic's messages, stream events and errors."""

import json
from contextlib import suppress
from secrets import token_hex
from typing import Any

from msgspec import Raw
from pydantic_core import from_json

from latentserve.frontend.generation import Generation
from latentserve.server.anthropic.bodies import MessagesBody
from latentserve.server.service import Failure, Json
from latentserve.server.turns.encoder import Block, BlockEncoder
from latentserve.server.turns.transcript import pack_reasoning

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(failure: Failure) -> Json:
    kind, message = _ERROR_TYPES.get(failure.status, "invalid_request_error"), failure.message
    if failure.overflow:  # at these words, Claude Code compacts its conversation
        message = f"prompt is too long: {failure.overflow[0]} tokens > {failure.overflow[1]} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageEncoder(BlockEncoder):
    def __init__(self, body: MessagesBody, model: str, generation: Generation, context_length: int) -> None:
        super().__init__(body.stream)
        self._max_tokens, self._context_length = body.max_tokens, context_length
        self._hides_reasoning = body.thinking is not None and body.thinking.display == "omitted"
        self._content: list[Json] = []
        self._head = {"id": f"msg_{token_hex(16)}", "type": "message", "role": "assistant", "model": model}

    def begin(self) -> None:
        fields: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        self.emit("message_start", message=self._head | fields)

    def open(self, block: Block) -> None:
        content: Json = {"type": "text", "text": ""}
        if block.kind == "reasoning":
            content = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "call":  # Kimi's own ids have characters that clients refuse, and repeat after a compaction
            content = {"type": "tool_use", "id": f"toolu_{token_hex(12)}", "name": block.name, "input": {}}
        self._content.append(content)
        self.emit("content_block_start", index=block.index, content_block=content)

    def grow(self, block: Block, text: str) -> None:
        kind, key = _DELTAS[block.kind]
        if block.kind == "reasoning" and self._hides_reasoning:
            text = ""  # the event still goes out, or the client would take a long thought for a stall
        self.emit("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def close(self, block: Block, is_cut: bool) -> None:
        content, text = self._content[-1], block.text
        if block.kind == "reasoning":
            shown, hidden = ("", text) if self._hides_reasoning else (text, "")
            content |= {"thinking": shown, "signature": pack_reasoning(hidden)}
            delta = {"type": "signature_delta", "signature": content["signature"]}
            self.emit("content_block_delta", index=block.index, delta=delta)
        else:
            content |= {"input": _arguments(text)} if block.kind == "call" else {"text": text}
        self.emit("content_block_stop", index=block.index)

    def conclude(self) -> Json:
        finish, usage = self.finish, self._usage()
        assert finish is not None
        sequence = finish.stop_reason if isinstance(finish.stop_reason, str) else None
        if finish.reason == "length":
            room = self._context_length - self.usage.prompt_tokens
            is_full = room <= self.usage.output_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        else:
            reason = "stop_sequence" if sequence else "tool_use" if finish.has_calls else "end_turn"
        stop = {"stop_reason": reason, "stop_sequence": sequence}
        self.emit("message_delta", delta=stop, usage=usage)
        self.emit("message_stop")
        return {**self._head, "content": self._content, **stop, "usage": usage}

    def fail(self, failure: Failure, has_begun: bool) -> None:
        self.emit("error", error=error_body(failure)["error"])

    def _usage(self) -> Json:
        """The three input counts add up to the prompt. Writing to the cache is free, so it is not set apart."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _arguments(text: str) -> Any:
    """As the model wrote them. Of a call that was cut short, those that are complete."""
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return Raw(text.encode())
    with suppress(ValueError):
        return from_json(text, allow_partial=True)
    return {}
