"""The values that a JSON schema allows, with references, unions and intersections worked out."""

import operator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


@dataclass(frozen=True)
class String:
    least: int = 0  # characters
    most: int | None = None
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()

    def schema(self) -> dict[str, Any]:
        parts = [{"pattern": pattern} for pattern in self.patterns] + [{"format": name} for name in self.formats]
        limit = {} if self.most is None else {"maxLength": self.most}
        return {"type": "string", "minLength": self.least, **limit, "allOf": [{}, *parts]}


@dataclass(frozen=True)
class Number:
    is_integer: bool
    keywords: tuple[tuple[str, float], ...] = ()  # bounds and `multipleOf`

    def holds(self, value: float) -> bool:
        """Whether the value is within the bounds."""
        return all(BOUNDS[keyword](value, bound) for keyword, bound in self.keywords if keyword in BOUNDS)

    def schema(self) -> dict[str, Any]:
        parts = [{keyword: value} for keyword, value in self.keywords]
        return {"type": "integer" if self.is_integer else "number", "allOf": [{}, *parts]}


@dataclass
class Array:
    prefix: list["Values"]
    rest: "Values"
    least: int = 0
    most: int | None = None


@dataclass
class Unlisted:
    """The keys outside `properties` that match all of some patterns, and none of the others."""

    values: "Values"
    matching: tuple[str, ...] = ()
    not_matching: tuple[str, ...] = ()


@dataclass
class Object:
    listed: dict[str, "Values"]
    required: list[str]  # all are listed
    unlisted: list[Unlisted]
    least: int = 0  # keys
    most: int | None = None


@dataclass(eq=False, repr=False)
class Values:
    """A union, which is false if empty. Arrays and objects may lead back to it."""

    literals: list[Any] = field(default_factory=list)  # null, booleans, and listed numbers and strings
    numbers: list[Number] = field(default_factory=list)
    strings: list[String] = field(default_factory=list)
    arrays: list[Array] = field(default_factory=list)
    objects: list[Object] = field(default_factory=list)
    # Under a union of two objects, say, the text so far may belong to this or to another schema.
    has_rivals: bool = False

    def __bool__(self) -> bool:
        return bool(self.literals or self.numbers or self.strings or self.arrays or self.objects)

    @cached_property
    def without_strings(self) -> "Values":
        literals = [value for value in self.literals if not isinstance(value, str)]
        return Values(literals, self.numbers, [], self.arrays, self.objects)


ANY = Values([None, True, False], [Number(is_integer=False)], [String()])
ANY.arrays.append(Array([], ANY))
ANY.objects.append(Object({}, [], [Unlisted(ANY)]))
ANY_OBJECT = Values(objects=ANY.objects)


def prune(nodes: list[Values]) -> None:
    """Removes the arrays and objects that can never be completed, since a model that began one would be stuck."""
    possible = {ANY}

    def completes(container: Array | Object) -> bool:
        if isinstance(container, Array):
            return possible.issuperset([*container.prefix, container.rest][: container.least])
        endless = any(keys.values in possible for keys in container.unlisted)
        enough = endless or sum(values in possible for values in container.listed.values()) >= container.least
        return enough and all(container.listed[name] in possible for name in container.required)

    known = 0
    while known < (known := len(possible)):
        for node in reversed(nodes):
            containers: list[Array | Object] = [*node.arrays, *node.objects]
            if node.literals or node.numbers or node.strings or any(map(completes, containers)):
                possible.add(node)
    for node in nodes:
        node.arrays, node.objects = list(filter(completes, node.arrays)), list(filter(completes, node.objects))
