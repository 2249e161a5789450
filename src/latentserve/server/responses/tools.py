"""A request's tools. The models know only functions, so custom tools and namespaces are shown to them as such."""

import json
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import FailFast, Field

from latentserve.errors import RequestError
from latentserve.server.service import Json
from latentserve.server.turns.fields import Node, by_type
from latentserve.server.turns.transcript import allowed_choice, function_tool, named_choice
from latentserve.text.json_input import well_formed

HOSTED = "is a tool that OpenAI hosts or defines. Leave it out, or declare it as a function"
_BY_TYPE = Field(discriminator="type")
_INPUT_START = re.compile(r'[^:]*:\s*"')
# As much of a JSON string as can be decoded: it ends neither inside an escape nor after half of a surrogate pair.
_HIGH, _LOW = r"\\u[dD][89abAB]..", r"\\u[dD][c-fC-F].."
_CHARACTER = r'[^"\\]|\\[^u]|\\u....'
_CHARACTERS = re.compile(rf'(?:{_HIGH}(?:{_LOW}|(?="|{_CHARACTER}))|(?!{_HIGH})(?:{_CHARACTER}))*+')


class FunctionTool(Node):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class InputFormat(Node):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Node):
    """Its input is free text."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: InputFormat = InputFormat()

    @property
    def parameters(self) -> Json:
        text = {"type": "string", "description": "The whole input of the tool, as plain text."}
        if self.format.definition and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format.definition:
            text["description"] += f" It must follow this Lark grammar:\n{self.format.definition}"
        return {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}


class Namespace(Node):
    type: Literal["namespace"]
    name: str = Field(max_length=256)
    description: str = ""
    tools: Annotated[list[Annotated[FunctionTool | CustomTool, _BY_TYPE, by_type(HOSTED)]], FailFast()]


Tool = Annotated[
    FunctionTool | CustomTool | Namespace,
    _BY_TYPE,
    by_type(f'{HOSTED}. In Codex\'s config.toml, that is web_search = "disabled"'),
]


class NamedChoice(Node):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Node):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Annotated[NamedChoice, _BY_TYPE, by_type(HOSTED)]], FailFast()]


class Callee(NamedTuple):
    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    """As the model reads and writes it."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def read_tools(tools: list[Tool]) -> tuple[list[Json], dict[str, Callee]]:
    """The functions that the model is shown, and the client's tool for each of their names."""
    functions = []
    callees: dict[str, Callee] = {}
    for entry in tools:
        members, namespace = (entry.tools, entry.name) if isinstance(entry, Namespace) else ([entry], None)
        for tool in members:
            name, callee = flat_name(tool.name, namespace), Callee(tool.name, namespace, isinstance(tool, CustomTool))
            if callees.setdefault(name, callee) != callee:
                raise RequestError(f"Two different tools are named {name[:80]!r}. Rename one.", "tools")
            description = tool.description
            if namespace and entry.description and tool is members[0]:  # once is enough
                description = f"{entry.description}\n\n{description or ''}"
            strict = isinstance(tool, FunctionTool) and tool.strict
            functions.append(function_tool(name, description, tool.parameters, strict))
    return functions, callees


def read_choice(choice: str | NamedChoice | AllowedTools) -> str | Json:
    if isinstance(choice, AllowedTools):
        return allowed_choice(choice.mode, [flat_name(tool.name, tool.namespace) for tool in choice.tools])
    return choice if isinstance(choice, str) else named_choice(flat_name(choice.name, choice.namespace))


class InputReader:
    """A custom tool's input, from the arguments `{"input": "..."}` as they stream."""

    def __init__(self) -> None:
        self._pending, self._is_inside = "", False

    def push(self, arguments: str) -> str:
        self._pending += arguments
        if not self._is_inside:
            if not (start := _INPUT_START.match(self._pending)):
                return ""
            self._pending, self._is_inside = self._pending[start.end() :], True
        whole = _CHARACTERS.match(self._pending)
        assert whole is not None
        self._pending = self._pending[whole.end() :]
        return well_formed(json.loads(f'"{whole[0]}"', strict=False))
