"""Reading a JSON schema. What cannot be enforced is refused if the schema is strict, and otherwise left free."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from latentserve.errors import RequestError
from latentserve.text.grammar.keywords import TYPES, Keywords, enforceable, pattern_fault
from latentserve.text.grammar.lark import fault_of, scalar
from latentserve.text.grammar.limits import check_schema_size
from latentserve.text.grammar.values import (
    ANY,
    ANY_OBJECT,
    BOUNDS,
    Array,
    Number,
    Object,
    String,
    Unlisted,
    Values,
    prune,
)

Branch = list[Keywords]  # schemas that all hold; their own `$ref`, `allOf`, `anyOf` and `oneOf` are accounted for

MAX_COUNTED_KEYS = 254
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}


@dataclass(frozen=True)
class Schema:
    source: Any
    strict: bool
    owner: str  # as an error names it
    param: str
    is_arguments: bool = False  # then only objects fit
    closed: bool = False  # the top level has no keys but the listed ones, unless it says so

    @cached_property
    def values(self) -> Values:
        try:
            check_schema_size(self.source, self.param)
            return _Reader(self).read()
        except RequestError:
            if self.strict:
                raise
            return ANY_OBJECT if self.is_arguments else ANY

    def skip(self, keyword: str, why: str) -> None:
        if self.strict:
            raise self.refusal(keyword, why)

    def refusal(self, keyword: str, why: str) -> RequestError:
        remedy = "Correct or remove it, or set 'strict' to false"
        return RequestError(f"In {self.owner}, '{keyword}' cannot be enforced: {why}. {remedy}.", self.param)


class _Reader:
    """It keeps a list of work instead of recursing, as a chain of references can outrun Python's stack."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._skip = schema, schema.skip
        self._keywords: dict[int, tuple[Keywords, Keywords]] = {}  # by the source's id; holding it keeps the id valid
        self._nodes: dict[tuple[bool, frozenset[int]], Values] = {}
        self._work: list[tuple[Values, Sequence[Any]]] = []
        self._steps = len(json.dumps(schema.source)) + (50_000 if schema.strict else 5_000)
        self._contradiction = "required"

    def read(self) -> Values:
        source = self._schema.source
        self._work.append((root := Values(), [source]))
        for node, schemas in self._work:
            self._fill(node, schemas, node is root)
        prune([node for node, _ in self._work])
        if not root:
            raise self._schema.refusal(self._contradiction, "no value fits the schema")
        # `oneOf` is read as `anyOf`, which is the same where llguidance can prove that no value fits two options.
        needs_proof = self._schema.strict and any("oneOf" in keywords for _, keywords in self._keywords.values())
        if needs_proof and "oneOf" in (fault_of.__wrapped__(scalar(source)) or ""):  # too large for the cache
            self._skip("oneOf", "a value may fit two of its options, so use 'anyOf'")
        return root

    def _values(self, schemas: Sequence[Any], has_rivals: bool) -> Values:
        """Those that fit all the schemas. They are filled in later."""
        self._spend(1)
        schemas = [schema for schema in schemas if schema is not True and schema != {}]
        if not schemas:
            return ANY
        key = has_rivals, frozenset(map(id, schemas))
        if key not in self._nodes:
            self._nodes[key] = Values(has_rivals=has_rivals)
            self._work.append((self._nodes[key], schemas))
        return self._nodes[key]

    def _fill(self, node: Values, schemas: Sequence[Any], is_root: bool) -> None:
        only_objects = is_root and self._schema.is_arguments
        branches = [(b, _types(b) & {"object"} if only_objects else _types(b)) for b in self._branches(schemas)]
        node.has_rivals |= any(sum(kind in types for _, types in branches) > 1 for kind in ("array", "object"))
        for branch, types in branches:
            if lists := _all(branch, "enum"):
                node.literals += self._listed(lists, branch, types)
                continue
            node.literals += [value for value in (None, True, False) if _TYPE_OF[type(value)] in types]
            if "integer" in types:
                node.numbers += self._number(branch, is_integer="number" not in types)
            if "string" in types:
                node.strings += self._string(branch)
            if "array" in types:
                node.arrays += self._array(branch, node.has_rivals)
            if "object" in types:
                node.objects += self._object(branch, node.has_rivals, is_root and self._schema.closed)
        node.has_rivals |= len(node.strings) > 1
        if branches and not node:
            self._contradiction = "' with '".join(keyword for part in branches[0][0] for keyword in part)[:200]
            # Among rivals, a contradiction is how a union rules an option out. Alone it is a slip.
            if not (self._schema.strict or node.has_rivals or is_root):
                node.literals, node.numbers, node.strings = ANY.literals, ANY.numbers, ANY.strings
                node.arrays, node.objects = ANY.arrays, ANY.objects

    def _branches(self, schemas: Sequence[Any]) -> Iterator[Branch]:
        """A value fits all the schemas if it fits one branch."""
        stack: list[tuple[dict[int, Keywords], list[Any]]] = [({}, [*reversed(schemas)])]
        while stack:
            taken, pending = stack.pop()
            self._spend(1)
            if not pending:
                yield list(taken.values())
            elif isinstance(schema := pending.pop(), _Options):
                self._spend(len(schema) * (len(taken) + len(pending)) // 8)
                stack += [(dict(taken), [*pending, option]) for option in reversed(schema)]
            elif schema is not False:
                if schema is not True and id(schema) not in taken:
                    part = taken[id(schema)] = self._read_keywords(schema)
                    pending += [_Options(part[key]) for key in ("anyOf", "oneOf") if key in part]
                    pending += reversed(part.get("allOf", ()))
                    pending += [self._resolve(part["$ref"])] if "$ref" in part else []
                stack.append((taken, pending))

    def _read_keywords(self, schema: Any) -> Keywords:
        if not isinstance(schema, dict):
            self._skip("properties", f"{schema!r:.60} is not a schema")
            return {}
        if id(schema) not in self._keywords:
            source = schema
            if not self._schema.strict and schema.get("nullable") is True:  # OpenAPI's way to allow null
                source = {"anyOf": [schema | {"nullable": False}, {"type": "null"}]}
            elif not self._schema.strict and schema.get("type") == "str":  # or GLM's `12` would arrive as a number
                source = schema | {"type": "string"}
            self._keywords[id(schema)] = schema, _with_scalar_enum(enforceable(source, self._skip))
        return self._keywords[id(schema)][1]

    def _resolve(self, reference: str) -> Any:
        base, _, fragment = unquote(reference).partition("#")
        name, *steps = fragment.split("/")
        try:
            target = f"#{name}" if name else base.rpartition("/")[2]
            node: Any = self._targets[target] if base or name else self._schema.source
            for step in steps:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
            if isinstance(node, dict | bool):
                return node
        except (LookupError, TypeError, ValueError):
            pass
        self._skip("$ref", f"{reference[:80]!r} leads to no schema")
        return True

    @cached_property
    def _targets(self) -> dict[str, Keywords]:
        """The subschemas that have a name: `#anchor`, or the last part of an `$id`."""
        targets, nodes = {}, [self._schema.source]
        for node in nodes:
            if isinstance(node, dict):
                for keyword, prefix in (("$id", ""), ("id", ""), ("$anchor", "#")):
                    if isinstance(name := node.get(keyword), str):
                        targets[prefix + name.rstrip("#").rpartition("/")[2]] = node
            if isinstance(node, dict | list):
                nodes += node.values() if isinstance(node, dict) else node
        return targets

    def _listed(self, lists: list[list[Any]], branch: Branch, types: set[str]) -> list[Any]:
        self._spend(sum(map(len, lists)) // 4)
        first, *others = ({(isinstance(value, bool), value): value for value in values} for values in lists)
        common = [value for key, value in first.items() if all(key in other for other in others)]
        return [value for value in common if _type_of(value) in types and self._fits(value, branch)]

    def _fits(self, value: Any, branch: Branch) -> bool:
        """Whether a listed value meets the other keywords."""
        if isinstance(value, str):
            return any(
                string.least <= len(value) <= (len(value) if string.most is None else string.most)
                and (not (string.patterns or string.formats) or self._has_value(string.schema() | {"const": value}))
                for string in self._string(branch)
            )
        if _type_of(value) not in ("integer", "number"):
            return True
        bounded = all(holds(value, bound) for keyword, holds in BOUNDS.items() for bound in _all(branch, keyword))
        return bounded and all(self._has_value({"const": value, "multipleOf": m}) for m in _all(branch, "multipleOf"))

    def _has_value(self, schema: Keywords) -> bool:
        self._spend(10)
        return fault_of(scalar(schema)) is None

    def _number(self, branch: Branch, is_integer: bool) -> list[Number]:
        number = Number(is_integer)
        for keyword in (*BOUNDS, "multipleOf"):
            for value in _all(branch, keyword):
                tighter = Number(is_integer, (*number.keywords, (keyword, value)))
                if (fault := fault_of(scalar(tighter.schema())) if abs(value) < 2**63 else "") is None:
                    number = tighter
                elif "Unsatisfiable" in fault:
                    return []
                else:
                    self._skip(keyword, f"{value} is too large or too fine")
        return [number]

    def _string(self, branch: Branch) -> list[String]:
        least, most = _range(branch, "Length")
        if most is not None and least > most:
            return []
        string = String(least, most)
        for keyword in ("format", "pattern"):
            for value in _all(branch, keyword):
                added = ((value,), ()) if keyword == "pattern" else ((), (value,))
                tighter = String(least, most, string.patterns + added[0], string.formats + added[1])
                if (fault := fault_of(scalar(tighter.schema()))) is None:
                    string = tighter
                elif "Unsatisfiable" in fault:
                    return []
                else:
                    self._skip(keyword, fault)
        return [string]

    def _array(self, branch: Branch, has_rivals: bool) -> list[Array]:
        def item(index: int) -> Values:
            tuples = [(part.get("prefixItems", ()), part.get("items", True)) for part in branch]
            return self._values([first[index] if index < len(first) else rest for first, rest in tuples], has_rivals)

        least, most = _range(branch, "Items")
        length = max(map(len, _all(branch, "prefixItems")), default=0)
        if most is not None and least > most:
            return []
        return [Array([item(index) for index in range(length)], item(length), least, most)]

    def _object(self, branch: Branch, has_rivals: bool, closed: bool) -> list[Object]:
        required = dict.fromkeys(name for names in _all(branch, "required") for name in names)
        names = dict.fromkeys(name for properties in _all(branch, "properties") for name in properties) | required
        least, most = _range(branch, "Properties")
        if most is not None and max(least, len(required)) > most:
            return []
        if names and least > MAX_COUNTED_KEYS + len(required):
            self._skip("minProperties", f"it is over {MAX_COUNTED_KEYS}")
            least = 0
        patterns = list(dict.fromkeys(key for keys in _all(branch, "patternProperties") for key in keys))
        if fault := next(filter(None, map(pattern_fault, patterns)), None):
            self._skip("patternProperties", fault)
            # No one can now tell which keys are additional.
            branch, patterns, closed = [{"properties": part.get("properties", {})} for part in branch], [], False

        def values(name: str | None, matching: Sequence[str]) -> Values:
            schemas = []
            for part in branch:
                own = [schema for key, schema in part.get("patternProperties", {}).items() if key in matching]
                own += [part["properties"][name]] if name in part.get("properties", ()) else []
                schemas += own or [part.get("additionalProperties", True)]
            return self._values(schemas, has_rivals)

        listed = {
            name: values(name, [key for key in patterns if self._has_value({"const": name, "pattern": key})])
            for name in names
        }
        # A key may match two patterns, but there are too many larger sets to try.
        sets = [chosen for size in range(3 if len(patterns) < 8 else 2) for chosen in combinations(patterns, size)]
        unlisted = [Unlisted(values(None, s), s, tuple(key for key in patterns if key not in s)) for s in sets]
        says_more = patterns or least or _all(branch, "additionalProperties")
        if closed and _all(branch, "properties") and not says_more:
            unlisted = []
        return [Object(listed, [name for name in names if name in required], unlisted, least, most)]

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise self._schema.refusal("anyOf", "the schema has too many alternatives")


class _Options(tuple[Any, ...]):
    """Schemas of which one must hold."""


def _all(branch: Branch, keyword: str) -> list[Any]:
    return [part[keyword] for part in branch if keyword in part]


def _range(branch: Branch, what: str) -> tuple[int, int | None]:
    return max(_all(branch, f"min{what}"), default=0), min(_all(branch, f"max{what}"), default=None)


def _types(branch: Branch) -> set[str]:
    types = set(TYPES)
    for names in _all(branch, "type"):
        types &= {*names, "integer"} if "number" in names else set(names)
    return types - {"array", "object"} if _all(branch, "enum") else types


def _type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_OF[type(value)]


def _with_scalar_enum(keywords: Keywords) -> Keywords:
    """`const` becomes `enum`, and a listed array or object becomes the schema that only it fits."""
    also = []
    if "const" in keywords:
        also.append({"enum": [keywords.pop("const")]})
    if containers := [value for value in keywords.get("enum", ()) if type(value) not in _TYPE_OF]:
        scalars = [value for value in keywords.pop("enum") if type(value) in _TYPE_OF]
        also.append({"anyOf": [*map(_exactly, containers), {"enum": scalars} if scalars else False]})
    return keywords | {"allOf": [*keywords.get("allOf", ()), *also]} if also else keywords


def _exactly(container: Any) -> Keywords:
    if isinstance(container, dict):
        properties = {key: {"const": value} for key, value in container.items()}
        return {"type": "object", "properties": properties, "required": [*container], "additionalProperties": False}
    items = [{"const": value} for value in container]
    return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
