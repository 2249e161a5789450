"""Starts the engine and the HTTP server, and ends both."""

from typing import TYPE_CHECKING

from latentserve.engine.process import WORKER, EngineProcess
from latentserve.frontend.inputs import Frontend, ModelText, TextOptions
from latentserve.options import EngineOptions
from latentserve.server.port import bind
from latentserve.server.settings import ServerSettings

if TYPE_CHECKING:
    from latentserve.server.service import Service


def serve(options: EngineOptions, text_options: TextOptions, settings: ServerSettings, worker: str = WORKER) -> None:
    """Returns after SIGTERM or SIGINT. Raises EngineError if the engine died or hung."""
    with bind(settings) as listener, EngineProcess(options, worker) as process:
        from latentserve.server.http import serve_http

        serve_http(start_service(process, text_options, settings), listener)
    if process.failure is not None:
        raise process.failure


def start_service(process: EngineProcess, text_options: TextOptions, settings: ServerSettings) -> "Service":
    """FastAPI and the tokenizer load while the engine does."""
    from latentserve.server.service import Service

    text = ModelText(process.options, text_options)
    if text.tokenizer is not None:
        _ = text.chat  # a bad template or parser name stops the start, not the first request
    return Service(process, Frontend(text, process.wait_until_ready(), process.options), settings)
