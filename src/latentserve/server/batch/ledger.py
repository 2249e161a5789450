"""Which lines of the input still need a row in the output."""

import json
import logging
import sqlite3
from collections.abc import Iterator
from typing import IO

from latentserve.errors import ConfigError
from latentserve.server.batch.input_file import Line, read_lines
from latentserve.server.batch.output_file import START_AFRESH, OutputFile

logger = logging.getLogger("latentserve")


class Ledger:
    """A million `custom_id`s would take hundreds of MB as a set, so they are kept in a temporary database."""

    def __init__(self, source: IO[bytes], name: str) -> None:
        self._source, self._name = source, name
        self.total = self.done = 0
        self._db = sqlite3.connect("")  # on disk beyond a small cache, and gone when the process ends
        self._db.execute("PRAGMA journal_mode = OFF")
        # `start` and `size` place the request's result in the output.
        self._db.execute("CREATE TABLE requests (custom_id TEXT PRIMARY KEY, line, id, start, size) WITHOUT ROWID")

    def read_input(self) -> None:
        """A file with no request at all is of another kind, and is not worth loading a model for."""
        first, has_requests = None, False
        for line in read_lines(self._source):
            first, has_requests = first or line, has_requests or line.problem is None
            self.total += 1
            if line.custom_id is not None:
                values = json.dumps(line.custom_id), line.number, line.id
                self._db.execute("INSERT OR IGNORE INTO requests VALUES (?, ?, ?, NULL, NULL)", values)
        if first is None:
            logger.warning("%s is empty.", self._name)
        elif not has_requests:
            raise ConfigError(
                f"{self._name} has no request in OpenAI's batch format. Line {first.number}: {first.problem}"
            )

    def resume(self, output: OutputFile, model_names: list[str]) -> None:
        """Keeps the results of earlier runs, and removes their error rows, whose lines get another try."""
        size = end = 0
        for result in output.results():
            key = json.dumps(result.custom_id)
            _, request_id, start = self._find(key) or (None, None, None)
            if request_id != result.id:
                why = "is another request" if request_id else "is not"
                message = f"{output.path} has a result for custom_id {key:.80}, which {why} in {self._name}."
                raise ConfigError(f"{message} {START_AFRESH}")
            if result.model not in (None, *model_names):
                message = f"{output.path} has results of {result.model}, not of {model_names[0]}. {START_AFRESH}"
                raise ConfigError(f"{message} If the model is the same, add that name to --served-model-name.")
            if start is None:
                values = result.start, result.size, key
                self._db.execute("UPDATE requests SET start = ?, size = ? WHERE custom_id = ?", values)
                self.done, size, end = self.done + 1, size + result.size, result.start + result.size
        output.keep(self._db.execute("SELECT start, size FROM requests WHERE size ORDER BY start"), size, end)

    def pending(self) -> Iterator[Line]:
        changed, count = ConfigError(f"{self._name} changed during the run. Run the same command again."), 0
        for line in read_lines(self._source):
            count += 1
            if line.custom_id is not None:
                number, request_id, start = self._find(key := json.dumps(line.custom_id)) or (line.number, None, None)
                if number < line.number:  # its row has no custom_id, or it would hide the result of the first
                    problem = f"The custom_id {key:.80} is that of line {number}. Give each line its own."
                    line = Line(line.number, line.size, problem=problem)
                elif request_id != line.id:
                    raise changed
                elif start is not None:
                    continue
            yield line
        if count != self.total:
            raise changed

    def close(self) -> None:
        self._db.close()

    def _find(self, key: str) -> tuple[int, str, int | None] | None:
        return self._db.execute("SELECT line, id, start FROM requests WHERE custom_id = ?", [key]).fetchone()
