"""Taking a tool's JSON schema apart, for the formats that write each argument in a tag of its own.

A string argument stands there raw, so its constraints become a regex. llguidance handles all other values.
"""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from latentserve.errors import RequestError
from latentserve.text.grammar.lark import ANY_TEXT, check_schema, either, quoted, regex
from latentserve.text.json_input import map_objects

Schema = dict[str, Any]
Branch = list[Schema]  # schemas that all hold; their own `$ref`, `allOf`, `anyOf` and `oneOf` are accounted for

_MAX_STEPS = 20_000
_MAX_REFERENCE_DEPTH = 64
_TYPE_OF = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": r"[\w%+'-]+(\.[\w%+'-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# Of the object of arguments as a whole.
_UNENFORCED = ("patternProperties", "minProperties", "maxProperties", "enum", "const")


@dataclass(frozen=True)
class Argument:
    name: str | None  # None stands for every name that is not listed
    required: bool
    types: frozenset[str]
    raw: str | None  # a terminal for the strings that it may be
    schema: Schema | None  # for its other values


def without_unsupported_patterns(schema: Schema) -> Schema:
    """Look-around is common in generated schemas, and llguidance refuses it even when lenient."""

    def drop(node: Schema) -> Schema:
        pattern = node.get("pattern")
        try:
            if isinstance(pattern, str):
                check_schema({"type": "string", "pattern": pattern}, "tools")
        except RequestError:
            return {key: value for key, value in node.items() if key != "pattern"}
        return node

    return map_objects(schema, drop)


def signatures(schema: Schema, strict: bool) -> list[list[Argument]]:
    """The arguments in order, once for each branch of the schema. llguidance must have accepted the schema."""
    splitter = _Splitter(schema, strict)
    found = [splitter.signature(branch) for branch in splitter.branches(schema) if "object" in _types(branch)]
    return [
        [argument for argument in signature if argument.types]
        for signature in found
        if all(argument.types or not argument.required for argument in signature)
    ]


class _Splitter:
    def __init__(self, root: Schema, strict: bool) -> None:
        self._root = root
        self._strict = strict
        self._steps = 0

    def signature(self, branch: Branch) -> list[Argument]:
        self._skip([f"{key!r} over all arguments" for part in branch for key in _UNENFORCED if key in part])
        required = {name: None for part in branch for name in part.get("required", ())}
        listed = {name: None for part in branch for name in part.get("properties", ())}
        names: list[str | None] = [*(listed | required)]
        if any("additionalProperties" in part for part in branch) or all("properties" not in part for part in branch):
            names.append(None)
        return [self._argument(branch, name, name in required) for name in names]

    def _argument(self, owner: Branch, name: str | None, required: bool) -> Argument:
        schema = {
            "allOf": [part.get("properties", {}).get(name, part.get("additionalProperties", True)) for part in owner]
        }
        branches = self.branches(schema)
        types = frozenset(kind for branch in branches for kind in _types(branch))
        strings = [branch for branch in branches if "string" in _types(branch)]
        formats = {part["format"] for branch in strings for part in branch if isinstance(part.get("format"), str)}
        self._skip([f"the format {name!r}" for name in sorted(formats - _FORMATS.keys())])
        others = self._standalone(schema | {"type": sorted(types - {"string"})}) if types - {"string"} else None
        return Argument(name, required, types, either(map(_string_terminal, strings)) if strings else None, others)

    def branches(self, schema: Schema | bool, depth: int = 0) -> list[Branch]:
        """A value fits the schema if it fits one branch."""
        if not isinstance(schema, dict):
            return [[]] if schema else []
        self._spend(1 if depth < _MAX_REFERENCE_DEPTH else _MAX_STEPS)
        factors = [[part] for part in schema.get("allOf", ())]
        factors += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        if "$ref" in schema:
            factors.append([self._resolve(schema["$ref"])])
        product = [[schema]]
        for options in factors:
            choices = [branch for option in options for branch in self.branches(option, depth + 1)]
            self._spend(len(product) * len(choices))
            product = [left + right for left in product for right in choices]
        return product

    def _skip(self, constraints: list[str]) -> None:
        if constraints and self._strict:
            raise RequestError(
                f"With this model {constraints[0]} cannot be enforced. Remove it, or the tool's 'strict'.", "tools"
            )

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise RequestError("A tool's schema has too many alternatives, or is its own. Simplify it.", "tools")

    def _resolve(self, reference: str) -> Any:
        node: Any = self._root
        base, *steps = unquote(reference).split("/")
        try:
            for step in steps if base == "#" else [reference]:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise RequestError(
                f"A tool's schema refers to {reference[:80]!r}. Use a pointer such as '#/$defs/name'.", "tools"
            ) from None
        return node

    def _standalone(self, schema: Schema) -> Schema:
        """With the root moved under `$defs`, if the schema points into it."""
        if '"$ref"' not in json.dumps(schema):
            return schema
        root = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}

        def repoint(node: Schema) -> Schema:
            reference = node.get("$ref")
            return node | {"$ref": "#/$defs/root" + reference[1:]} if isinstance(reference, str) else node

        return map_objects(schema | {"$defs": {"root": root}}, repoint)


def _listed_values(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _types(branch: Branch) -> set[str]:
    types = set(_TYPE_OF.values())
    for part in branch:
        if (declared := part.get("type")) is not None:
            names = {declared} if isinstance(declared, str) else set(declared)
            types &= names | {"integer"} if "number" in names else names
    if lists := [values for part in branch if (values := _listed_values(part)) is not None]:
        common = set.intersection(*({value for value in values if isinstance(value, str)} for values in lists))
        for values in lists:
            types &= {_TYPE_OF[type(value)] for value in values if common or not isinstance(value, str)}
    return types


def _string_terminal(branch: Branch) -> str:
    conditions = []
    for part in branch:
        if (values := _listed_values(part)) is not None:
            conditions.append(either(quoted(value) for value in values if isinstance(value, str)))
        if "minLength" in part or "maxLength" in part:
            conditions.append(f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/")
        if (known := str(part.get("format"))) in _FORMATS:
            conditions.append(regex(_FORMATS[known]))
        if pattern := part.get("pattern"):
            # A pattern may match anywhere in the string, unless it is anchored.
            before = "" if pattern.lstrip("(?:").startswith("^") else ANY_TEXT
            after = "" if pattern.rstrip(")").endswith("$") else ANY_TEXT
            conditions.append(f"({before} {regex(pattern)} {after})")
    return " & ".join(conditions) or ANY_TEXT
