"""Events as a response, its stream events and its errors."""

import itertools
import time
from secrets import token_hex
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from latentserve.frontend.generation import Generation
from latentserve.server.responses.bodies import ResponseBody
from latentserve.server.responses.store import Entry, Store, item_id
from latentserve.server.responses.tools import Callee, InputReader
from latentserve.server.service import Failure, Json
from latentserve.server.turns.encoder import Block, BlockEncoder
from latentserve.server.turns.transcript import pack_reasoning

_ECHOED = {"instructions", "previous_response_id", "store", "max_output_tokens", "tools", "tool_choice"}
_ECHOED |= {"parallel_tool_calls", "reasoning", "text", "truncation", "metadata"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded", 500: "server_error", 503: "server_error"}
# By a part's type: the item's list that holds it, and the names of the events for the part and for its text.
_PARTS = {
    "output_text": ("content", "content_part", "output_text"),
    "reasoning_text": ("content", "content_part", "reasoning_text"),
    "summary_text": ("summary", "reasoning_summary_part", "reasoning_summary_text"),
}
# By a call's type: the field that streams, and the name of its events.
_CALLS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


def error_body(failure: Failure) -> Json:
    """Unlike vLLM's chat errors, the code is OpenAI's string: clients of this API act on it."""
    code = _CODES.get(failure.status)
    if failure.overflow:
        code = "context_length_exceeded"
    elif failure.param == "previous_response_id":
        code = "previous_response_not_found"
    kind = "server_error" if failure.status >= 500 else "invalid_request_error"
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": code}}


class ResponseEncoder(BlockEncoder):
    def __init__(self, body: ResponseBody, model: str, generation: Generation, store: Store) -> None:
        super().__init__(body.stream)
        self._store, self._callees = store, body.callees
        lines = (item.model_dump_json(exclude_unset=True).encode() for item in body.items)
        self._input = b"\n".join(lines) if body.store else None
        # No model here writes summaries. A client that asks for one shows only that, so it gets the reasoning there.
        self._reasoning_part = "summary_text" if body.reasoning.summary else "reasoning_text"
        # Without it, Vercel's SDK drops the reasoning of a response that is not stored.
        self._packs_reasoning = not body.store or "reasoning.encrypted_content" in body.include
        self._id, params = f"resp_{token_hex(16)}", generation.request.params
        echoed = dict.fromkeys(_ECHOED) | body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        self._head = {"id": self._id, "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= {"temperature": params.temperature, "top_p": params.top_p, "background": False}
        self._head |= {name: Raw(encode(value)) for name, value in echoed.items()}  # here, off the event loop
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the items that are done
        # Of the open item: itself, its one part unless it is a call, and what its events say of their place.
        self._item: Json = {}
        self._part: Json = {}
        self._place: Json = {}
        self._reader = InputReader()

    def begin(self) -> None:
        for kind in ("created", "in_progress"):
            self._event(kind, response=self._response("in_progress"))

    def open(self, block: Block) -> None:
        self._item, self._part = self._new_item(block)
        self._place = {"item_id": self._item["id"], "output_index": block.index}
        self._event("output_item.added", output_index=block.index, item=self._item)
        if self._part:
            holder, part_event, _ = _PARTS[self._part["type"]]
            self._item[holder].append(self._part)
            self._place[f"{holder}_index"] = 0
            self._event(f"{part_event}.added", **self._place, part=self._part)

    def grow(self, block: Block, text: str) -> None:
        if self._item["type"] == "custom_tool_call" and not (text := self._reader.push(text)):
            return
        self._text_event("delta", delta=text)

    def close(self, block: Block, is_cut: bool) -> None:
        item, text = self._item, block.text
        if self._part:
            self._part["text"] = text
            self._text_event("done", text=text)
            self._event(f"{_PARTS[self._part['type']][1]}.done", **self._place, part=self._part)
        else:
            key = _CALLS[item["type"]][0]
            item[key] = text if key == "arguments" else InputReader().push(text)
            self._text_event("done", name=item["name"], **{key: item[key]})
        if block.kind == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = pack_reasoning(text)
        item["status"] = "incomplete" if is_cut else "completed"
        self._output.append(item)
        self._event("output_item.done", output_index=block.index, item=item)

    def conclude(self) -> Json:
        assert self.finish is not None
        usage = self.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
        if self.finish.reason == "length":
            response = self._response("incomplete", usage=counts, incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response("completed", usage=counts, completed_at=int(time.time()))
        if self._input is not None:  # before the client can learn of the end
            self._store.add(self._id, Entry(self._input, tuple(map(encode, self._output)), encode(response)))
        self._event(response["status"], response=response)
        return response

    def fail(self, failure: Failure, has_begun: bool) -> None:
        """OpenAI's client raises at the first of these events, and Codex acts on the second."""
        if not has_begun:
            self.begin()
        error = error_body(failure)["error"] | {"code": "server_error" if failure.status >= 500 else "invalid_prompt"}
        fields = {key: error[key] for key in ("code", "message", "param")}
        self.emit("error", sequence_number=next(self._numbers), **fields, error=error)
        self._event("failed", response=self._response("failed", error=error))

    def _response(self, status: str, **fields: Any) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        return {**self._head, "status": status, "output": self._output, **unset, **fields}

    def _new_item(self, block: Block) -> tuple[Json, Json]:
        def item(prefix: str, kind: str, **fields: Any) -> Json:
            return {"id": item_id(prefix, self._id, block.index), "type": kind, "status": "in_progress", **fields}

        if block.kind == "reasoning":
            return item("rs", "reasoning", summary=[], content=[]), {"type": self._reasoning_part, "text": ""}
        if block.kind == "text":
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            return item("msg", "message", role="assistant", content=[]), part
        callee = self._callees.get(block.name, Callee(block.name))
        call = {"call_id": f"call_{token_hex(12)}", "name": callee.name}  # Kimi's own ids repeat after a compaction
        call |= {"namespace": callee.namespace} if callee.namespace else {}
        if callee.is_custom:
            self._reader = InputReader()
            return item("ctc", "custom_tool_call", **call, input=""), {}
        return item("fc", "function_call", **call, arguments=""), {}

    def _text_event(self, stage: str, **fields: Any) -> None:
        name = _PARTS[self._part["type"]][2] if self._part else _CALLS[self._item["type"]][1]
        self._event(f"{name}.{stage}", **self._place, **fields, **({"logprobs": []} if name == "output_text" else {}))

    def _event(self, kind: str, /, **fields: Any) -> None:
        self.emit(f"response.{kind}", sequence_number=next(self._numbers), **fields)
