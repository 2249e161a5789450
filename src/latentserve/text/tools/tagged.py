"""The wire formats that write each argument in a tag of its own. A string stands there raw, other values as JSON."""

import json
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from latentserve.text.grammar.json_rules import JsonRules, is_relaxable
from latentserve.text.grammar.lark import (
    ANYTHING,
    GrammarWriter,
    either,
    fault_of,
    is_sentence,
    quoted,
    times,
    without,
)
from latentserve.text.grammar.members import Punctuation, members
from latentserve.text.grammar.schema import Schema
from latentserve.text.grammar.strings import RAW_FORMATS, raw_search, raw_string
from latentserve.text.grammar.values import ANY, Object, String, Unlisted, Values
from latentserve.text.json_input import to_json
from latentserve.text.tokenizer.markers import DSML
from latentserve.text.tools.base import UNDECLARED, OpenCall, ToolFormat
from latentserve.text.tools.declarations import Tools
from latentserve.text.tools.reader import Reader, Reading, Sink

_KEY_CHARACTER = r'[^"<>\x00-\x1f]'  # of an argument that is not listed


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(ToolFormat):
    """An argument is `key_begin KEY key_end VALUE value_end after_value`."""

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

    def _arguments_grammar(self, writer: GrammarWriter, values: JsonRules, schema: Schema) -> str:
        # DeepSeek's encoder leaves an empty line in a call without arguments.
        end = writer.rule(f"{writer.optional(self.after_value)} {writer.literal(self.call_end)}")
        begin = writer.literal(self.key_begin)
        marks = Punctuation(end, begin, begin, end)

        def tags(owner: Object) -> str:
            if unwritable := [name for name in owner.listed if not self._can_write(name)]:
                schema.skip("properties", f"this model cannot write an argument named {unwritable[0]!r}")
                return self._arguments_grammar(writer, values, UNDECLARED)
            listed = {
                name: f"{writer.literal(self._spell(name) + self.key_end)} {self._value(writer, values, schema, each)}"
                for name, each in owner.listed.items()
                if each
            }
            unlisted = [
                f"{self._unlisted_key(writer, owner, kind)} {self._value(writer, values, schema, kind.values)}"
                for kind in owner.unlisted
                if kind.values
            ]
            return members(writer, owner, listed, unlisted, marks)

        return either(map(tags, schema.values.objects))

    def _can_write(self, key: str) -> bool:
        return self.key_end not in key + self.key_end[:-1]

    def _unlisted_key(self, writer: GrammarWriter, owner: Object, kind: Unlisted) -> str:
        listed = dict.fromkeys([*owner.listed, *map(self._spell, owner.listed)])
        if listed and not (kind.matching or kind.not_matching):
            return f"{writer.other_name(_KEY_CHARACTER, listed)} {writer.literal(self.key_end)}"
        conditions = [f"/{_KEY_CHARACTER}+/", *map(raw_search, kind.matching)]
        conditions += [f"~{raw_search(pattern)}" for pattern in kind.not_matching]
        conditions += [f"~{either(map(quoted, listed))}"] if listed else []
        return f"{writer.terminal(' & '.join(conditions))} {writer.literal(self.key_end)}"

    def _value(self, writer: GrammarWriter, rules: JsonRules, schema: Schema, values: Values) -> str:
        listed = [value for value in values.literals if isinstance(value, str)]
        raws = [writer.text_until(self.value_end, either(map(quoted, listed)))] if listed else []
        raws += [self._raw(writer, schema, string, values) for string in values.strings]
        options = [f"{writer.literal(self._value_begin(True))} {either(raws)}"] if raws else []
        if others := self._written_as_json(values):
            value = f"{rules.value(others)} {writer.literal(self.value_end)}"
            options.append(f"{self._json_begin(writer, others)} {value}")
        return writer.rule(f"{either(options)} {self._after_value(writer)}")

    def _json_begin(self, writer: GrammarWriter, values: Values) -> str:
        return writer.literal(self._value_begin(False))

    def _after_value(self, writer: GrammarWriter) -> str:
        return writer.literal(self.after_value)

    def _raw(self, writer: GrammarWriter, schema: Schema, string: String, values: Values) -> str:
        """With its closing tag."""
        for name in set(string.formats) - RAW_FORMATS.keys():
            schema.skip("format", f"this model's arguments have only the formats {', '.join(RAW_FORMATS)}, not {name}")
        if string.patterns and (fault := fault_of(without(raw_string(string), [self.value_end]))):
            schema.skip("pattern", fault)
            string = String(string.least, string.most)
        end, terminal = writer.literal(self.value_end), self._unambiguous(raw_string(string), values)
        if string.patterns or string.formats or terminal != raw_string(string):
            return writer.text_until(self.value_end, terminal)

        def up_to(most: int | None) -> str:
            if string.least < 2 and most is None:
                first_tag = self.value_end[: self.value_end.index(">") + 1]
                return f"{writer.text([first_tag], may_be_empty=not string.least)} {end}"
            # The second option adds no string. It lets llguidance see that most tokens are allowed.
            counted = writer.text_until(self.value_end, raw_string(String(string.least, most)))
            return f"{counted} | /[^>]{times(string.least, most)}/ {end}"

        return writer.rule(up_to(string.most), up_to(None) if is_relaxable(string, values.has_rivals) else None)

    def _read_call(self, reader: Reader, tools: Tools, open_call: OpenCall) -> Reading[None]:
        header, marker = yield from reader.collect([self.key_begin, self.call_end])
        name = self._name(header).rsplit(self.after_name, 1)[0] if self.after_name else self._name(header)
        sink, separator = open_call(self._unspell(name)), ""
        sink("{")
        while marker == self.key_begin:
            key, _ = yield from reader.collect([self.key_end])
            sink(f"{separator}{to_json(self._unspell(key))}: ")
            yield from self._read_value(reader, tools.get(name, UNDECLARED), key, sink)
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

    def _written_as_json(self, values: Values) -> Values:
        return values.without_strings

    def _unambiguous(self, raw: str, values: Values) -> str:
        return raw

    @abstractmethod
    def _value_begin(self, is_string: bool) -> str: ...

    @abstractmethod
    def _read_value(self, reader: Reader, schema: Schema, key: str, sink: Sink) -> Reading[None]: ...


class DsmlFormat(TaggedFormat):
    """An attribute says whether the value is a string. Every tag holds the token DSML."""

    @property
    def signs(self) -> list[str]:
        return [f"<{DSML}", f"</{DSML}", DSML]

    @property
    def reserved(self) -> list[str]:
        return [DSML]

    @property
    def _argument_tag(self) -> str:
        return self.value_end.removeprefix(f"</{DSML}").removesuffix(">")

    def read(self, marker: str, reader: Reader, tools: Tools, open_call: OpenCall) -> Reading[None]:
        for opener in self.openers:
            if opener.startswith(marker) and (yield from reader.skip(opener.removeprefix(marker))):
                yield from super().read(opener, reader, tools, open_call)
                return
        is_argument = marker == f"<{DSML}" and (yield from reader.skip(self._argument_tag))
        yield from reader.until([self.value_end if is_argument else ">"])

    def _value_begin(self, is_string: bool) -> str:
        return f'{json.dumps(is_string)}">'

    def _read_value(self, reader: Reader, schema: Schema, key: str, sink: Sink) -> Reading[None]:
        is_string = (yield from reader.until(['true">', 'false">'])) == 'true">'
        yield from self._read_raw(reader, sink) if is_string else self._read_json(reader, sink)


class GlmFormat(TaggedFormat):
    """Only the schema tells `1` from `"1"`. Where it allows both, a value is JSON if it fits the schema as JSON."""

    def _value_begin(self, is_string: bool) -> str:
        return "<arg_value>"

    def _written_as_json(self, values: Values) -> Values:
        return Values() if String() in values.strings else values.without_strings  # any text is then a valid value

    def _unambiguous(self, raw: str, values: Values) -> str:
        """The greedy lexer would read the start of an array as a string, and could not go back."""
        others = self._written_as_json(values)
        brackets = ["["] * bool(others.arrays) + ["{"] * bool(others.objects)
        return f"{raw} & ~({either(map(quoted, brackets))} {ANYTHING})" if brackets else raw

    def _read_value(self, reader: Reader, schema: Schema, key: str, sink: Sink) -> Reading[None]:
        options = [values for owner in schema.values.objects for values in _values_of(owner, key)] or [ANY]
        others = [values.without_strings for values in options if values.without_strings]
        yield from reader.until(["<arg_value>"])
        first = yield from reader.peek()
        if not any(values.strings or any(isinstance(each, str) for each in values.literals) for values in options):
            yield from self._read_json(reader, sink)
        elif others and first in "[{-0123456789tfn":
            text, _ = yield from reader.collect([self.value_end])
            sink(text if any(_fits(text, values) for values in others) else to_json(text))
        else:
            yield from self._read_raw(reader, sink)


class LingFormat(GlmFormat):
    """GLM's tags with line breaks. Its instructions show one after every value, and its history only after the last."""

    def _name(self, header: str) -> str:
        return header.strip()

    def _value_begin(self, is_string: bool) -> str:
        return "\n<arg_value>"

    def _after_value(self, writer: GrammarWriter) -> str:
        return writer.optional(self.after_value)


def _values_of(owner: Object, key: str) -> list[Values]:
    return list(filter(None, [owner.listed[key]] if key in owner.listed else [kind.values for kind in owner.unlisted]))


def _fits(text: str, values: Values) -> bool:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return False
    if value is None or isinstance(value, bool):
        return text == text.strip() and any(value is each for each in values.literals)
    writer = GrammarWriter({}, "tools")
    return is_sentence(writer.finish(JsonRules(writer).value(values)).grammar or "", text)
