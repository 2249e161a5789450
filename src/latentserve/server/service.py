"""A request's life: its body, its admission, its answer, and its end when the client leaves."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from latentserve.engine.workers.engine_process import EngineProcess
from latentserve.frontend.client import AsyncEngine
from latentserve.frontend.inputs import Frontend
from latentserve.frontend.stream import Generation, Progress
from latentserve.server.answers import Answer, event
from latentserve.server.failures import error_body, json_response
from latentserve.server.metrics import Metrics
from latentserve.server.protocol import Parsed, parse_body
from latentserve.server.settings import MAX_BODY_BYTES, ServerSettings

Result = TypeVar("Result")

_HUGE_BODY_BYTES = 1 << 20
_MOST_SCORES_INLINE = 64  # formatting more than this would hold up other streams
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Service:
    """The event loop only moves tokens. Whatever grows with a request's size runs on a thread."""

    def __init__(self, process: EngineProcess, frontend: Frontend, settings: ServerSettings) -> None:
        self.frontend = frontend
        self.settings = settings
        self.model = process.options.model
        self.names = settings.served_model_name or [self.model]
        self.metrics: Metrics = Metrics(self.names[0], lambda: self.engine.connection.stats)
        self.engine: AsyncEngine = AsyncEngine(process, self.metrics)
        self._capacity = process.options.max_num_seqs + settings.max_num_queued_reqs
        self._preparing = 0
        self._threads = ThreadPoolExecutor(16, "request")
        self._huge_threads = ThreadPoolExecutor(2, "huge-request")  # these wait for each other, and for memory's sake

    async def prepare(self, request: Request, kind: type[Parsed], work: Callable[[Parsed], Result]) -> Result:
        """Reads the body, then parses it and does `work` on a thread."""
        raw = await _read_body(request)
        self._admit(1)
        self._preparing += 1
        try:
            threads = self._huge_threads if len(raw) > _HUGE_BODY_BYTES else self._threads
            return await asyncio.wrap_future(threads.submit(lambda: work(self._parse(kind, raw))))
        finally:
            self._preparing -= 1

    async def generate(
        self, request: Request, kind: type[Parsed], make: Callable[[Frontend, str, Parsed], Answer]
    ) -> Response:
        arrived = time.monotonic()
        self.engine.connection.check()
        answer = await self.prepare(request, kind, lambda body: make(self.frontend, body.model or self.names[0], body))
        self._admit(len(answer.choices))
        return _AnswerResponse(self, answer, Generation(answer.choices, answer.streamed, arrived))

    async def on_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    def close(self) -> None:
        self.engine.connection.close()
        for threads in (self._threads, self._huge_threads):
            threads.shutdown(wait=False, cancel_futures=True)

    def _parse(self, kind: type[Parsed], raw: bytes) -> Parsed:
        body = parse_body(kind, raw)
        if body.model and body.model not in self.names:
            raise HTTPException(404, f"The model `{body.model:.200}` does not exist. Use `{self.names[0]}`.")
        return body

    def _admit(self, sequences: int) -> None:
        """An idle server takes any request, or one larger than the queue could never run."""
        held = self.engine.num_sequences + self._preparing
        if held and held + sequences > self._capacity:
            message = "The queue is full. Try again later, or raise --max-num-queued-reqs."
            raise HTTPException(429, message, {"Retry-After": "1"})


async def _read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less at a time.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_BODY_BYTES:
            raise too_large
    return b"".join(chunks)


class _AnswerResponse(Response):
    """Runs the generation while it is being sent, so that no path leaves sequences running for nobody."""

    def __init__(self, service: Service, answer: Answer, generation: Generation) -> None:
        super().__init__()
        self._service, self._answer, self._generation = service, answer, generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.engine.submit(self._generation)
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            if self._answer.streamed:
                await self._stream(send)
            else:
                finished = await self._generation.read()
                response = await self._service.on_thread(lambda: json_response(self._answer.whole(finished)))
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._service.engine.abort(self._generation)

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._service.engine.abort(self._generation)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        answer = self._answer
        try:
            while news := await self._generation.read():
                heavy = self._is_heavy(news)
                if events := await self._service.on_thread(answer.events, news) if heavy else answer.events(news):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            last = answer.last_events()
        except Exception as error:  # the status has gone out, so clients look for errors among the events
            last = event(error_body(error))
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    def _is_heavy(self, news: list[Progress]) -> bool:
        if self._answer.scores_prompts and any(progress.first for progress in news):
            return True
        return bool(news[0].logprobs) and sum(len(progress.logprobs) for progress in news) > _MOST_SCORES_INLINE
