"""The application: each API's routes, and those of operations and the chat page."""

import secrets
from importlib.resources import files
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from latentserve.errors import EngineError, ModelError, RequestError
from latentserve.server.anthropic.routes import anthropic_api
from latentserve.server.model_list import is_anthropic_client, models_api
from latentserve.server.openai.routes import openai_api
from latentserve.server.request_ids import ID_HEADERS, RequestIds
from latentserve.server.responses.routes import responses_api
from latentserve.server.service import SCHEMA_REF, Service, json_response, to_failure
from latentserve.version import __version__

APIS = [openai_api, anthropic_api, responses_api, models_api]
_PAGE_POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; img-src data:"


def build_app(service: Service) -> FastAPI:
    # FastAPI's documentation pages load scripts from elsewhere.
    app = FastAPI(title="latentserve", version=__version__, docs_url=None, redoc_url=None)
    app.root_path = service.settings.root_path
    apis = [make(service) for make in APIS]
    for api in apis:
        app.include_router(api.router, dependencies=_key_check(service.settings.api_key, api.key_header))
    _add_operations(app, service)
    _add_page_file(app, "/", "chat.html", "text/html")
    _add_page_file(app, "/chat.js", "chat.js", "text/javascript")
    owners = {getattr(route, "endpoint", route): api for api in apis for route in api.router.routes}

    async def on_error(request: Request, error: Exception) -> Response:
        own = apis[APIS.index(anthropic_api if is_anthropic_client(request) else openai_api)]  # for an unknown route
        api, failure = owners.get(request.scope.get("endpoint"), own), to_failure(error)
        return json_response(api.error_body(failure), failure.status, getattr(error, "headers", None))

    for kind in (RequestError, ModelError, EngineError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, on_error)
    app.add_middleware(CORSMiddleware, expose_headers=ID_HEADERS, **service.settings.cors)
    kinds: list[Any] = [(kind, "validation") for api in apis for kind in api.bodies]
    _, bodies = models_json_schema(kinds, ref_template=SCHEMA_REF)
    app.openapi().setdefault("components", {})["schemas"] = bodies["$defs"]  # FastAPI keeps the document it has made
    app.middleware_stack = RequestIds(app.build_middleware_stack())  # outermost, so that a 500 has its id too
    return app


def _key_check(keys: list[str], key_header: str | None = None) -> list[Any]:
    """The dependencies of a guarded route."""
    bearer = HTTPBearer(auto_error=False)

    async def check(request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)]) -> None:
        # A client whose environment holds two keys may send both headers.
        texts = [given.credentials if given else "", request.headers.get(key_header, "") if key_header else ""]
        offered = [text.encode("latin-1") for text in texts if text]  # the header's own bytes
        if not any(secrets.compare_digest(each, key.encode()) for each in offered for key in keys):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    return [Depends(check)] if keys else []


def _add_operations(app: FastAPI, service: Service) -> None:
    """Probes and scrapers have no key, so only what changes something needs one."""

    @app.post("/reset_prefix_cache", dependencies=_key_check(service.settings.api_key))
    async def reset_prefix_cache() -> Response:
        await service.engine.connection.call("reset_prefix_cache")
        return Response()

    @app.get("/health")
    @app.get("/ping")
    async def health() -> Response:
        service.engine.connection.check()
        return Response()

    @app.get("/load")
    async def load() -> Response:
        return json_response({"server_load": service.engine.num_sequences})

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        samples = await service.on_thread(generate_latest, service.metrics.registry)
        return Response(samples, media_type=CONTENT_TYPE_LATEST)


def _add_page_file(app: FastAPI, path: str, name: str, media_type: str) -> None:
    content = files("latentserve.server").joinpath(name).read_bytes()

    @app.get(path, include_in_schema=False)
    async def page_file() -> Response:
        return Response(content, media_type=media_type, headers={"Content-Security-Policy": _PAGE_POLICY})
