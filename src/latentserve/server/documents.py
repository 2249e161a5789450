"""JSON in and out. One call into the library holds the GIL, and so every stream, so no call is given too much."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from latentserve.errors import RequestError

MAX_JSON_DEPTH = 128
MAX_JSON_BRACKETS = 1_000_000
MAX_JSON_KEYS = 1 << 18
MAX_JSON_VALUES = 1 << 21
_SLICE_BYTES = 1 << 16
_LONE_SURROGATE = re.compile(rb"(\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


def load_json(raw: bytes, max_values: int = MAX_JSON_VALUES) -> dict[str, Any]:
    _check_counts(raw, max_values)
    too_deep = RequestError(f"The body's JSON is nested more than {MAX_JSON_DEPTH} levels deep. Flatten it.")
    try:
        document = _decode(raw)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, ValueError) as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(document, dict):
        raise RequestError("The body must be a JSON object.")
    level: list[Any] = [document]
    for _ in range(MAX_JSON_DEPTH):
        children = (node.values() if type(node) is dict else node for node in level)
        if not (level := [child for group in children for child in group if type(child) in (dict, list)]):
            return document
    raise too_deep


def encode_in_pieces(value: Any, pieces: int = 64) -> Iterator[bytes]:
    """A large reply's JSON, with its longest lists cut into about so many `pieces`."""
    if pieces > 1 and isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + msgspec.json.encode({key: None})[1 : -len("null}")]
            yield from encode_in_pieces(item, pieces)
        yield b"}"
    elif pieces > 1 and isinstance(value, list) and value:
        step = -(-len(value) // pieces)
        for start in range(0, len(value), step):
            yield b"," if start else b"["
            if step == 1:
                yield from encode_in_pieces(value[start], pieces // len(value))
            else:
                yield msgspec.json.encode(value[start : start + step])[1:-1]
        yield b"]"
    else:
        yield msgspec.json.encode(value)


def _decode(raw: bytes) -> Any:
    """Half of a character, as JavaScript's `slice` leaves it, becomes U+FFFD."""
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:
        return msgspec.json.decode(_LONE_SURROGATE.sub(lambda match: match[1] or rb"\ufffd", raw))


def _check_counts(raw: bytes, max_values: int) -> None:
    """Counts punctuation, so that millions of token ids or tiny lists are refused before any of them is built."""
    if len(raw) <= MAX_JSON_KEYS:
        return
    brackets = keys = values = 0
    for part in _outside_strings(raw):
        brackets += part.count(b"[") + part.count(b"{")
        keys += part.count(b":")
        values += part.count(b",")
        for count, limit, what in [
            (brackets, MAX_JSON_BRACKETS, "lists and objects"),
            (keys, MAX_JSON_KEYS, "keys"),
            (values, max_values, "token ids or other values"),
        ]:
            if count > limit:
                raise RequestError(f"The body has more than {limit} {what}. Send fewer at a time.")


def _outside_strings(raw: bytes) -> Iterator[bytes]:
    inside, escape = 0, b""
    for start in range(0, len(raw), _SLICE_BYTES):
        text = (escape + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        yield b"".join(parts[inside::2])
        inside = (inside + len(parts) - 1) % 2
