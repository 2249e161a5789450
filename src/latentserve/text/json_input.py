"""Checks on the JSON that requests carry, made before anything recurses into it."""

import json
import re
from collections.abc import Callable
from typing import Any

from latentserve.errors import RequestError
from latentserve.text.tokenizer.vocabulary import check_unicode

MAX_DEPTH = 64
_SURROGATE = re.compile("[\ud800-\udfff]")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def well_formed(text: str) -> str:
    """With U+FFFD for each half of a character, as JavaScript's `slice` leaves them."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if _SURROGATE.search(text) else text


def clean_json(value: Any, param: str) -> Any:
    """As `check_json`, but for text that the model is to read: its strings are made well formed."""
    return map_strings(value, well_formed) if _SURROGATE.search(_checked_text(value, param)) else value


def check_json(value: Any, param: str) -> None:
    """Refuses what is nested too deeply, is not JSON, or is not Unicode."""
    check_unicode(_checked_text(value, param), param)


def _checked_text(value: Any, param: str) -> str:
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
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"'{param}' must hold JSON values only: {error}.", param) from None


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
