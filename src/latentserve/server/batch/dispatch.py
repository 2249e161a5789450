"""Keeps the engine supplied with lines, and turns each response into a row."""

import asyncio
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from starlette.types import Message

from latentserve.server.app import build_app
from latentserve.server.batch.input_file import Line
from latentserve.server.service import Service

MAX_BYTES_IN_FLIGHT = 32 << 20  # of lines, times their `n`: more tokens than a cache holds
Error = dict[str, Any]
# A line, the status and body of its response if it reached a route, and its error if it failed.
Outcome = tuple[Line, int | None, bytes | None, Error | None]


class Dispatcher:
    """Calls the server's application, so a line gets the checks, limits and answer that it would get over HTTP."""

    def __init__(self, service: Service, max_inflight: int, on_outcome: Callable[[Outcome], None]) -> None:
        self._service, self._max_inflight, self._on_outcome = service, max_inflight, on_outcome
        self._app = build_app(service)
        paths = self._app.openapi()["paths"]
        self._urls = [url for url in paths if "post" in paths[url] and url.startswith("/v1/") and "{" not in url]
        self._sequences = self._bytes = 0
        self._finished = asyncio.Event()

    async def run(self, lines: Iterable[Line]) -> None:
        """Raises the first error of `lines`, `on_outcome` or the engine. Requests in flight then get no outcome."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for line in lines:
                    count = n if type(n := line.body.get("n")) is int and n > 1 else 1
                    while self._sequences >= self._max_inflight or self._bytes >= MAX_BYTES_IN_FLIGHT:
                        self._finished.clear()
                        await self._finished.wait()
                    self._sequences, self._bytes = self._sequences + count, self._bytes + count * line.size
                    tasks.create_task(self._answer(line, count))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _answer(self, line: Line, count: int) -> None:
        self._on_outcome(await self._outcome(line))
        self._sequences, self._bytes = self._sequences - count, self._bytes - count * line.size
        self._finished.set()

    async def _outcome(self, line: Line) -> Outcome:
        url = "/v1/" + line.url.strip("/").removeprefix("v1/")  # Azure's files leave the version out
        if line.problem or url not in self._urls:
            problem = line.problem or f"The url {line.url!r:.80} is not served. Use one of {', '.join(self._urls)}."
            return line, None, None, {"code": "invalid_line", "message": problem, "param": None, "line": line.number}
        # Bodies taken from a server's log often ask for a stream, which holds the same answer.
        request = {name: value for name, value in line.body.items() if name not in ("stream", "stream_options")}
        content = json.dumps(request, ensure_ascii=False).encode(errors="backslashreplace")  # a lone surrogate's escape
        status, body = await self._post(url, content, line.id)
        if status == 200:
            return line, status, body, None
        self._service.engine.connection.check()  # the engine's failure is not this line's
        error, code = json.loads(body)["error"], "invalid_request" if status < 500 else "server_error"
        return (
            line,
            status,
            body,
            {"code": code, "message": error["message"], "param": error.get("param"), "line": line.number},
        )

    async def _post(self, path: str, content: bytes, request_id: str) -> tuple[int, bytes]:
        incoming: asyncio.Queue[Message] = asyncio.Queue()  # after the body, silence: this client never leaves
        incoming.put_nowait({"type": "http.request", "body": content})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [(b"content-type", b"application/json"), (b"x-request-id", request_id.encode())]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        with suppress(Exception):  # Starlette raises an unexpected error again after its 500 has been sent and logged
            await self._app(scope, incoming.get, send)
        return sent[0]["status"], b"".join(message.get("body", b"") for message in sent[1:])
