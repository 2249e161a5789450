"""A request's `tools` and `tool_choice`, checked."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from latentserve.errors import RequestError
from latentserve.text.grammar.schema import Schema
from latentserve.text.json_input import check_json

MAX_TOOLS = 1024
# Wider than OpenAI's rule, as vLLM has none. What is left out would end the name in some wire format.
_NAME = re.compile(r'[^\x00-\x1f"<>\\]{1,256}')
Tools = dict[str, Schema]  # the schema of the arguments, by the tool's name


@dataclass(frozen=True)
class ToolChoice:
    """A named choice is "required", with one tool and no parallel calls."""

    mode: Literal["none", "auto", "required"]
    tools: Tools  # those that may be called
    parallel: bool = True
    # A call may have an undeclared name, for the client to refuse. Held to the declared ones, it would call another.
    any_name: bool = False

    def loosened(self) -> "ToolChoice | None":
        """With any arguments for the later half of the tools that are neither strict nor free yet. None if none is."""
        held = [name for name, schema in self.tools.items() if schema.source and not schema.strict]
        freed = {name: replace(self.tools[name], source={}) for name in held[len(held) // 2 :]}
        return replace(self, tools=self.tools | freed) if freed else None


def read_tools(definitions: Any, param: str = "tools") -> Tools:
    if definitions is None:
        return {}
    if not isinstance(definitions, list | tuple) or len(definitions) > MAX_TOOLS:
        raise RequestError(f"'{param}' must be a list of at most {MAX_TOOLS} tools.", param)
    check_json(definitions, param)
    tools: Tools = {}
    for index, definition in enumerate(definitions):
        name, schema = _read_tool(definition, f"{param}[{index}]")
        if tools.setdefault(name, schema) != schema:
            raise RequestError(f"Two different tools are named {name!r}. Rename one.", param)
    return tools


def _read_tool(definition: Any, param: str) -> tuple[str, Schema]:
    function = _function(definition)
    if function is None:
        raise RequestError(f'\'{param}\' must be {{"type": "function", "function": {{"name": ...}}}}.', param)
    name, source, strict = function["name"], function.get("parameters"), function.get("strict") is True
    if not _NAME.fullmatch(name):
        raise RequestError(
            f"The name of '{param}' must have 1 to 256 characters, and no quote, angle bracket, backslash or "
            "control character.",
            param,
        )
    source = source or {"properties": {}}
    schema = Schema(source, strict, f"the tool {name!r}", "tools", is_arguments=True, closed=strict)
    if not isinstance(source, dict) or source.get("type", "object") not in ("object", ["object"]):
        schema.skip("type", "the parameters must be a schema of type 'object'")
        return name, replace(schema, source=source | {"type": "object"} if isinstance(source, dict) else {})
    return name, schema


def _function(value: Any) -> dict[str, Any] | None:
    """The body of a tool or of a named choice."""
    if not isinstance(value, dict) or value.get("type", "function") != "function":
        return None
    function = value.get("function")
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def read_tool_choice(choice: Any, tools: Tools, parallel: bool) -> ToolChoice:
    if choice == "none" or (choice in (None, "auto") and not tools):
        return ToolChoice("none", {})
    if not tools:
        raise RequestError("'tool_choice' needs 'tools'. Add them, or leave it out.", "tool_choice")
    if choice in (None, "auto"):
        return ToolChoice("auto", tools, parallel, any_name=not all(schema.strict for schema in tools.values()))
    if choice == "required":
        return ToolChoice("required", _closed(tools), parallel)
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return ToolChoice("required", _closed(_named([choice], tools)), parallel=False)
    allowed = choice.get("allowed_tools")
    mode, listed = (allowed.get("mode", "auto"), allowed.get("tools")) if isinstance(allowed, dict) else (None, None)
    if mode not in ("auto", "required") or not isinstance(listed, list | tuple) or (mode != "auto" and not listed):
        raise RequestError(
            '\'tool_choice.allowed_tools\' must be {"mode": "auto" or "required", "tools": [...]}.', "tool_choice"
        )
    if mode == "required":
        return ToolChoice("required", _closed(_named(listed, tools)), parallel)
    return ToolChoice("auto" if listed else "none", _named(listed, tools), parallel)


def _named(choices: Any, tools: Tools) -> Tools:
    named = {}
    for function in map(_function, choices):
        if function is None:
            raise RequestError(
                '\'tool_choice\' must be "none", "auto", "required", {"type": "function", "function": {"name": ...}} '
                "or of type allowed_tools, with a list of those.",
                "tool_choice",
            )
        if (name := function["name"]) not in tools:
            raise RequestError(f"'tool_choice' names {name[:80]!r}, which is not in 'tools'.", "tool_choice")
        named[name] = tools[name]
    return named


def _closed(tools: Tools) -> Tools:
    """A model that is made to call may have nothing to say, and would fill the reply with invented arguments."""
    return {name: replace(schema, closed=True) for name, schema in tools.items()}
