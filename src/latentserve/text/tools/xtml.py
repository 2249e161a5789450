"""Kimi K3's markup, XTML. An element is `<|open|>NAME key="value"<|sep|>` ... `<|close|>NAME<|sep|>`."""

from collections.abc import Sequence
from typing import Any

from latentserve.text.grammar.lark import GrammarWriter, either
from latentserve.text.grammar.schema import Schema
from latentserve.text.grammar.values import Values
from latentserve.text.json_input import to_json
from latentserve.text.tokenizer.markers import CLOSE, ELEMENT_MARKERS, OPEN, SEAM, SEP
from latentserve.text.tools.reader import Reader, Reading, Sink
from latentserve.text.tools.tagged import TaggedFormat

_TYPES = {str: "string", bool: "boolean", type(None): "null", int: "number", float: "number", dict: "object"}


def opening(tag: str, /, **attributes: object) -> str:
    """With a SEAM wherever Kimi's encoder begins a new piece of text."""
    pieces = [piece for key, value in attributes.items() for piece in (f" {key}", '="', _escape(str(value)), '"')]
    return OPEN + SEAM.join([tag, *pieces]) + SEP


def element(tag: str, body: str, /, **attributes: object) -> str:
    return f"{opening(tag, **attributes)}{body}{CLOSE}{tag}{SEP}"


def tools_element(calls: Sequence[tuple[str, Any]]) -> str:
    """From names and arguments."""

    def argument(key: str, value: Any) -> str:
        return element("argument", value if isinstance(value, str) else to_json(value), key=key, type=_type(value))

    written = [
        element("call", "".join(argument(*pair) for pair in arguments.items()), tool=name, index=index)
        for index, (name, arguments) in enumerate(calls, 1)
    ]
    return element("tools", "".join(written))


def _escape(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def _type(value: Any) -> str:
    return _TYPES.get(type(value), "array")


class XtmlFormat(TaggedFormat):
    """An attribute gives the value's JSON type. The reasoning and the content are elements too: see `channels`."""

    @property
    def signs(self) -> list[str]:
        return list(ELEMENT_MARKERS)

    @property
    def reserved(self) -> list[str]:
        return [OPEN, CLOSE]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return tools_element(calls).replace(SEAM, "")

    def _spell(self, name: str) -> str:
        return _escape(name)

    def _unspell(self, text: str) -> str:
        return text.replace("&quot;", '"').replace("&amp;", "&")

    def _can_write(self, key: str) -> bool:
        return not any(marker in key for marker in ELEMENT_MARKERS)

    def _number_grammar(self, writer: GrammarWriter) -> str:
        return "/[0-9]{1,6}/ " + writer.literal(f'"{SEP}')

    def _value_begin(self, is_string: bool) -> str:
        """The other types are in `_json_begin`."""
        return f'string"{SEP}'

    def _json_begin(self, writer: GrammarWriter, values: Values) -> str:
        kinds = {"number": values.numbers, "array": values.arrays, "object": values.objects}
        types = {*map(_type, values.literals), *(name for name, options in kinds.items() if options)}
        return writer.rule(either(writer.literal(f'{name}"{SEP}') for name in sorted(types)))

    def _read_value(self, reader: Reader, schema: Schema, key: str, sink: Sink) -> Reading[None]:
        kind, _ = yield from reader.collect([SEP])
        yield from self._read_raw(reader, sink) if kind == 'string"' else self._read_json(reader, sink)
