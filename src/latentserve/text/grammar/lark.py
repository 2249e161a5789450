"""Writing grammars in llguidance's dialect of Lark. The library is imported only when one is written."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from latentserve.errors import RequestError
from latentserve.text.grammar.limits import MAX_GRAMMAR_CHARACTERS, check_limit, check_schema_size
from latentserve.text.tokenizer.markers import DSML, MarkerSet

ANY_TEXT = "/(?s:.*)/"
# Ends what is to be excluded. llguidance sees at once that nothing escapes "not nothing", whereas after ANY_TEXT
# it searches every remaining length of a `maxLength` string, and runs out of fuel.
ANYTHING = r"(~/[^\s\S]/)"
# Enough to indent. Unbounded, a model can fill its whole reply with spaces.
_INDENTED: dict[str, Any] = {"whitespace_pattern": r"[ \t]{1,2}|(\r?\n){1,2}[ \t]{0,40}"}
_ON_ONE_LINE: dict[str, Any] = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def brief(message: str) -> str:
    """llguidance goes on to quote the grammar, most of which the user did not write."""
    lines = [line.strip() for line in message.splitlines()[:4] if not re.match(r" *\d+ \| ", line)]
    return " ".join(line[:200] for line in lines if line.strip("^") and line != "<backtrace>")


class GrammarWriter:
    """Collects rules. Its methods return expressions for use in further rules.

    llguidance's lexer is greedy and never backs up. So text that runs up to a marker is one lexeme with it,
    unless the marker is a token.
    """

    def __init__(self, marker_tokens: Mapping[str, int], param: str) -> None:
        # DSML is only a part of its tags, so grammars read that token as text.
        self._tokens = {marker: token for marker, token in marker_tokens.items() if marker != DSML}
        self._token_set = MarkerSet(self._tokens)
        self._param = param
        self._terminals: dict[str, str] = {}  # names, by definition
        self._rules: dict[str, str] = {}
        self._subgrammars: dict[str, str] = {}
        self._size = 0

    def literal(self, text: str) -> str:
        """The text, with each marker as its token where the vocabulary has one."""
        pieces = self._token_set.split(text)
        return " ".join(f"<[{self._tokens[p]}]>" if i % 2 else quoted(p) for i, p in enumerate(pieces) if p)

    def rule(self, expression: str) -> str:
        return self._name(self._rules, "r", expression)

    def optional(self, text: str) -> str:
        return f"({self.literal(text)})?" if text else ""

    def text_without(self, marker: str, text: str = ANY_TEXT) -> str:
        return self._name(self._terminals, "T", f"({text}) & ~({ANY_TEXT} {quoted(marker)} {ANYTHING})")

    def text_until(self, marker: str, text: str = ANY_TEXT) -> str:
        """What matches the terminal `text` and does not spell the marker, and then the marker."""
        body = self.text_without(marker, text)
        if marker in self._tokens:
            return f"{body} {self.literal(marker)}"
        return self._name(self._terminals, "T", f"{body} {quoted(marker)}")

    def json(self, schema: dict[str, Any], strict: bool = True, one_line: bool = False) -> str:
        """Unless strict, what llguidance cannot enforce is skipped. On one line, no space may come first."""
        check_schema_size(schema, self._param)
        options = (_ON_ONE_LINE if one_line else _INDENTED) | {"lenient": not strict, "coerce_one_of": not strict}
        return self._subgrammar("json_schema", schema | {"x-guidance": options})

    def lark(self, source: str) -> str:
        return self._subgrammar("lark_grammar", source)

    def finish(self, start: str) -> str:
        """The whole grammar, validated without holding the GIL."""
        from llguidance import LLMatcher

        # Forcing would allow only one tokenisation of fixed text, and at a fork it can spell a marker out.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}"]
        lines += [f"{name}: {definition}" for definition, name in (self._rules | self._terminals).items()]
        parts = [json.dumps({"name": "reply", "lark_grammar": "\n".join(lines)})]
        parts += [f'{{"name": "{name}", {body}}}' for body, name in self._subgrammars.items()]
        grammar = f'{{"grammars": [{", ".join(parts)}]}}'
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        if failed:
            error = brief(messages[0])
            raise RequestError(f"'{self._param}' cannot be enforced: {error}. Correct or simplify it.", self._param)
        return grammar

    def _subgrammar(self, kind: str, source: Any) -> str:
        return "@" + self._name(self._subgrammars, "g", f'"{kind}": {json.dumps(source)}')

    def _name(self, names: dict[str, str], prefix: str, definition: str) -> str:
        self._size += len(definition)
        check_limit(self._size, MAX_GRAMMAR_CHARACTERS, "its grammar's length", self._param)
        return names.setdefault(definition, f"{prefix}{len(names)}")


def check_schema(schema: dict[str, Any], param: str, strict: bool = True) -> None:
    writer = GrammarWriter({}, param)
    writer.finish(writer.json(schema, strict))
