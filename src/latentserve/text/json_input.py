"""Checks on the JSON that requests carry, made before anything recurses into it."""

import json
from collections.abc import Callable
from typing import Any

from latentserve.errors import RequestError
from latentserve.text.tokenizer.vocabulary import check_unicode

MAX_DEPTH = 64


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def check_json(value: Any, param: str) -> None:
    """Refuses what is nested too deeply, is not JSON, or is not Unicode."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # By identity, or a Python value that holds itself twice would double each level.
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not containers:
            break
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    else:
        raise RequestError(f"'{param}' is nested more than {MAX_DEPTH} levels deep. Flatten it.", param)
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"'{param}' must hold JSON values only: {error}.", param) from None
    check_unicode(text, param)


def parse_json(text: str, param: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"'{param}' is not valid JSON: {error}.", param) from None
    check_json(value, param)
    return value


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with every string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def map_objects(value: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A copy with every object changed, the innermost first."""
    if isinstance(value, dict):
        return change({key: map_objects(item, change) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return [map_objects(item, change) for item in value]
    return value
