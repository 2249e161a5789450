"""A request's life, whatever its API: its body, its admission, its response, and its end when the client leaves."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from latentserve.engine.process import EngineProcess
from latentserve.errors import EngineError, RequestError
from latentserve.frontend.client import AsyncEngine
from latentserve.frontend.events import Event, Start, Tokens
from latentserve.frontend.generation import Generation, GenerationRequest
from latentserve.frontend.inputs import Frontend
from latentserve.server.metrics import Metrics
from latentserve.server.settings import ServerSettings

logger = logging.getLogger("latentserve")

Json = dict[str, Any]
Result = TypeVar("Result")
Parsed = TypeVar("Parsed", bound="Body")

SCHEMA_REF = "#/components/schemas/{model}"
MAX_BODY_BYTES = 32 << 20
MAX_JSON_DEPTH = 128
MAX_JSON_BRACKETS = 1_000_000
MAX_TOKENS_IN_PROMPTS = 1 << 24  # over all choices of one request
_HUGE_BODY_BYTES = 1 << 20
_MAX_INLINE_LOGPROBS = 64  # encoding more than this would hold up other streams
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None

    def check_extra(self, name: str, value: Any) -> None:
        """For a field that the body does not declare."""
        raise RequestError(f"{name:.80} is not supported. Leave it out.", name[:80])


class Failure(NamedTuple):
    status: int
    message: str
    param: str | None
    overflow: tuple[int, int] | None = None  # the tokens of a prompt that is too long, and the most that fit


class Encoder(Protocol):
    """Turns one request's events into its response. One thread at a time calls it."""

    def whole(self, events: list[Event]) -> Json: ...

    def stream(self, events: list[Event]) -> bytes:
        """The server-sent events for one read."""

    def end(self, failure: Failure | None) -> bytes:
        """The last of a stream. Its status has gone out, so a failure is told here."""


class Api:
    """One API's routes, with its shape for a failure and the header that may hold a key besides `Authorization`."""

    def __init__(self, error_body: Callable[[Failure], Json], key_header: str | None = None) -> None:
        self.error_body, self.key_header = error_body, key_header
        self.router = APIRouter()
        self.bodies: list[type[Body]] = []

    def post(self, path: str, kind: type[Body], respond: Callable[[Any, Request], Awaitable[Response]]) -> None:
        """`respond` reads the body, because FastAPI would parse it on the event loop and without a size limit."""

        async def endpoint(request: Request) -> Response:
            return await respond(kind, request)

        content = {"application/json": {"schema": {"$ref": SCHEMA_REF.format(model=kind.__name__)}}}
        name, extra = path.removeprefix("/v1")[1:], {"requestBody": {"required": True, "content": content}}
        self.router.add_api_route(path, endpoint, methods=["POST"], name=name.replace("/", "_"), openapi_extra=extra)
        self.bodies.append(kind)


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

    async def generate(
        self,
        to_request: Callable[[Parsed, Json], GenerationRequest],
        new_encoder: Callable[[Parsed, str, Generation], Encoder],
        kind: type[Parsed],
        request: Request,
    ) -> Response:
        """`to_request` is given the model's sampling defaults, and `new_encoder` the model's name."""

        def start(body: Parsed) -> tuple[Generation, Encoder]:
            generation = self.frontend.generation(to_request(body, self.frontend.text.sampling_defaults))
            if sum(len(choice.request.prompt) for choice in generation.choices) > MAX_TOKENS_IN_PROMPTS:
                message = f"The prompts, times n, have more than {MAX_TOKENS_IN_PROMPTS} tokens. Send fewer at a time."
                raise RequestError(message, "prompt")
            return generation, new_encoder(body, body.model or self.names[0], generation)

        arrived = time.monotonic()
        self.engine.connection.check()
        generation, encoder = await self._prepare(request, kind, start)
        generation.arrived = arrived
        self._admit(len(generation.choices))
        return _GenerationResponse(self, generation, encoder)

    async def answer(self, work: Callable[[Parsed, Frontend], Json], kind: type[Parsed], request: Request) -> Response:
        """For a route that generates nothing."""
        return await self._prepare(request, kind, lambda body: json_response(work(body, self.frontend)))

    async def on_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self._threads.submit(function, *arguments))

    def close(self) -> None:
        self.engine.connection.close()
        for threads in (self._threads, self._huge_threads):
            threads.shutdown(wait=False, cancel_futures=True)

    async def _prepare(self, request: Request, kind: type[Parsed], work: Callable[[Parsed], Result]) -> Result:
        """Reads the body, then parses it and does `work` on a thread."""
        raw = await _read_body(request)
        self._admit(1)
        self._preparing += 1
        try:
            threads = self._huge_threads if len(raw) > _HUGE_BODY_BYTES else self._threads
            return await asyncio.wrap_future(threads.submit(lambda: work(self._parse(kind, raw))))
        finally:
            self._preparing -= 1

    def _parse(self, kind: type[Parsed], raw: bytes) -> Parsed:
        try:
            body = kind.model_validate({name: value for name, value in _load_json(raw).items() if value is not None})
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            param = ".".join(map(str, first["loc"]))[:200]
            raise RequestError(f"{param}: {first['msg']}.", param) from None
        for name, value in (body.model_extra or {}).items():
            body.check_extra(name, value)
        self.check_model(body.model)
        return body

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            raise HTTPException(404, f"The model `{name:.200}` does not exist. Use `{self.names[0]}`.")

    def _admit(self, sequences: int) -> None:
        """An idle server takes any request, or one larger than the queue could never run."""
        held = self.engine.num_sequences + self._preparing
        if held and held + sequences > self._capacity:
            message = "The queue is full. Try again later, or raise --max-num-queued-reqs."
            raise HTTPException(429, message, {"Retry-After": "1"})


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def to_failure(error: Exception) -> Failure:
    match error:
        case HTTPException():
            status, message = error.status_code, error.detail
        case RequestError() | ClientDisconnect():
            status, message = 400, str(error)
        case EngineError():
            status, message = 503, str(error)
        case _:
            logger.error("A request failed.", exc_info=error)
            status, message = 500, "The server failed on this request. Its log has the details."
    message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    return Failure(status, message, getattr(error, "param", None), getattr(error, "overflow", None))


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


def _load_json(raw: bytes) -> dict[str, Any]:
    # Parsing holds the GIL, and millions of tiny lists would hold it for seconds.
    if raw.count(b"[") + raw.count(b"{") > MAX_JSON_BRACKETS:
        raise RequestError(f"The body has more than {MAX_JSON_BRACKETS} opening brackets. Send less at a time.")
    too_deep = RequestError(f"The body's JSON is nested more than {MAX_JSON_DEPTH} levels deep. Flatten it.")
    try:
        document = msgspec.json.decode(raw)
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


class _GenerationResponse(Response):
    """Runs the generation while it is being sent, so that no path leaves sequences running for nobody."""

    def __init__(self, service: Service, generation: Generation, encoder: Encoder) -> None:
        super().__init__()
        self._service, self._generation, self._encoder = service, generation, encoder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.engine.submit(self._generation)
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            if self._generation.request.stream:
                await self._stream(send)
            else:
                await self._generation.wait()
                read, whole = self._generation.read, self._encoder.whole
                response = await self._service.on_thread(lambda: json_response(whole(read())))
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
        generation, encode = self._generation, self._encoder.stream
        params = generation.request.params
        asked = params.logprobs is not None or params.prompt_logprobs is not None
        try:
            while await generation.wait():
                events = generation.read()
                counts = [len(each.logprobs) for each in events if isinstance(each, Start | Tokens)] if asked else ()
                heavy = sum(counts) > _MAX_INLINE_LOGPROBS
                if data := await self._service.on_thread(encode, events) if heavy else encode(events):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            last = self._encoder.end(None)
        except Exception as error:
            last = self._encoder.end(to_failure(error))
        await send({"type": "http.response.body", "body": last})
