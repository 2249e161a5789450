"""The keywords of one JSON schema, as users write them: which can be enforced, and in which form."""

from collections.abc import Callable
from typing import Any

from latentserve.text.grammar.lark import fault_of, scalar
from latentserve.text.grammar.limits import MAX_REGEX_CHARACTERS
from latentserve.text.grammar.values import BOUNDS

Keywords = dict[str, Any]
Skip = Callable[[str, str], None]  # is told a keyword that cannot be enforced, and why

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_LEAST = ("minLength", "minItems", "minProperties")
_MOST = ("maxLength", "maxItems", "maxProperties")
_UNREACHABLE = 1 << 24  # characters or items: more than any context holds
_MAX_LEAST = 1 << 12  # llguidance searches for a value that is long enough, and its fuel is limited
_BEYOND_GRAMMARS = {
    *("not", "if", "uniqueItems", "contains", "propertyNames", "dependencies", "dependentRequired"),
    *("dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}


def enforceable(schema: Keywords, skip: Skip) -> Keywords:
    """The keywords that constrain a value and are well formed, as draft 2020-12 spells them. Subschemas stay."""
    kept = {}
    for keyword, value in _modernised(schema).items():
        if keyword in _BEYOND_GRAMMARS and (keyword, value) != ("uniqueItems", False):
            skip(keyword, "no grammar expresses it")
        elif keyword in _CHECKS:
            if fault := _CHECKS[keyword](value):
                skip(keyword, fault)
            elif keyword not in _MOST or value < _UNREACHABLE:
                kept[keyword] = int(value) if keyword in _LEAST + _MOST else value
    return kept


def _modernised(schema: Keywords) -> Keywords:
    schema = dict(schema)
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    return schema


def pattern_fault(pattern: Any) -> str | None:
    """Look-around is common in generated schemas."""
    if not isinstance(pattern, str) or len(pattern) > MAX_REGEX_CHARACTERS:
        return f"it must be a string of at most {MAX_REGEX_CHARACTERS} characters"
    return fault_of(scalar({"type": "string", "pattern": pattern}))


def _must(wanted: str, holds: Callable[[Any], object]) -> Callable[[Any], str | None]:
    return lambda value: None if holds(value) else f"it must be {wanted}, not {value!r:.60}"


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_list(value: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(holds, value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


_CHECKS: dict[str, Callable[[Any], str | None]] = {
    "type": _must(f"among {', '.join(TYPES)}", lambda value: value and _is_list(value, TYPES.__contains__)),
    "enum": _must("a list of one or more values", lambda value: value and isinstance(value, list | tuple)),
    "const": lambda value: None,
    "required": _must("a list of names", lambda value: _is_list(value, lambda name: isinstance(name, str))),
    "pattern": pattern_fault,
    "multipleOf": _must("a positive number", lambda value: _is_number(value) and value > 0),
    "prefixItems": _must("a list of schemas", lambda value: _is_list(value, _is_schema)),
    **dict.fromkeys(("$ref", "format"), _must("a string", lambda value: isinstance(value, str))),
    **dict.fromkeys(("items", "additionalProperties"), _must("a schema", _is_schema)),
    **dict.fromkeys(("properties", "patternProperties"), _must("an object", lambda value: isinstance(value, dict))),
    **dict.fromkeys(
        ("allOf", "anyOf", "oneOf"), _must("a list of schemas", lambda value: value and _is_list(value, _is_schema))
    ),
    **dict.fromkeys(BOUNDS, _must("a number", _is_number)),
    **dict.fromkeys(
        _LEAST, _must(f"a count up to {_MAX_LEAST}", lambda value: _is_count(value) and value <= _MAX_LEAST)
    ),
    **dict.fromkeys(_MOST, _must("a count", _is_count)),
}
