"""Rules for the members of an object: in any order, each key once, and the required ones present.

llguidance's own JSON compiler fixes the order, so that a model which writes a later key first loses the earlier ones.
Here the keys seen so far are bits in the 64-bit parameter of a rule. Optional keys past those bits may repeat.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from latentserve.text.grammar.lark import GrammarWriter, either, times
from latentserve.text.grammar.schema import MAX_COUNTED_KEYS
from latentserve.text.grammar.values import Object

_BITS = 64
Step = tuple[str, list[str]]  # a member with what follows it, and the conditions for it


@dataclass(frozen=True)
class Punctuation:
    """Expressions. A sequence is `empty`, or `before_first ITEM (between ITEM)* after_last`."""

    empty: str
    before_first: str
    between: str
    after_last: str


def repeated(item: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"({item}){times(least, most)}"


def members(
    writer: GrammarWriter,
    owner: Object,
    listed: dict[str, str],
    unlisted: Sequence[str],
    marks: Punctuation,
    in_order: bool = False,
) -> str:
    """`listed` and `unlisted` are expressions for a key with its value.

    `in_order` is for a model that has not seen the schema, and could invent keys for ever without finding the required
    ones. They then come in their order, and before any unlisted key.
    """
    required = [listed[name] for name in owner.required]
    optional = [member for name, member in listed.items() if name not in owner.required]
    # These two count the keys that are not required.
    least = max(owner.least - len(required), 0)
    most = None if owner.most is None else owner.most - len(required)
    if not listed:
        return _repeatable(writer, unlisted, least, most, marks)
    if most is not None:
        most = None if most >= len(optional) and not unlisted else min(most, MAX_COUNTED_KEYS)
    count_bits = max(least, most or 0, 1).bit_length() if least or most is not None else 0

    first, more, choice = (writer.declare() for _ in range(3))
    if in_order or len(required) > _BITS - count_bits:
        used = len(required).bit_length()
        steps = [(f"{m} {more}::incr([0:{used}])", [f"eq([0:{used}], {i})"]) for i, m in enumerate(required)]
        complete = [f"eq([0:{used}], {len(required)})"] if required else []
    else:
        used = len(required)
        steps = [(f"{member} {more}::set_bit({i})", [f"bit_clear({i})"]) for i, member in enumerate(required)]
        complete = [f"is_ones([0:{used}])"] if required else []
    count = f"[{used}:{(used := used + count_bits)}]"
    tracked = zip(range(used, _BITS), optional, strict=False)
    others = [(f"{member} {more}::set_bit({bit})", [f"bit_clear({bit})"]) for bit, member in tracked]
    untracked = [*optional[_BITS - used :], *unlisted]
    any_untracked, waits = writer.rule(either(untracked)) if untracked else "", list(complete) if in_order else []
    loose = [(f"{any_untracked} {more}::_", waits)] if untracked else []
    # Unless they are counted, untracked members repeat on the left, which costs nothing however many they are.
    run = [(f"({marks.between} {any_untracked})+ {choice}::_", waits)] if untracked and not count_bits else []
    complete += [f"ge({count}, {least})"] if least else []

    def options(end: str, before: str, others: list[Step]) -> str:
        """Each step has its own separator, so that none is allowed when no key is left."""
        others = [(f"{before} {step}", conditions) for step, conditions in others]
        if count_bits and others:
            writer.define(f"{(counted := writer.declare())}::_", _choice(others))
            others = [(f"{counted}::incr({count})", [] if most is None else [f"lt({count}, {most})"])]
        return _choice([(end, complete), *((f"{before} {step}", conditions) for step, conditions in steps), *others])

    writer.define(f"{first}::_", options(marks.empty, marks.before_first, others + loose))
    writer.define(f"{more}::_", _choice([(f"{choice}::_", []), *run]))
    writer.define(f"{choice}::_", options(marks.after_last, marks.between, others if run else others + loose))
    return f"{first}::0"


def _choice(options: list[Step]) -> str:
    return " | ".join(
        f"{option} %if {reduce('and({}, {})'.format, conditions)}" if conditions else option
        for option, conditions in options
    )


def _repeatable(writer: GrammarWriter, kinds: Sequence[str], least: int, most: int | None, marks: Punctuation) -> str:
    options = [] if least else [marks.empty]
    if kinds and most != 0:
        member = writer.rule(either(kinds))
        rest = repeated(f"{marks.between} {member}", max(least - 1, 0), most and most - 1)
        options.append(f"{marks.before_first} {member} {rest} {marks.after_last}")
    return either(options)
