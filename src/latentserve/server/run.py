"""Starts the engine and the HTTP server, and ends both."""

from latentserve.engine.process import WORKER, EngineProcess
from latentserve.frontend.inputs import Frontend, ModelText, TextOptions
from latentserve.options import EngineOptions
from latentserve.server.port import bind
from latentserve.server.settings import ServerSettings


def serve(options: EngineOptions, text_options: TextOptions, settings: ServerSettings, worker: str = WORKER) -> None:
    """Returns after SIGTERM or SIGINT. Raises EngineError if the engine died or hung."""
    with bind(settings) as listener, EngineProcess(options, worker) as process:
        # FastAPI and the tokenizer load while the engine does.
        from latentserve.server.http import serve_http
        from latentserve.server.service import Service

        text = ModelText(options, text_options)
        if text.tokenizer is not None:
            _ = text.chat  # a bad template or parser name stops the start, not the first request
        service = Service(process, Frontend(text, process.wait_until_ready(), options), settings)
        serve_http(service, listener)
    if process.failure is not None:
        raise process.failure
