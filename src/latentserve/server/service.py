"""A request's life, whatever its API: its body, its admission, its response, and its end when the client leaves."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from latentserve.engine.process import EngineProcess
from latentserve.errors import EngineError, ModelError, RequestError
from latentserve.frontend.client import AsyncEngine
from latentserve.frontend.events import Event, Start, Tokens
from latentserve.frontend.generation import Generation, GenerationRequest
from latentserve.frontend.inputs import Frontend
from latentserve.frontend.request_log import RequestLog
from latentserve.server.documents import MAX_JSON_VALUES, encode_in_pieces, load_json
from latentserve.server.intake import MAX_BODY_BYTES, Intake
from latentserve.server.lanes import Lanes
from latentserve.server.limits import check_choices, reply_size, token_limit
from latentserve.server.metrics import Metrics
from latentserve.server.settings import ServerSettings

logger = logging.getLogger("latentserve")

Json = dict[str, Any]
Result = TypeVar("Result")
Parsed = TypeVar("Parsed", bound="Body")

SCHEMA_REF = "#/components/schemas/{model}"
_PREPARING_THREADS = {16 << 10: 2, 1 << 20: 4, MAX_BODY_BYTES: 2}  # by the body's bytes; tokenisers run in parallel
_SMALL_REPLY = 4096  # by `reply_size`
_REPLYING_THREADS = {_SMALL_REPLY: 1, 1 << 16: 1}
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
        self.interactive = True  # whether anyone waits for each answer. In a batch, throughput alone counts.
        self.model = process.options.model
        self.names = settings.served_model_name or [self.model]
        self.metrics: Metrics = Metrics(self.names[0], lambda: self.engine.connection.stats)
        self.metrics.describe_cache(frontend.info, process.options)
        logs = [RequestLog(settings.enable_log_outputs, settings.max_log_len)] if settings.enable_log_requests else []
        self.engine: AsyncEngine = AsyncEngine(process, self.metrics, *logs)
        running = process.options.max_num_seqs * process.options.data_parallel_size
        self._capacity = running + settings.max_num_queued_reqs
        self._preparing = 0
        self._max_values = max(MAX_JSON_VALUES, 3 * frontend.info.max_model_len)
        self.intake = Intake()
        self._preparers = Lanes("prepare", _PREPARING_THREADS)
        self.repliers = Lanes("reply", _REPLYING_THREADS)
        self._control = Lanes("control", {})

    async def generate(
        self,
        to_request: Callable[[Parsed, Json], GenerationRequest],
        new_encoder: Callable[[Parsed, str, Generation], Encoder],
        kind: type[Parsed],
        request: Request,
    ) -> Response:
        """`to_request` is given the model's sampling defaults, and `new_encoder` the model's name."""

        def start(body: Parsed) -> tuple[Generation, Encoder]:
            asked = to_request(body, self.frontend.text.sampling_defaults)
            asked.interactive = self.interactive
            generation = self.frontend.generation(asked)
            check_choices(generation, self.settings.max_reply_logprobs)
            return generation, new_encoder(body, body.model or self.names[0], generation)

        arrived = time.monotonic()
        self.engine.connection.check()
        generation, encoder = await self._prepare(request, kind, start)
        generation.id, generation.arrived = request.scope.get("request_id", ""), arrived
        self._admit(len(generation.choices))
        return _GenerationResponse(self, generation, encoder)

    async def answer(self, work: Callable[[Parsed, Frontend], Json], kind: type[Parsed], request: Request) -> Response:
        """For a route that generates nothing."""
        return await self._prepare(request, kind, lambda body: json_response(work(body, self.frontend)))

    async def on_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """For the control routes, which wait behind no request."""
        return await self._control.run(0, lambda: function(*arguments))

    def fail_requests(self, error: EngineError) -> None:
        """Those that run, those on their way in, and all later ones."""
        self.intake.fail(error)
        self.engine.fail_requests(error)

    def close(self) -> None:
        self.engine.connection.close()
        for lanes in (self._preparers, self.repliers, self._control):
            lanes.close()

    async def _prepare(self, request: Request, kind: type[Parsed], work: Callable[[Parsed], Result]) -> Result:
        """Reads the body, then parses it and does `work` on a thread."""
        async with self.intake.body(request) as raw:
            self._admit(1)
            self._preparing += 1
            try:
                return await self._preparers.run(len(raw), lambda: work(self._parse(kind, raw)))
            finally:
                self._preparing -= 1

    def _parse(self, kind: type[Parsed], raw: bytes) -> Parsed:
        fields = load_json(raw, self._max_values)
        try:
            body = kind.model_validate({name: value for name, value in fields.items() if value is not None})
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
        case ModelError():
            status, message = 500, str(error)
        case EngineError():
            status, message = 503, str(error)
        case _:
            logger.error("A request failed.", exc_info=error)
            status, message = 500, "The server failed on this request. Its log has the details."
    message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    return Failure(status, message, getattr(error, "param", None), getattr(error, "overflow", None))


class _GenerationResponse(Response):
    """Runs the generation while it is being sent, so that no path leaves sequences running for nobody."""

    def __init__(self, service: Service, generation: Generation, encoder: Encoder) -> None:
        super().__init__()
        self._service, self._generation, self._encoder = service, generation, encoder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        limit = token_limit(self._generation, self._service.settings.max_reply_logprobs)
        self._service.engine.submit(self._generation, limit)
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            if self._generation.request.stream:
                await self._stream(send)
            else:
                await self._generation.wait()
                size = reply_size(self._generation)
                response = await self._service.repliers.run(size, lambda: self._whole(size))
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._service.engine.abort(self._generation)

    def _whole(self, size: int) -> Response:
        content = self._encoder.whole(self._generation.read())
        if size <= _SMALL_REPLY:
            return json_response(content)
        return Response(b"".join(encode_in_pieces(content)), media_type="application/json")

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
                if (positions := sum(counts)) > _MAX_INLINE_LOGPROBS:
                    size = positions * (1 + max(params.logprobs or 0, params.prompt_logprobs or 0))
                    data = await self._service.repliers.run(size, partial(encode, events))
                else:
                    data = encode(events)
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            last = self._encoder.end(None)
        except Exception as error:
            last = self._encoder.end(to_failure(error))
        await send({"type": "http.response.body", "body": last})
