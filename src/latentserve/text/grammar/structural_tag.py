"""vLLM's `structural_tag`: free text in which certain tags hold constrained content. The formats are XGrammar's."""

from collections.abc import Callable, Sequence
from typing import Any

from latentserve.errors import RequestError
from latentserve.text.grammar.lark import ANY_TEXT, GrammarWriter, either, without

# Writes a `json`, `regex` or `grammar` constraint.
Leaf = Callable[[str, Any], str]
_REPEATS = {"optional": "?", "star": "*", "plus": "+"}


class StructuralTag:
    def __init__(self, writer: GrammarWriter, leaf: Leaf, param: str) -> None:
        self._writer, self._leaf, self._param = writer, leaf, param

    def write(self, tag: Any) -> str:
        if isinstance(tag, dict) and tag.get("format") is not None:
            return self._format(tag["format"])
        tags = [  # the older form
            {"content": {"type": "json_schema", "json_schema": self._get(each, "schema", dict, True)}} | each
            for each in self._list(tag, "structures", dict)
        ]
        return self._triggered({"tags": tags, "triggers": tag.get("triggers")}, ())

    def _format(self, node: Any, ends: Sequence[str] = ()) -> str:
        """Followed by one of the ends, if there are any: free text has to know where it stops."""
        kind = self._get(node, "type", str)
        if kind == "any_text":
            return self._text(ends, self._list(node, "excludes", str, ()))
        if kind == "triggered_tags":
            return self._triggered(node, ends)
        if kind == "or":
            return either(self._format(element, ends) for element in self._list(node, "elements", dict))
        if kind == "sequence":
            return self._sequence(self._list(node, "elements", dict), ends)
        return self._writer.rule(f"{self._bounded(kind, node)} {self._one_of(ends)}".strip())

    def _bounded(self, kind: str, node: dict[str, Any]) -> str:
        if kind == "const_string":
            return self._writer.literal(self._get(node, "value", str))
        if kind == "json_schema" and node.get("style", "json") == "json":
            return self._leaf("json", self._get(node, "json_schema", dict | bool))
        if kind in ("regex", "grammar"):
            return self._leaf(kind, self._get(node, "pattern" if kind == "regex" else "grammar", str))
        if kind == "tag":
            return self._tag(node)
        if kind in _REPEATS:
            return f"({self._format(node.get('content'))}){_REPEATS[kind]}"
        if kind == "tags_with_separator":
            tag = self._writer.rule(either(map(self._tag, self._list(node, "tags", dict))))
            separator = self._writer.literal(self._get(node, "separator", str))
            more = "" if node.get("stop_after_first") else f"({separator} {tag})*"
            return f"({tag} {more}){'' if node.get('at_least_one') else '?'}"
        raise self._error(f"the format {node.get('style', kind)!r:.60} is not supported")

    def _sequence(self, elements: list[dict[str, Any]], ends: Sequence[str]) -> str:
        """Fixed text is the end of the element before it."""
        parts, pending = [], list(elements)
        while pending:
            element, own_ends = pending.pop(0), ends
            if pending and pending[0].get("type") == "const_string" and pending[0].get("value"):
                fixed = self._get(pending.pop(0), "value", str)
                parts += [self._format(element, [fixed]), "" if pending else self._one_of(ends)]
                continue
            if pending and pending[0].get("type") == "tag":
                own_ends, pending[0] = [self._get(pending[0], "begin", str)], pending[0] | {"begin": ""}
            elif pending:
                own_ends = ()
            parts.append(self._format(element, [end for end in own_ends if end]))
        return self._writer.rule(" ".join(parts))

    def _tag(self, tag: dict[str, Any], written: str = "") -> str:
        """Without the start of its `begin` that is written already."""
        ends = self._get(tag, "end", str | list)
        ends = [ends] if isinstance(ends, str) else self._list(tag, "end", str)
        begin = self._writer.literal(self._get(tag, "begin", str).removeprefix(written))
        return f"{begin} {self._format(tag.get('content'), [end for end in ends if end])}"

    def _triggered(self, node: dict[str, Any], ends: Sequence[str]) -> str:
        triggers, tags = self._list(node, "triggers", str), self._list(node, "tags", dict)
        begun = {t: [tag for tag in tags if self._get(tag, "begin", str).startswith(t)] for t in triggers if t}
        if sum(map(len, begun.values())) != len(tags) or not all(begun.values()):
            raise self._error("each tag must begin with exactly one trigger, and each trigger must begin a tag")
        markers = [*begun, *ends, *self._list(node, "excludes", str, ())]
        later = self._writer.rule(
            either(
                f"{self._writer.text_until(trigger, markers=markers)} {either(self._tag(t, trigger) for t in own)}"
                for trigger, own in begun.items()
            )
        )
        first = either(map(self._tag, tags)) if node.get("at_least_one") else ""
        if not node.get("stop_after_first"):
            return self._writer.rule(f"{first} {later}* {self._text(ends, markers)}")
        return either([f"{first or later} {self._one_of(ends)}", *([] if first else [self._text(ends, markers)])])

    def _text(self, ends: Sequence[str], markers: Sequence[str]) -> str:
        markers = [marker for marker in (*markers, *ends) if marker]
        if ends:
            return either(self._writer.text_until(end, markers=markers) for end in ends)
        return self._writer.terminal(without(ANY_TEXT, markers)) if markers else ANY_TEXT

    def _one_of(self, ends: Sequence[str]) -> str:
        return either(map(self._writer.literal, ends)) if ends else ""

    def _get(self, node: Any, key: str, kind: Any, default: Any = None) -> Any:
        value = node.get(key) if isinstance(node, dict) else None
        if value is None and default is not None:
            return default
        if not isinstance(value, kind):
            raise self._error(f"'{key}' is missing, or of the wrong type")
        return value

    def _list(self, node: Any, key: str, kind: type, default: Any = None) -> Any:
        items = self._get(node, key, list, default)
        if not (items or default is not None) or not all(isinstance(item, kind) for item in items):
            raise self._error(f"'{key}' must be a list of one or more {'strings' if kind is str else 'objects'}")
        return items

    def _error(self, fault: str) -> RequestError:
        return RequestError(f"In the structural tag of '{self._param}', {fault}. Correct it.", self._param)
