"""OpenAI's messages, checked and brought into the one shape that templates get."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from latentserve.errors import RequestError
from latentserve.text.json_input import clean_json, map_strings, to_json
from latentserve.text.tokenizer.markers import END_THINK, REPLY_MARKERS, THINK, MarkerSet
from latentserve.text.tokenizer.vocabulary import Tokenizer
from latentserve.text.tools.base import ToolFormat
from latentserve.text.tools.declarations import read_tools

# `content` is always a string. `tool_calls` is absent or not empty, and each call's `arguments` is a dict.
# Reasoning stands under both of its names. Other keys pass through.
Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "latest_reminder")
_TEXT_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")


def read_messages(messages: Any, part_separator: str) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("'messages' must be a list of one or more messages.", "messages")
    messages = clean_json(messages, "messages")
    return [_read_message(message, f"messages[{index}]", part_separator) for index, message in enumerate(messages)]


def _read_message(source: Any, param: str, part_separator: str) -> Message:
    if not isinstance(source, dict) or source.get("role") not in _ROLES:
        raise RequestError(f"'{param}' must be an object whose 'role' is one of {', '.join(_ROLES[:5])}.", param)
    message = {key: value for key, value in source.items() if value is not None}
    for key in ("name", "tool_call_id", "reasoning", "reasoning_content", "task"):
        if not isinstance(message.get(key, ""), str):
            raise RequestError(f"'{param}.{key}' must be a string.", param)
    if "function_call" in message:
        raise RequestError(f"'{param}.function_call' is not supported. Use 'tool_calls'.", param)
    read_tools(message.get("tools"), f"{param}.tools")  # DeepSeek's encodings also take them here
    content, thoughts = message.get("content", ""), []
    if message["role"] == "tool" and not _is_content(content):
        content = to_json(content)  # a result that the client did not serialise
    elif message["role"] == "assistant" and isinstance(content, list | tuple):
        thoughts = [_read_thought(part, f"{param}.content") for part in content if _type(part) in _REASONING_PARTS]
        content = [part for part in content if _type(part) not in _REASONING_PARTS]
    message["content"] = _read_content(content, f"{param}.content", part_separator)
    if reasoning := message.get("reasoning") or message.get("reasoning_content") or "\n".join(filter(None, thoughts)):
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant" or not isinstance(calls, list | tuple):
            raise RequestError(f"'{param}.tool_calls' must be a list, in an assistant's message.", param)
        message["tool_calls"] = [_read_call(call, f"{param}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return message


def _type(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _is_content(value: Any) -> bool:
    """Whether it is meant as text or as parts. A part holds its payload under its type's name, or as a `source`."""

    def is_part(part: Any) -> bool:
        return isinstance(part, str) or (
            isinstance(part, dict) and bool(part.keys() & {"text", "source", str(_type(part))})
        )

    return isinstance(value, str) or (isinstance(value, list | tuple) and all(map(is_part, value)))


def _read_thought(part: dict[str, Any], param: str) -> str:
    return _read_content(part.get("thinking") or part.get("text") or part.get("reasoning") or "", param, "")


def _read_content(content: Any, param: str, separator: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"'{param}' must be a string or a list of text parts.", param)
    return separator.join(_read_part(part, f"{param}[{index}]") for index, part in enumerate(content))


def _read_part(part: Any, param: str) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type", "text")) if isinstance(part, dict) else "text"
    if kind not in _TEXT_OF_PART:
        raise RequestError(f"'{param}' has the type {kind[:40]!r}, but this model reads text only.", param)
    if not isinstance(part, dict) or not isinstance(part.get(_TEXT_OF_PART[kind]), str):
        raise RequestError(f'\'{param}\' must be {{"type": "text", "text": "..."}}.', param)
    return part[_TEXT_OF_PART[kind]]


def _read_call(call: Any, param: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError(f"'{param}' must have a 'function' with a 'name' and 'arguments'.", param)
    function = {"name": function["name"], "arguments": _read_arguments(function.get("arguments"), param)}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _read_arguments(given: Any, param: str) -> dict[str, Any]:
    """Never refused: a reply that `max_tokens` cut short stays in the history for good, and so may another model's."""
    value = given
    for _ in range(2):  # some clients encode twice
        if isinstance(value, str):
            value = _read_start_of_json(value, param) if value.strip() else None
    return value if isinstance(value, dict) else {} if value in (None, []) else {"arguments": given}


def _read_start_of_json(text: str, param: str) -> Any:
    """The text itself if it does not begin as JSON."""
    with suppress(ValueError, RecursionError):
        return clean_json(json.loads(text, strict=False), param)
    with suppress(ValueError):
        return clean_json(from_json(text, allow_partial="trailing-strings"), param)
    return text


def split_reasoning(message: Message, writes_tags: bool) -> Message:
    """Clients with no field for reasoning send it back in the content.

    If the model itself `writes_tags`, the prompt may have held the opening one. If not, a lone `</think>` is text.
    """
    reasoning, closed, answer = message["content"].partition(END_THINK)
    opened = reasoning.lstrip().startswith(THINK)
    if message["role"] != "assistant" or not (
        opened or (writes_tags and closed and THINK not in reasoning and "reasoning" not in message)
    ):
        return message
    reasoning = message.get("reasoning") or (reasoning.lstrip().removeprefix(THINK) if opened else reasoning)
    return message | {"content": answer, "reasoning": reasoning, "reasoning_content": reasoning}


def calls_of(message: Message) -> list[tuple[str, dict[str, Any]]]:
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]


def sort_results(messages: list[Message]) -> list[Message]:
    """Puts each run of tool results in the order of its calls, since most formats match them by position."""
    order: dict[str, int] = {}
    keys, run = [], 0
    for message in messages:
        if message["role"] == "tool":
            keys.append((run, order.get(message.get("tool_call_id", ""), len(order))))
            continue
        run += 1
        keys.append((run, -1))
        if "tool_calls" in message:
            order = {call["id"]: index for index, call in enumerate(message["tool_calls"])}
    return [messages[index] for index in sorted(range(len(messages)), key=keys.__getitem__)]


def number_calls(messages: list[Message], form: ToolFormat) -> None:
    """Gives calls and their results the ids that the model itself writes."""
    count = 0
    unanswered: dict[str, list[str]] = {}  # the new ids of each old one, which a client may have used twice
    for message in messages:
        if "tool_calls" in message:
            unanswered = {}
        for call in message.get("tool_calls", ()):
            old, call["id"] = call["id"], form.header(call["function"]["name"], count)
            unanswered.setdefault(old, []).append(call["id"])
            count += 1
        if message["role"] == "tool" and (ids := unanswered.get(message.get("tool_call_id", ""))):
            message["tool_call_id"] = ids.pop(0)


class Disarmer:
    """Keeps the control tokens that a request spells out from acting as control tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._all = tokenizer.control_set.disarm
        # A system prompt may teach the reply's markers, and an assistant's message may hold its own.
        self._all_but_reply_markers = MarkerSet(tokenizer.controls.keys() - set(REPLY_MARKERS)).disarm

    def value(self, value: Any) -> Any:
        return map_strings(value, self._all)

    def message(self, message: Message, takes_markers: bool) -> Message:
        trusted = takes_markers and message["role"] in ("system", "developer", "assistant")
        disarm: Callable[[str], str] = self._all_but_reply_markers if trusted else self._all
        return self.value(message | {"content": ""}) | {"content": disarm(message["content"])}
