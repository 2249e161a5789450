"""Starts the engine and the HTTP server, and ends both."""

import resource
import socket
from contextlib import suppress

from latentserve.engine.process import WORKER, EngineProcess
from latentserve.errors import ConfigError
from latentserve.frontend.inputs import Frontend, ModelText, TextOptions
from latentserve.options import EngineOptions
from latentserve.server.settings import ServerSettings
from latentserve.server.unix_socket import listen_at


def serve(options: EngineOptions, text_options: TextOptions, settings: ServerSettings, worker: str = WORKER) -> None:
    """Returns after SIGTERM or SIGINT. Raises EngineError if the engine died or hung."""
    with _bind(settings) as listener, EngineProcess(options, worker) as process:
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


def _bind(settings: ServerSettings) -> socket.socket:
    """Before the model loads, so that a taken port shows at once. Connections are refused until it is ready."""
    _allow_many_connections()
    if settings.uds:
        return listen_at(settings.uds)
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except (OSError, OverflowError) as error:
        listener.close()
        message = f"Cannot listen on {settings.host}:{settings.port} ({error}). Choose another --host or --port."
        raise ConfigError(message) from None
    return listener


def _allow_many_connections() -> None:
    """The usual limit of 1024 open files is below the length of the queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 65535 if hard == resource.RLIM_INFINITY else min(65535, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
