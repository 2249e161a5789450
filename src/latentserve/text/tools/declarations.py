"""A request's `tools` and `tool_choice`, checked."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

from latentserve.errors import RequestError
from latentserve.text.json_input import check_json
from latentserve.text.tools.schemas import Argument, signatures, without_unsupported_patterns

MAX_TOOLS = 1024
# Wider than OpenAI's rule, as vLLM has none. What is left out would end the name in some wire format.
_NAME = re.compile(r'[^\x00-\x1f"<>\\]{1,256}')


@dataclass(frozen=True)
class Tool:
    name: str
    schema: dict[str, Any]  # of the arguments; always an object
    strict: bool  # refuse what the grammar cannot enforce

    @cached_property
    def signatures(self) -> list[list[Argument]]:
        return signatures(self.schema, self.strict)

    def argument_types(self, name: str | None) -> frozenset[str]:
        """The JSON types that an argument may have. None stands for the unlisted ones."""
        return self._types.get(name) or self._types.get(None, frozenset())

    @cached_property
    def _types(self) -> dict[str | None, frozenset[str]]:
        types: dict[str | None, frozenset[str]] = {}
        for argument in chain.from_iterable(self.signatures):
            types[argument.name] = argument.types.union(types.get(argument.name, ()))
        return types


@dataclass(frozen=True)
class ToolChoice:
    """A named choice is "required", with one tool and no parallel calls."""

    mode: Literal["none", "auto", "required"]
    tools: dict[str, Tool]  # those that may be called, by name
    parallel: bool = True


def read_tools(definitions: Any, param: str = "tools") -> dict[str, Tool]:
    if definitions is None:
        return {}
    if not isinstance(definitions, list | tuple) or len(definitions) > MAX_TOOLS:
        raise RequestError(f"'{param}' must be a list of at most {MAX_TOOLS} tools.", param)
    check_json(definitions, param)
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        tool = _read_tool(definition, f"{param}[{index}]")
        if tools.setdefault(tool.name, tool) != tool:
            raise RequestError(f"Two different tools are named {tool.name!r}. Rename one.", param)
    return tools


def _read_tool(definition: Any, param: str) -> Tool:
    function = _function(definition)
    if function is None:
        raise RequestError(f'\'{param}\' must be {{"type": "function", "function": {{"name": ...}}}}.', param)
    name, schema = function["name"], function.get("parameters")
    if not _NAME.fullmatch(name):
        raise RequestError(
            f"The name of '{param}' must have 1 to 256 characters, and no quote, angle bracket, backslash or "
            "control character.",
            param,
        )
    if schema is None or schema == {}:
        schema = {"properties": {}}
    if not isinstance(schema, dict) or schema.get("type", "object") not in ("object", ["object"]):
        raise RequestError(f"The 'parameters' of the tool {name!r} must be a JSON schema of type 'object'.", param)
    strict, schema = function.get("strict") is True, _closed(schema | {"type": "object"})
    return Tool(name, schema if strict else without_unsupported_patterns(schema), strict)


def _function(value: Any) -> dict[str, Any] | None:
    """The body of a tool or of a named choice."""
    if not isinstance(value, dict) or value.get("type", "function") != "function":
        return None
    function = value.get("function")
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema allows unlisted keys by default, but a function does not expect invented arguments."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    if schema.keys() & {
        "additionalProperties",
        "patternProperties",
        "minProperties",
        "$ref",
        "allOf",
        "anyOf",
        "oneOf",
    }:
        return schema
    unlisted = {name: True for name in required if isinstance(name, str) and name not in properties}
    return schema | {"properties": properties | unlisted, "additionalProperties": False}


def read_tool_choice(choice: Any, tools: dict[str, Tool], parallel: bool) -> ToolChoice:
    if choice == "none" or (choice in (None, "auto") and not tools):
        return ToolChoice("none", {})
    if not tools:
        raise RequestError("'tool_choice' needs 'tools'. Add them, or leave it out.", "tool_choice")
    if choice in (None, "auto", "required"):
        return ToolChoice(choice or "auto", tools, parallel)
    function = _function(choice)
    if function is None:
        raise RequestError(
            '\'tool_choice\' must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}.',
            "tool_choice",
        )
    if (name := function["name"]) not in tools:
        raise RequestError(f"'tool_choice' names {name[:80]!r}, which is not in 'tools'.", "tool_choice")
    return ToolChoice("required", {name: tools[name]}, parallel=False)
