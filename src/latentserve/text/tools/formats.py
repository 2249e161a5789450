"""Each family's wire format for tool calls, described once for writing, constraining and reading it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from latentserve.errors import RequestError
from latentserve.text.grammar.lark import ANYTHING, GrammarWriter, check_schema, either, quoted
from latentserve.text.json_input import to_json
from latentserve.text.tokenizer.markers import DSML
from latentserve.text.tools.declarations import Tool
from latentserve.text.tools.reader import Reader, Reading, Sink
from latentserve.text.tools.schemas import Argument

# Announces a call by its name, and returns where the JSON of its arguments goes.
OpenCall = Callable[[str], Sink]


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """Calls are `lead section_begin pad CALL (between CALL)* pad section_end`.

    A CALL is `call_begin before_name NAME after_name ARGUMENTS before_end call_end`.
    """

    lead: str = ""
    section_begin: str = ""
    pad: str = ""
    between: str = ""
    section_end: str = ""
    call_begin: str
    before_name: str = ""
    numbered: bool = False  # `:N` follows the name, and the header is the call's id
    after_name: str = ""
    before_end: str = ""
    call_end: str

    @property
    def opener(self) -> str:
        """The marker at which content ends."""
        return self.section_begin or self.call_begin

    def header(self, name: str, number: int) -> str:
        return self.before_name + name + (f":{number}" if self.numbered else "")

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """From names and arguments."""
        written = self.between.join(
            f"{self.call_begin}{self.header(name, number)}{self.after_name}"
            f"{self._write_arguments(arguments)}{self.before_end}{self.call_end}"
            for number, (name, arguments) in enumerate(calls)
        )
        return f"{self.lead}{self.section_begin}{self.pad}{written}{self.pad}{self.section_end}"

    def grammar(self, writer: GrammarWriter, tools: Iterable[Tool], parallel: bool) -> str:
        """For what follows the opener."""
        call = writer.rule(f"{either(self._call(writer, tool) for tool in tools)} {writer.literal(self.call_end)}")
        begin, pad = writer.literal(self.call_begin), writer.literal(self.pad)
        more = f"({writer.optional(self.between)} {begin} {call})*" if parallel else ""
        if not self.section_begin:
            return f"{call} {more}"
        return f"{pad} {begin} {call} {more} {pad} {writer.literal(self.section_end)}"

    def _call(self, writer: GrammarWriter, tool: Tool) -> str:
        header = self.before_name + tool.name
        if self.numbered:
            head = f"{writer.literal(header + ':')} /[0-9]{{1,6}}/ {writer.literal(self.after_name)}"
        else:
            head = writer.literal(header + self.after_name)
        return f"{head} {self._arguments_grammar(writer, tool)} {writer.literal(self.before_end)}"

    def read(self, reader: Reader, tools: Mapping[str, Tool], open_call: OpenCall) -> Reading[None]:
        """Reads from just after the opener to the end of the section, or of the call where there are none."""
        if not self.section_begin:
            yield from self._read_call(reader, tools, open_call)
            return
        while (yield from reader.until([self.call_begin, self.section_end])) == self.call_begin:
            yield from self._read_call(reader, tools, open_call)

    def _name(self, header: str) -> str:
        name = header.removeprefix(self.before_name)
        return name.rsplit(":", 1)[0] if self.numbered else name

    @abstractmethod
    def _write_arguments(self, arguments: Any) -> str: ...

    @abstractmethod
    def _arguments_grammar(self, writer: GrammarWriter, tool: Tool) -> str: ...

    @abstractmethod
    def _read_call(self, reader: Reader, tools: Mapping[str, Tool], open_call: OpenCall) -> Reading[None]: ...


class JsonFormat(ToolFormat):
    """The arguments are one JSON object."""

    def _write_arguments(self, arguments: Any) -> str:
        return arguments if isinstance(arguments, str) else to_json(arguments)

    def _arguments_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        return writer.json(tool.schema, tool.strict)

    def _read_call(self, reader: Reader, tools: Mapping[str, Tool], open_call: OpenCall) -> Reading[None]:
        header, _ = yield from reader.collect([self.after_name])
        yield from reader.json_container(open_call(self._name(header)))
        yield from reader.until([self.call_end])


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(ToolFormat):
    """An argument is `key_begin KEY key_end VALUE value_end after_value`. Strings are raw, other values JSON."""

    key_begin: str
    key_end: str
    value_end: str
    after_value: str = ""

    def _write_arguments(self, arguments: Any) -> str:
        tags = [
            f"{self.key_begin}{key}{self.key_end}{self._value_begin(isinstance(value, str))}"
            f"{value if isinstance(value, str) else to_json(value)}{self.value_end}"
            for key, value in arguments.items()
        ]
        return self.after_value.join(tags) + self.after_value

    def _arguments_grammar(self, writer: GrammarWriter, tool: Tool) -> str:
        check_schema(tool.schema, "tools", tool.strict)
        if not tool.signatures:
            raise RequestError(f"No arguments fit the schema of the tool {tool.name!r}. Correct it.", "tools")
        options = []
        for arguments in tool.signatures:
            names = [argument.name for argument in arguments if argument.name is not None]
            tags = [self._tag(writer, argument, names, tool.argument_types(argument.name)) for argument in arguments]
            options.append(" ".join(tags) or '""')
        # DeepSeek's encoder leaves an empty line in a call without arguments.
        return f"{either(options)} {writer.optional(self.after_value)}"

    def _tag(self, writer: GrammarWriter, argument: Argument, names: list[str], types: frozenset[str]) -> str:
        if argument.name is None:
            unlisted = rf'/[^"<>\x00-\x1f]+/ & ~{either(map(quoted, ["", *names]))}'
            key, repeat = writer.text_until(self.key_end, unlisted), "*"
        elif self.key_end in argument.name + self.key_end[:-1]:
            raise RequestError(f"This model cannot write an argument named {argument.name!r}. Rename it.", "tools")
        else:
            key, repeat = writer.text_until(self.key_end, quoted(argument.name)), "" if argument.required else "?"
        values = []
        if argument.raw is not None:
            raw = writer.text_until(self.value_end, self._unambiguous(argument.raw, types))
            values.append(f"{writer.literal(self._value_begin(True))} {raw}")
        if argument.schema is not None:
            value = writer.json(argument.schema, strict=False, one_line=True)  # strictness is checked above
            values.append(f"{writer.literal(self._value_begin(False))} {value} {writer.literal(self.value_end)}")
        return f"({writer.literal(self.key_begin)} {key} {either(values)} {writer.literal(self.after_value)}){repeat}"

    def _read_call(self, reader: Reader, tools: Mapping[str, Tool], open_call: OpenCall) -> Reading[None]:
        header, marker = yield from reader.collect([self.key_begin, self.call_end])
        name = self._name(header).rsplit(self.after_name, 1)[0] if self.after_name else self._name(header)
        sink, separator = open_call(name), ""
        sink("{")
        while marker == self.key_begin:
            key, _ = yield from reader.collect([self.key_end])
            sink(f"{separator}{to_json(key)}: ")
            yield from self._read_value(reader, tools.get(name), key, sink)
            marker, separator = (yield from reader.until([self.key_begin, self.call_end])), ", "
        sink("}")

    def _read_raw(self, reader: Reader, sink: Sink) -> Reading[None]:
        sink('"')
        yield from reader.until([self.value_end], lambda piece: sink(to_json(piece)[1:-1]))
        sink('"')

    def _read_json(self, reader: Reader, sink: Sink) -> Reading[None]:
        if (yield from reader.peek()) in "[{":
            yield from reader.json_container(sink)
        yield from reader.until([self.value_end], sink)

    def _unambiguous(self, raw: str, types: frozenset[str]) -> str:
        return raw

    @abstractmethod
    def _value_begin(self, is_string: bool) -> str: ...

    @abstractmethod
    def _read_value(self, reader: Reader, tool: Tool | None, key: str, sink: Sink) -> Reading[None]: ...


class DsmlFormat(TaggedFormat):
    """An attribute says whether the value is a string."""

    def _value_begin(self, is_string: bool) -> str:
        return f'{json.dumps(is_string)}">'

    def _read_value(self, reader: Reader, tool: Tool | None, key: str, sink: Sink) -> Reading[None]:
        is_string = (yield from reader.until(['true">', 'false">'])) == 'true">'
        yield from self._read_raw(reader, sink) if is_string else self._read_json(reader, sink)


_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_SCALARS = {"null": "null", "boolean": "true|false", "integer": _NUMBER, "number": _NUMBER}
_BRACKETS = {"array": "[", "object": "{"}


class GlmFormat(TaggedFormat):
    """Only the schema tells `1` from `"1"`. Where it allows both, what reads as JSON is JSON."""

    def _value_begin(self, is_string: bool) -> str:
        return "<arg_value>"

    def _unambiguous(self, raw: str, types: frozenset[str]) -> str:
        # A scalar followed by `<` is out too, or the greedy lexer would read on into the closing tag.
        taken = [f'/{_SCALARS[kind]}/ ("<" {ANYTHING})?' for kind in sorted(types & _SCALARS.keys())]
        taken += [f"{quoted(_BRACKETS[kind])} {ANYTHING}" for kind in sorted(types & _BRACKETS.keys())]
        return f"{raw} & ~{either(taken)}" if taken else raw

    def _read_value(self, reader: Reader, tool: Tool | None, key: str, sink: Sink) -> Reading[None]:
        types = tool.argument_types(key) if tool else frozenset()
        scalars = [_SCALARS[kind] for kind in types & _SCALARS.keys()]
        yield from reader.until(["<arg_value>"])
        first = yield from reader.peek()
        if any(_BRACKETS.get(kind) == first for kind in types):
            yield from self._read_json(reader, sink)
        elif scalars and first in "-0123456789tfn":
            text, _ = yield from reader.collect([self.value_end])
            sink(text if re.fullmatch("|".join(scalars), text) else to_json(text))
        else:
            yield from self._read_raw(reader, sink)


def _dsml(section: str) -> DsmlFormat:
    return DsmlFormat(
        lead="\n\n",
        section_begin=f"<{DSML}{section}>",
        pad="\n",
        between="\n",
        section_end=f"</{DSML}{section}>",
        call_begin=f"<{DSML}invoke",
        before_name=' name="',
        after_name='">\n',
        call_end=f"</{DSML}invoke>",
        key_begin=f'<{DSML}parameter name="',
        key_end='" string="',
        value_end=f"</{DSML}parameter>",
        after_value="\n",
    )


_DEEPSEEK_MARKERS: dict[str, Any] = {
    "section_begin": "<｜tool▁calls▁begin｜>",
    "section_end": "<｜tool▁calls▁end｜>",
    "call_begin": "<｜tool▁call▁begin｜>",
    "call_end": "<｜tool▁call▁end｜>",
}
DEEPSEEK_V3 = JsonFormat(
    **_DEEPSEEK_MARKERS,
    between="\n",
    before_name="function<｜tool▁sep｜>",
    after_name="\n```json\n",
    before_end="\n```",
)
DEEPSEEK_V31 = JsonFormat(**_DEEPSEEK_MARKERS, after_name="<｜tool▁sep｜>")
DEEPSEEK_V32 = _dsml("function_calls")
DEEPSEEK_V4 = _dsml("tool_calls")
KIMI = JsonFormat(
    section_begin="<|tool_calls_section_begin|>",
    section_end="<|tool_calls_section_end|>",
    call_begin="<|tool_call_begin|>",
    before_name="functions.",
    numbered=True,
    after_name="<|tool_call_argument_begin|>",
    call_end="<|tool_call_end|>",
)
GLM = GlmFormat(
    call_begin="<tool_call>",
    call_end="</tool_call>",
    key_begin="<arg_key>",
    key_end="</arg_key>",
    value_end="</arg_value>",
)
# Also for the models that have no format of their own.
HERMES = JsonFormat(
    between="\n",
    call_begin="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    before_end="}\n",
    call_end="</tool_call>",
)
# By vLLM's names for its parsers.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": DEEPSEEK_V31,
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": DEEPSEEK_V4,
    "glm45": GLM,
    "glm47": GLM,
    "hermes": HERMES,
    "kimi_k2": KIMI,
}


def detect_tool_format(template: str, vocabulary: Mapping[str, int]) -> ToolFormat:
    """By the markers that the template writes, or else by those that the vocabulary holds."""
    if DEEPSEEK_V3.opener in template and "```json" not in template:
        return DEEPSEEK_V31
    signs = {
        f"{DSML}function_calls": DEEPSEEK_V32,
        f"{DSML}tool_calls": DEEPSEEK_V4,
        DEEPSEEK_V3.opener: DEEPSEEK_V3,
        KIMI.opener: KIMI,
        GLM.key_begin: GLM,
        HERMES.opener: HERMES,
    }
    return next((form for source in (template, vocabulary) for sign, form in signs.items() if sign in source), HERMES)
