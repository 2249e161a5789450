"""The prompt of Kimi K3 and K3.1, which are published without a chat template.

The fixed wording is Moonshot AI's. The models were trained on it.
"""

import json
from typing import Any

from latentserve.errors import RequestError
from latentserve.text.chat.conversation import Message, calls_of
from latentserve.text.tokenizer.markers import SEAM
from latentserve.text.tools.formats import KIMI_K3
from latentserve.text.tools.xtml import element, opening, tools_element

_END = "<|end_of_msg|>"
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
_MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\nHere are the specs for the extended tools.\n\n"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_INVOKED = "The system is invoked with `{}={}`.\n"
_CHOICES = {
    "required": "You MUST call tools in the next message.",
    "none": "You MUST NOT call any tools in the next message.",
}
_RAW_JSON = "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
_SCHEMA = "\nThe JSON data must match the following schema:\n"


class K3Prompt:
    """Stands in for a `ChatTemplate`. All reasoning is kept, and the request's options become system messages."""

    part_separator = SEAM
    shows_tools = True
    sorts_tool_keys = False
    takes_typed_markers = False
    tool_format = KIMI_K3

    def __init__(self, knows_medium: bool) -> None:
        """An effort that the model does not know is taken as the next one up."""
        self._efforts = {"minimal": "low", "low": "low", "medium": "medium" if knows_medium else "high", "high": "high"}
        self._efforts |= dict.fromkeys(("xhigh", "max", "none"), "max")  # another switch may overrule "none"

    def render(self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]) -> str:
        thinking = variables.get("thinking_mode") != "chat"
        pieces = [_notice("tool-declare", _TOOLS + _json_block(tools))] if tools else []
        if thinking:
            pieces.append(_notice("thinking-effort", _EFFORT.format(self._effort(variables))))
        calls: list[dict[str, Any]] = []  # of the latest reply
        answered = 0
        for message in messages:
            if message["role"] == "assistant":
                calls, answered = message.get("tool_calls", []), 0
            if message["role"] == "tool":
                name, answered = _tool_name(message, calls, answered), answered + 1
                pieces.append(_message(message["content"], role="tool", tool=name, index=answered))
            else:
                pieces.append(_turn(message, thinking))
        if (choice := str(variables.get("tool_choice"))) in _CHOICES:
            pieces.append(_notice("tool-choice", _INVOKED.format("tool_choice", choice) + _CHOICES[choice]))
        pieces.append(_format_notice(variables.get("response_format")))
        if variables["add_generation_prompt"]:
            pieces.append(opening("message", role="assistant") + opening("think" if thinking else "response"))
        return "".join(pieces)

    def _effort(self, variables: dict[str, Any]) -> str:
        effort = variables.get("thinking_effort", variables.get("reasoning_effort", "max"))
        if str(effort) not in self._efforts:
            raise RequestError("'thinking_effort' must be low, medium, high or max.", "chat_template_kwargs")
        return self._efforts[effort]


def _turn(message: Message, thinking: bool) -> str:
    role, body = message["role"], message["content"]
    if role == "latest_reminder":
        raise RequestError("This model has no role 'latest_reminder'. Use 'system'.", "messages")
    if role == "assistant":
        reasoning = message.get("reasoning", "")
        think = element("think", reasoning if reasoning.strip() else "") if thinking else ""
        body = think + element("response", body) + (tools_element(calls_of(message)) if "tool_calls" in message else "")
    name = {"name": message["name"]} if message.get("name") else {}
    text = _message(body, role="system" if role == "developer" else role, **name)
    if role in ("system", "developer") and message.get("tools"):
        return _notice("tool-declare", _MORE_TOOLS + _json_block(message["tools"])) + (text if body else "")
    return text


def _tool_name(result: Message, calls: list[dict[str, Any]], position: int) -> str:
    """By the call's id, by the result's own word, or by position. A trimmed history may have lost the call."""
    matching = [call for call in calls if call["id"] == result.get("tool_call_id")]
    if not matching and (name := result.get("tool") or result.get("name")):
        return str(name)
    call = calls[position] if position < len(calls) and len(matching) != 1 else next(iter(matching), None)
    return call["function"]["name"] if call else "unknown"


def _format_notice(form: Any) -> str:
    """From OpenAI's `response_format`."""
    kind = form.get("type") if isinstance(form, dict) else form
    if kind not in ("json_object", "json_schema"):
        return ""
    text = _INVOKED.format("response_format", kind) + _RAW_JSON
    if kind == "json_schema":
        described = form.get("json_schema") if isinstance(form, dict) else None
        if not isinstance(described, dict):
            raise RequestError("'response_format' needs a 'json_schema' with a 'schema'.", "chat_template_kwargs")
        text += _SCHEMA + _json_block(described.get("schema", described))
    return _notice("response-format", text)


def _message(body: str, **attributes: object) -> str:
    return element("message", body, **attributes) + _END


def _notice(kind: str, body: str) -> str:
    return _message(body, role="system", type=kind)


def _json_block(value: Any) -> str:
    return f"```json\n{json.dumps(value, ensure_ascii=False, separators=(',', ':'), sort_keys=True)}\n```"
