"""The input: one request a line, each with a `custom_id`, a `method`, a `url` and a `body`."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

MAX_LINE_BYTES = 32 << 20
ID_PREFIX = "batch_req_"


@dataclass(slots=True)
class Line:
    """A request or, with a `problem`, a line that is none."""

    number: int
    size: int
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    id: str = ""  # of its row in the output
    problem: str | None = None

    def __post_init__(self) -> None:
        self.id = f"{ID_PREFIX}line_{self.number}"


def read_lines(file: IO[bytes]) -> Iterator[Line]:
    """From the start. Blank lines count, as in an editor, and yield nothing."""
    file.seek(0)
    for number in itertools.count(1):
        if not (raw := file.readline(MAX_LINE_BYTES + 1)):
            return
        line = Line(number, len(raw))
        try:
            if len(raw) > MAX_LINE_BYTES:
                while raw and not raw.endswith(b"\n"):
                    raw = file.readline(MAX_LINE_BYTES)
                raise ValueError(f"The line is longer than {MAX_LINE_BYTES >> 20} MiB. Write one request a line.")
            if not (text := raw.decode("utf-8-sig").rstrip()):
                continue
            _fill(line, json.loads(text))
        except UnicodeDecodeError as error:
            line.problem = f"The line is not UTF-8 (byte {error.start + 1}). Save the file as UTF-8, uncompressed."
        except json.JSONDecodeError as error:
            line.problem = f"The line is not JSON ({error.msg}: column {error.pos + 1}). {_remedy(error.doc)}"
        except RecursionError:
            line.problem = "The line's JSON is nested too deeply. Flatten it."
        except ValueError as error:
            line.problem = str(error)
        yield line


def request_id(custom_id: str | int, url: str, body: dict[str, Any]) -> str:
    """Stored in output files, to tell whether a row answers this request. It must never change."""
    canonical = json.dumps([custom_id, url, body], allow_nan=False, sort_keys=True, separators=(",", ":"))
    return ID_PREFIX + hashlib.sha256(canonical.encode()).hexdigest()[:32]


def _fill(line: Line, request: Any) -> None:
    if not isinstance(request, dict):
        raise ValueError(f"The line is not a JSON object. {_remedy(str(request))}")
    custom_id, method, url, body = (request.get(name) for name in ("custom_id", "method", "url", "body"))
    if not isinstance(custom_id, str | int) or isinstance(custom_id, bool):
        raise ValueError("The line needs a custom_id, a string that no other line has, beside its url and body.")
    line.custom_id = custom_id
    if method is not None and str(method).strip().upper() != "POST":
        raise ValueError(f"The method must be POST, not {method!r:.40}.")
    if not isinstance(url, str):
        raise ValueError("The line needs a url, such as /v1/chat/completions.")
    if not isinstance(body, dict):
        raise ValueError("The line needs a body: the request, as a JSON object.")
    try:
        line.url, line.body, line.id = url, body, request_id(custom_id, url, body)
    except ValueError:  # Python and pandas write these, for a missing value above all
        raise ValueError("The body holds NaN or Infinity, which JSON lacks. Write a value, or null.") from None


def _remedy(text: str) -> str:
    if text.lstrip().startswith("["):
        return "Write one object a line, with no list around them: `jq -c '.[]'` converts a list."
    return "End lines with LF or CRLF, not CR alone." if "\r" in text else "Write one object a line."
