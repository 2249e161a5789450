"""The routes."""

import secrets
import time
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema

from latentserve.server import tokens
from latentserve.server.chat import ChatAnswer
from latentserve.server.completions import CompletionAnswer
from latentserve.server.failures import ANSWERED, error_response, json_response
from latentserve.server.protocol import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from latentserve.server.service import Service
from latentserve.version import __version__

_SCHEMAS = "#/components/schemas/{model}"
_PAGE_FILES = {"/": ("chat.html", "text/html"), "/chat.js": ("chat.js", "text/javascript")}
_PAGE_POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; img-src data:"


def build_app(service: Service) -> FastAPI:
    # FastAPI's documentation pages load scripts from elsewhere.
    app = FastAPI(title="latentserve", version=__version__, docs_url=None, redoc_url=None)
    app.include_router(_guarded_routes(service))
    app.include_router(_open_routes(service))
    for path, (name, media_type) in _PAGE_FILES.items():
        _add_page_file(app, path, name, media_type)
    for kind in (*ANSWERED, Exception):
        app.add_exception_handler(kind, _on_error)
    origins = service.settings.allowed_origins
    app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    _describe_bodies(app, [ChatBody, CompletionBody, TokenizeBody, DetokenizeBody])
    return app


async def _on_error(_: Request, error: Exception) -> Response:
    return error_response(error)


def _key_check(keys: list[str]) -> Any:
    bearer = HTTPBearer(auto_error=False)

    async def check(given: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)]) -> None:
        offered = given.credentials.encode("latin-1") if given else b""  # the header's own bytes
        if not any(secrets.compare_digest(offered, key.encode()) for key in keys):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    return Depends(check)


def _guarded_routes(service: Service) -> APIRouter:
    keys, frontend, started = service.settings.api_key, service.frontend, int(time.time())
    router = APIRouter(dependencies=[_key_check(keys)] if keys else [])

    @router.post("/v1/chat/completions", openapi_extra=_takes(ChatBody))
    async def chat_completions(request: Request) -> Response:
        return await service.generate(request, ChatBody, ChatAnswer)

    @router.post("/v1/completions", openapi_extra=_takes(CompletionBody))
    async def completions(request: Request) -> Response:
        return await service.generate(request, CompletionBody, CompletionAnswer)

    @router.post("/tokenize", openapi_extra=_takes(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        return await service.prepare(request, TokenizeBody, lambda body: json_response(tokens.tokenize(frontend, body)))

    @router.post("/detokenize", openapi_extra=_takes(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        return json_response(await service.prepare(request, DetokenizeBody, lambda b: tokens.detokenize(frontend, b)))

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        await service.engine.connection.call("reset_prefix_cache")
        return Response()

    @router.get("/v1/models")
    async def models() -> Response:
        card = {"object": "model", "created": started, "owned_by": "latentserve", "root": service.model, "parent": None}
        cards = [{"id": name, **card, "max_model_len": frontend.info.max_model_len} for name in service.names]
        return json_response({"object": "list", "data": cards})

    return router


def _open_routes(service: Service) -> APIRouter:
    """Probes and scrapers have no key. Nothing here runs or changes anything."""
    router = APIRouter()

    @router.get("/health")
    @router.get("/ping")
    async def health() -> Response:
        service.engine.connection.check()
        return Response()

    @router.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @router.get("/metrics")
    async def metrics() -> Response:
        samples = await service.on_thread(generate_latest, service.metrics.registry)
        return Response(samples, media_type=CONTENT_TYPE_LATEST)

    return router


def _add_page_file(app: FastAPI, path: str, name: str, media_type: str) -> None:
    content = files("latentserve.server").joinpath(name).read_bytes()

    @app.get(path, include_in_schema=False)
    async def page_file() -> Response:
        return Response(content, media_type=media_type, headers={"Content-Security-Policy": _PAGE_POLICY})


def _takes(kind: type[Body]) -> dict[str, Any]:
    """Routes read their own bodies, because FastAPI would parse them on the event loop and without a size limit."""
    schema = {"$ref": _SCHEMAS.format(model=kind.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _describe_bodies(app: FastAPI, kinds: list[type[Body]]) -> None:
    _, schemas = models_json_schema([(kind, "validation") for kind in kinds], ref_template=_SCHEMAS)
    description = app.openapi()
    description.setdefault("components", {})["schemas"] = schemas["$defs"]
    app.openapi = lambda: description  # type: ignore[method-assign]
