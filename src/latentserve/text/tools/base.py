"""What all wire formats of tool calls share: sections, calls and names. And the formats whose arguments are JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from latentserve.text.grammar.json_rules import JsonRules
from latentserve.text.grammar.lark import NAME_CHARACTER, GrammarWriter, either, quoted
from latentserve.text.grammar.schema import Schema
from latentserve.text.json_input import to_json
from latentserve.text.tokenizer.markers import Channels
from latentserve.text.tools.declarations import ToolChoice, Tools
from latentserve.text.tools.reader import Reader, Reading, Sink

# Announces a call by its name, and returns where the JSON of its arguments goes.
OpenCall = Callable[[str], Sink]
UNDECLARED = Schema({}, strict=False, owner="an undeclared tool", param="tools", is_arguments=True)


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """Calls are `lead section_begin pad CALL (between CALL)* pad section_end`.

    A CALL is `call_begin before_name NAME after_name ARGUMENTS before_end call_end`. Models do leave the section's
    markers out, so a call counts without them.
    """

    channels: Channels = Channels()  # noqa: RUF009 (it is frozen)
    lead: str = ""
    section_begin: str = ""
    pad: str = ""
    between: str = ""
    section_end: str = ""
    other_sections: tuple[tuple[str, str], ...] = ()  # the markers of a related model, which this one slips into
    call_begin: str
    before_name: str = ""
    numbered: bool = False  # `:N` follows the name, and the header is the call's id
    after_name: str = ""
    before_end: str = ""
    call_end: str
    inner_markers: tuple[str, ...] = ()

    @property
    def opener(self) -> str:
        return self.section_begin or self.call_begin

    @property
    def sections(self) -> tuple[tuple[str, str], ...]:
        return ((self.section_begin, self.section_end), *self.other_sections) if self.section_begin else ()

    @property
    def openers(self) -> list[str]:
        """The markers with which calls begin. They end the reasoning too."""
        return [*(begin for begin, _ in self.sections), self.call_begin]

    @property
    def signs(self) -> list[str]:
        """With which markup begins, none with another. What opens no call is dropped."""
        return [*self.openers, *(end for _, end in self.sections), self.call_end, *self.inner_markers]

    @property
    def reserved(self) -> list[str]:
        """What a grammar keeps out of the text around calls, as `GrammarWriter.text` takes it."""
        return self.openers

    def header(self, name: str, number: int) -> str:
        return self.before_name + name + (f":{number}" if self.numbered else "")

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """From names and arguments."""
        written = self.between.join(
            f"{self.call_begin}{self.header(name, number)}{self.after_name}"
            f"{self._write_arguments(arguments)}{self.call_end}"
            for number, (name, arguments) in enumerate(calls)
        )
        return f"{self.lead}{self.section_begin}{self.pad}{written}{self.pad}{self.section_end}"

    def grammar(self, writer: GrammarWriter, choice: ToolChoice, in_text: bool, spelled: bool) -> str:
        """For one or more calls. In text a section may be empty. If `spelled`, the opener need not be a token."""

        def opener(marker: str) -> str:
            return either(dict.fromkeys([writer.literal(marker), *([quoted(marker)] if spelled else [])]))

        values = JsonRules(writer)
        rest = self._number_grammar(writer)
        after = ":" if self.numbered else self.after_name
        # A name is one lexeme with what ends it, as it may be the start of another name.
        heads = [(writer.literal(self._spell(name) + after), schema) for name, schema in choice.tools.items()]
        if choice.any_name:
            heads.append((f"{writer.other_name(NAME_CHARACTER, choice.tools)} {writer.literal(after)}", UNDECLARED))
        calls = [f"{head} {rest} {self._arguments_grammar(writer, values, schema)}" for head, schema in heads]
        call = writer.rule(f"{writer.literal(self.before_name)} {either(calls)}")
        begin, pad = writer.literal(self.call_begin), writer.optional(self.pad)
        more = f"({writer.optional(self.between)} {begin} {call})*" if choice.parallel else ""
        if not self.sections:
            return writer.rule(f"{opener(self.call_begin)} {call} {more}")
        section = f"{either(opener(marker) for marker, _ in self.sections)} {pad}"
        end = f"{pad} {either(writer.literal(marker) for _, marker in self.sections)}"
        filled = f"({section} {begin} | {opener(self.call_begin)}) {call} {more} ({end})?"
        return writer.rule(f"{filled} | {section} {end}" if in_text else filled)

    def read(self, marker: str, reader: Reader, tools: Tools, open_call: OpenCall) -> Reading[None]:
        """Reads what one of the signs, or of the openers, has begun, up to the end of one call."""
        if marker != self.call_begin and marker in self.openers:
            marker = yield from reader.until([self.call_begin, *(end for _, end in self.sections)])
        if marker == self.call_begin:
            yield from self._read_call(reader, tools, open_call)

    def _spell(self, name: str) -> str:
        """A tool's name or an argument's key, as it is written."""
        return name

    def _unspell(self, text: str) -> str:
        return text

    def _number_grammar(self, writer: GrammarWriter) -> str:
        """For the rest of the header, after the name and what ends it."""
        return f"/[0-9]{{1,6}}/ {writer.literal(self.after_name)}" if self.numbered else ""

    def _name(self, header: str) -> str:
        name = header.removeprefix(self.before_name)
        return name.rsplit(":", 1)[0] if self.numbered else name

    @abstractmethod
    def _write_arguments(self, arguments: Any) -> str:
        """Up to `call_end`."""

    @abstractmethod
    def _arguments_grammar(self, writer: GrammarWriter, values: JsonRules, schema: Schema) -> str:
        """With `call_end`."""

    @abstractmethod
    def _read_call(self, reader: Reader, tools: Tools, open_call: OpenCall) -> Reading[None]: ...


class JsonFormat(ToolFormat):
    """The arguments are one JSON object."""

    def _write_arguments(self, arguments: Any) -> str:
        return (arguments if isinstance(arguments, str) else to_json(arguments)) + self.before_end

    def _arguments_grammar(self, writer: GrammarWriter, values: JsonRules, schema: Schema) -> str:
        return f"{values.value(schema.values)} {writer.literal(self.before_end + self.call_end)}"

    def _read_call(self, reader: Reader, tools: Tools, open_call: OpenCall) -> Reading[None]:
        header, marker = yield from reader.collect([self.after_name, self.call_end])
        if marker == self.after_name:
            yield from reader.json_container(open_call(self._name(header)))
            yield from reader.until([self.call_end])
