"""Bounds on what llguidance is given.

It recurses along references and rules with no limit of its own, and a stack overflow there ends the process:
on an 8 MiB stack, at about twice these depths. Its time grows with the square of a regex's or an object's size.
"""

from typing import TYPE_CHECKING, Any

from latentserve.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLParserLimits

MAX_REFERENCE_DEPTH = 1000
MAX_LARK_PARTS = 1500
MAX_LARK_CHARACTERS = 1 << 16
MAX_REGEX_CHARACTERS = 1 << 14
MAX_PROPERTIES = 2000
MAX_GRAMMAR_CHARACTERS = 4 << 20  # of all that one request's grammar is made of


def parser_limits() -> "LLParserLimits":
    """Above llguidance's defaults, since any of an object's keys may come next, and all tools share one grammar."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=4 * MAX_PROPERTIES,
        step_max_items=100 * MAX_PROPERTIES,
        initial_lexer_fuel=5_000_000,
        step_lexer_fuel=1_000_000,
        max_grammar_size=2_000_000,
        verbose_errors=False,
    )


def check_limit(size: int, limit: int, what: str, param: str) -> None:
    if size > limit:
        raise RequestError(f"'{param}' is too large to enforce: {what} is over {limit}. Simplify it.", param)


def check_lark_size(source: str, param: str) -> None:
    check_limit(len(source), MAX_LARK_CHARACTERS, "its length", param)
    # Each level of recursion needs a rule or a bracket of its own.
    check_limit(sum(map(source.count, ":([{")), MAX_LARK_PARTS, "the number of its rules and brackets", param)


def check_schema_size(schema: dict[str, Any], param: str) -> None:
    deepest: dict[str, int] = {}  # where each reference occurs; a chain follows each at most once
    level: list[Any] = [schema]
    depth = 0
    while level:
        depth += 1
        for node in (node for node in level if isinstance(node, dict)):
            check_limit(len(node), MAX_PROPERTIES, "the number of keys in one object", param)
            if isinstance(required := node.get("required"), list):
                check_limit(len(required), MAX_PROPERTIES, "the number of required keys", param)
            if isinstance(reference := node.get("$ref"), str):
                deepest[reference] = depth
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list | tuple)]
    check_limit(sum(deepest.values()), MAX_REFERENCE_DEPTH, "the summed depth of its distinct references", param)
