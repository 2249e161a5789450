"""The output: one row a request, appended as each finishes. It is also the only record that a later run resumes from.

The rows are a stored format, described in docs/batch.md. Every release must resume from those of earlier ones.
"""

import fcntl
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from latentserve.errors import ConfigError
from latentserve.server.batch.input_file import ID_PREFIX, Line
from latentserve.server.batch.transfer import failing_as

_ROW_START = b'{"id":"' + ID_PREFIX.encode()
START_AFRESH = "To start afresh, delete it or give another --output-file."


class Result(NamedTuple):
    """A successful row of an earlier run."""

    id: str
    custom_id: str | int
    model: str | None
    start: int
    size: int


def encode_row(line: Line, status: int | None, body: bytes | None, error: dict[str, Any] | None) -> bytes:
    """Without a status, the line never reached a route."""
    response = body and {"status_code": status, "request_id": line.id, "body": msgspec.Raw(body)}
    # The user's own strings may hold a lone surrogate, which only the standard library can write.
    custom_id, reason = (msgspec.Raw(json.dumps(value, separators=(",", ":"))) for value in (line.custom_id, error))
    return msgspec.json.encode({"id": line.id, "custom_id": custom_id, "response": response, "error": reason}) + b"\n"


class OutputFile:
    """Locked until it is closed. Standard output or a pipe is only written to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        is_stdout = str(path) in ("-", "/dev/stdout")
        self._file = os.fdopen(os.dup(1), "wb") if is_stdout else path.open("ab")
        self.resumable = not is_stdout and stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        if self.resumable and not (_lock(self._file.fileno()) and self._is_current()):
            self._file.close()
            raise ConfigError(f"Another run is writing to {path}. Wait for it, or give another --output-file.")

    def results(self) -> Iterator[Result]:
        """Leaves out error rows and what a crash tore. Raises at anything else, which is not ours to remove."""
        if not self.resumable:
            return
        with self.path.open("rb") as file:
            start = 0
            for number, raw in enumerate(file, 1):
                try:
                    row = json.loads(raw)
                    is_ours, failed = row["id"].startswith(ID_PREFIX), row["error"] is not None
                    if is_ours and not failed:
                        yield Result(row["id"], row["custom_id"], row["response"]["body"].get("model"), start, len(raw))
                except (ValueError, RecursionError):
                    # After a power cut, blocks that never reached the disk read as zeros.
                    is_ours = _ROW_START.startswith(raw.partition(b"\0")[0].strip()[: len(_ROW_START)])
                except (KeyError, TypeError, AttributeError):
                    is_ours = False
                if not is_ours:
                    raise ConfigError(f"Line {number} of {self.path} was not written by run-batch. {START_AFRESH}")
                start += len(raw)

    def keep(self, rows: Iterable[tuple[int, int]], size: int, end: int) -> None:
        """Removes all but `rows`, each a start and a size. They total `size` bytes, and the last stops at `end`."""
        if not self.resumable:
            return
        with self.path.open("rb") as old:
            if size == end:
                self._file.truncate(end)
            else:
                self._replace(os.pread(old.fileno(), length, start) for start, length in rows)
            if end and os.pread(old.fileno(), 1, end - 1) != b"\n":
                self.append(b"\n")

    def append(self, row: bytes) -> None:
        with failing_as(f"write {self.path}"):
            self._file.write(row)
            self._file.flush()

    def close(self) -> None:
        with failing_as(f"write {self.path}"), self._file:
            if self.resumable:
                os.fsync(self._file.fileno())

    def _replace(self, rows: Iterable[bytes]) -> None:
        """By way of a copy, so that a kill leaves the old file or the new."""
        target = self.path.resolve()
        copy = target.with_name(f".{target.name}.tmp")
        new = copy.open("wb")
        try:
            _lock(new.fileno())
            with suppress(OSError):  # mounted buckets have no modes
                shutil.copymode(target, copy)
            new.writelines(rows)
            new.flush()
            os.fsync(new.fileno())
            copy.replace(target)
        except BaseException:
            copy.unlink(missing_ok=True)
            new.close()
            raise
        self._file.close()
        self._file = new

    def _is_current(self) -> bool:
        """The run that held the lock may have replaced the file meanwhile."""
        return os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks
        return not isinstance(error, BlockingIOError)
    return True
