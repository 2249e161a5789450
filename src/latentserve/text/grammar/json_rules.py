"""Rules for JSON that fits a schema."""

import json
from functools import lru_cache

from latentserve.text.grammar.lark import GrammarWriter, either, fault_of, quoted, scalar, times
from latentserve.text.grammar.members import Punctuation, members, repeated
from latentserve.text.grammar.strings import CHARACTER, KEY_CHARACTER, json_literal, json_search
from latentserve.text.grammar.values import Array, Number, Object, String, Unlisted, Values

# From this `maxLength` on, masks come from the grammar without it. Shorter limits are always within a token's reach.
LONG_LIMIT = 500
_QUOTE = r'"\""'
# Enough to indent. Unbounded, a model can fill its whole reply with spaces.
_SPACE = r"/([ \t]{1,2}|(\r?\n){1,2}[ \t]{0,40})?/"
_INTEGER = "-?(0|[1-9][0-9]*)"
_EXPONENTS = range(-40, 41)


class JsonRules:
    """`in_order` keeps the required keys in the schema's order. `compact` allows no space but one after `,` and `:`."""

    def __init__(self, writer: GrammarWriter, *, in_order: bool = False, compact: bool = False) -> None:
        self._writer = writer
        self._in_order = in_order
        self._space = "" if compact else writer.terminal(_SPACE)
        self._comma, self._colon = (
            writer.terminal(f'{self._space} "{mark}" {self._space or "/ ?/"}') for mark in (",", ":")
        )
        self._character = writer.terminal(CHARACTER)
        self._names: dict[Values, str] = {}
        self._undefined: list[Values] = []

    def value(self, values: Values) -> str:
        """There must be one."""
        name = self._refer(values)
        while self._undefined:
            values = self._undefined.pop()
            self._writer.define(self._names[values], " | ".join(self._options(values)))
        return name

    def _refer(self, values: Values) -> str:
        if not (values.arrays or values.objects):
            return self._writer.rule(" | ".join(self._options(values)))
        if values not in self._names:
            self._names[values] = self._writer.declare()
            self._undefined.append(values)
        return self._names[values]

    def _options(self, values: Values) -> list[str]:
        literals = [self._writer.terminal(either(map(_literal, values.literals)))] if values.literals else []
        return [
            *literals,
            *(self._number(number) for number in values.numbers),
            *(self._string(string, values.has_rivals) for string in values.strings),
            *map(self._array, values.arrays),
            *map(self._object, values.objects),
        ]

    def _number(self, number: Number) -> str:
        if not number.keywords:
            return f"/{_INTEGER}/" if number.is_integer else rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
        return self._writer.rule(" | ".join([scalar(number.schema()), *_with_exponent(number)]))

    def _string(self, string: String, has_rivals: bool) -> str:
        def terminal(most: int | None, character: str = self._character) -> str:
            conditions = [json_search(pattern, character) for pattern in string.patterns]
            if string.least or most is not None or not conditions:
                conditions.append(character + times(string.least, most))
            return f"{_QUOTE} ({' & '.join(conditions)}) {_QUOTE}"

        if string.formats or (string.patterns and fault_of(terminal(string.most, CHARACTER))):
            return self._writer.rule(scalar(string.schema()))
        exact = self._writer.terminal(terminal(string.most))
        if is_relaxable(string, has_rivals):
            return self._writer.rule(exact, relaxed=self._writer.terminal(terminal(None)))
        return exact

    def _marks(self, opening: str, closing: str) -> tuple[str, Punctuation]:
        terminal = self._writer.terminal
        marks = Punctuation(quoted(closing), "", self._comma, terminal(f"{self._space} {quoted(closing)}"))
        return terminal(f"{quoted(opening)} {self._space}"), marks

    def _array(self, array: Array) -> str:
        opening, marks = self._marks("[", "]")
        items = [*(array.prefix or [array.rest]), array.rest]  # the last one repeats
        limits = [index for index, item in enumerate(items) if not item] + ([] if array.most is None else [array.most])
        most = min(limits, default=None)
        if most == 0:
            return f"{opening} {marks.empty}"
        single = items[:-1][:most]
        tail = ""
        if most is None or most > len(single):
            more = f"{self._comma} {self._refer(array.rest)}"
            tail = repeated(more, max(array.least - len(single), 0), most and most - len(single))
        for index in range(len(single) - 1, 0, -1):
            tail = f"{self._comma} {self._refer(single[index])} {tail}"
            tail = tail if index < array.least else f"{self._writer.rule(tail)}?"
        filled = f"{opening} {self._refer(single[0])} {tail} {marks.after_last}"
        return filled if array.least else f"{filled} | {opening} {marks.empty}"

    def _object(self, owner: Object) -> str:
        opening, marks = self._marks("{", "}")
        keys = {name: self._writer.terminal(json_literal(name)) for name in owner.listed}
        listed = {name: f"{keys[name]} {self._colon} {self._refer(v)}" for name, v in owner.listed.items() if v}
        unlisted = [
            f"{self._unlisted_key(kind, list(keys.values()))} {self._colon} {self._refer(kind.values)}"
            for kind in owner.unlisted
            if kind.values
        ]
        return f"{opening} {members(self._writer, owner, listed, unlisted, marks, self._in_order)}"

    def _unlisted_key(self, kind: Unlisted, listed: list[str]) -> str:
        if not (listed or kind.matching or kind.not_matching):
            return self._string(String(), has_rivals=False)
        conditions = [f"{self._writer.terminal(KEY_CHARACTER)}*"]
        conditions += [json_search(pattern, self._character) for pattern in kind.matching]
        conditions += [f"~{json_search(pattern, self._character)}" for pattern in kind.not_matching]
        key = f"{_QUOTE} ({' & '.join(conditions)}) {_QUOTE}"
        return self._writer.terminal(f"{key} & ~{either(listed)}" if listed else key)


def is_relaxable(string: String, has_rivals: bool) -> bool:
    """Without its limit, a rival that the limit has ruled out would still count."""
    return (string.most or 0) >= LONG_LIMIT and not (string.patterns or string.formats or has_rivals)


def _literal(value: object) -> str:
    return json_literal(value) if isinstance(value, str) else quoted(json.dumps(value))


@lru_cache(256)
def _with_exponent(number: Number) -> tuple[str, ...]:
    """llguidance writes a bounded number without an exponent, which would cut `1e-5` short at `1`."""
    if number.is_integer or any(keyword == "multipleOf" for keyword, _ in number.keywords):
        return ()
    options = []
    for sign in (1, -1):
        # The mantissa 1 alone, and then all from 1 to 9.99...
        for mantissa, ends in ((r"1(\.0+)?", ("1",)), (r"[1-9](\.[0-9]+)?", ("1", "10"))):
            fitting = [e for e in _EXPONENTS if all(number.holds(sign * float(f"{end}e{e}")) for end in ends)]
            if fitting:
                powers = "|".join(f"{'-' if e < 0 else '[+]?'}0?{abs(e)}" for e in fitting)
                options.append(f"{'-' * (sign < 0)}{mantissa}[eE]({powers})")
    return (f"/{'|'.join(options)}/",) if options else ()
