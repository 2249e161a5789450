"""Tools as Kimi K2.5 was trained to see them: TypeScript declarations, which its template takes as `tools_ts_str`."""

from typing import Any

from latentserve.text.json_input import to_json

_INDENT = "  "
# The keywords that are shown in a comment, by type.
_NOTED = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_IN_A_UNION = {"integer": "number", "object": "{}", "array": "Array<any>"}


def declare_tools(tools: list[Any]) -> str | None:
    """None if a schema has no such form. The template then shows JSON, as it does under Moonshot's own code."""
    try:
        functions = "\n".join(_Declaration(tool["function"]).text for tool in tools)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


class _Declaration:
    def __init__(self, function: dict[str, Any]) -> None:
        parameters = function.get("parameters") or {}
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False
        argument, lines = self._object(parameters, ""), []
        if self._is_recursive:
            fields = ",\n".join(self._field(parameters, name, _INDENT) for name in parameters.get("properties", ()))
            argument, lines = "parameters", ["interface parameters " + (f"{{\n{fields}\n}}" if fields else "{}")]
        for name, schema in list(self._definitions.items()):
            lines.append(f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}")
        signature = f"type {function['name']} = (_: {argument}) => any;"
        self.text = "\n".join([*lines, _comment(function.get("description"), "") + signature])

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            if schema["$ref"] == "#":
                self._is_recursive = True
                return "parameters"
            return {f"#/$defs/{name}": name for name in self._definitions}[schema["$ref"]]
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(_IN_A_UNION.get(name, str(name)) for name in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind != "array":
            return "number" if kind == "integer" else str(kind)
        item, inner = schema.get("items") or True, indent + _INDENT
        if notes := _notes(item, inner):
            return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"

    def _object(self, schema: dict[str, Any], indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner, others = indent + _INDENT, schema.get("additionalProperties")
        names = sorted(schema.get("properties", ()), key=lambda name: (name not in schema.get("required", ()), name))
        fields = [self._field(schema, name, inner) for name in names]
        if others is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"

    def _field(self, owner: dict[str, Any], name: str, indent: str) -> str:
        schema = owner["properties"][name]
        notes, default = _notes(schema, indent), schema.get("default") if isinstance(schema, dict) else None
        if default is not None:
            notes += f"{indent}// Default: {default if isinstance(default, int | float) else to_json(default)}\n"
        mark = "" if name in owner.get("required", ()) else "?"
        return f"{notes}{indent}{name}{mark}: {self._type(schema, indent)}"


def _notes(schema: Any, indent: str) -> str:
    if isinstance(schema, bool):
        return ""
    keywords = () if schema.keys() & {"$ref", "anyOf", "enum"} else _NOTED.get(str(schema.get("type")), ())
    limits = ", ".join(f"{keyword}: {schema[keyword]}" for keyword in keywords if keyword in schema)
    return _comment(schema.get("description"), indent) + (f"{indent}// {limits}\n" if limits else "")


def _comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
