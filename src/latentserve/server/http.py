"""uvicorn, with an orderly end after a signal or the engine's failure."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from latentserve.engine.interpreter import rare_collections
from latentserve.errors import ConfigError, EngineError
from latentserve.server.access_log import log_config
from latentserve.server.app import build_app
from latentserve.server.port import open_port
from latentserve.server.service import Service

logger = logging.getLogger("latentserve")

_LAST_WORDS_SECONDS = 1.0  # for failed requests to be answered, and for probes to see the failure
_LAST_UPLOAD_SECONDS = 2.0  # after a signal: a stalled upload must not hold up a restart
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they close it first


def serve_http(service: Service, listener: socket.socket) -> None:
    settings = service.settings
    config = uvicorn.Config(
        build_app(service),
        lifespan="off",
        ws="none",
        log_config=log_config(settings),
        log_level=settings.uvicorn_log_level,
        access_log=not settings.disable_uvicorn_access_log,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(settings.shutdown_timeout + _LAST_WORDS_SECONDS) + 1,
        ssl_keyfile=settings.ssl_keyfile,
        ssl_certfile=settings.ssl_certfile,
        ssl_ca_certs=settings.ssl_ca_certs,
        ssl_cert_reqs=settings.ssl_cert_reqs,
    )
    try:
        config.load()
    except OSError as error:
        raise ConfigError(f"Cannot use --ssl-keyfile and --ssl-certfile ({error}). Give PEM files.") from None
    gc.freeze()
    sys.setswitchinterval(0.0002)  # how long each thread that prepares a request can keep the event loop waiting
    open_port(listener)
    with rare_collections(), asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(_Server(config, service).run_on(listener))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the loop took its handler along, and only the ending is left


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def run_on(self, listener: socket.socket) -> None:
        service = self._service
        await service.engine.connection.connect(service.settings.engine_timeout)
        chores = [asyncio.create_task(self._exit_on_failure())]
        if not service.settings.disable_log_stats:
            chores.append(asyncio.create_task(service.metrics.log_throughput()))
        try:
            await self.serve([listener])
        finally:
            service.close()
            for chore in chores:
                chore.cancel()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if path := self._service.settings.uds:
            logger.info("Serving %s at unix:%s", self._service.names[0], path)
            return
        host, port = (sockets or [])[0].getsockname()[:2]
        url = f"{'https' if self.config.is_ssl else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        logger.info("Serving %s at %s", self._service.names[0], url)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own raises the signal again at the end, which would skip the ending of the engine process."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._drain)
        yield

    def _drain(self) -> None:
        """New connections are refused at once. A second signal does not wait for running requests."""
        seconds = 0.0 if self.should_exit else self._service.settings.shutdown_timeout
        self.should_exit = True
        error = EngineError("The server is shutting down, and this request did not finish in time. Send it again.")
        loop = asyncio.get_running_loop()
        loop.call_later(min(seconds, _LAST_UPLOAD_SECONDS), self._service.intake.fail, error, True)
        loop.call_later(seconds, self._service.fail_requests, error)

    async def _exit_on_failure(self) -> None:
        await self._service.engine.connection.failed.wait()
        self._service.fail_requests(EngineError(str(self._service.engine.connection.failure)))
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        self.config.timeout_graceful_shutdown = 1
        self.should_exit = True
