"""One run over a batch file: what is left to do, the engine that does it, and the progress."""

import asyncio
import gc
import logging
import os
import signal
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import uvloop
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from latentserve.engine.interpreter import rare_collections
from latentserve.engine.process import WORKER, EngineProcess
from latentserve.errors import ConfigError, LatentserveError
from latentserve.frontend.inputs import TextOptions
from latentserve.options import EngineOptions
from latentserve.server.batch import transfer
from latentserve.server.batch.ledger import Ledger
from latentserve.server.batch.output_file import OutputFile, encode_row
from latentserve.server.run import start_service
from latentserve.server.settings import ServerSettings

if TYPE_CHECKING:
    from latentserve.server.batch.dispatch import Outcome
    from latentserve.server.service import Service

logger = logging.getLogger("latentserve")

_LEAST_INFLIGHT = 1024
_LOGGED_ERRORS = 5


@dataclass(frozen=True)
class BatchSettings:
    """Each is a flag of `latentserve run-batch`, which describes it."""

    input_file: str
    output_file: str
    output_tmp_dir: str | None = None
    max_inflight: int | None = None
    enable_metrics: bool = False


def run_batch(
    options: EngineOptions,
    text_options: TextOptions,
    settings: BatchSettings,
    server: ServerSettings,
    worker: str = WORKER,
) -> None:
    """Both files are checked before the model loads, and it does not if every line has its result."""
    folder, path = settings.output_tmp_dir, transfer.local_output(settings.output_file, settings.output_tmp_dir)
    with ExitStack() as stack, _ledger_errors():
        source = stack.enter_context(transfer.open_input(settings.input_file, folder))
        ledger = stack.enter_context(closing(Ledger(source, transfer.shown(settings.input_file))))
        ledger.read_input()
        with transfer.failing_as(f"write {path}"):
            output = stack.enter_context(closing(OutputFile(path)))
            if output.resumable and os.path.samestat(os.fstat(source.fileno()), path.stat()):
                raise ConfigError(f"{path} is the input too. Give another --output-file.")
            ledger.resume(output, server.served_model_name or [options.model])
        if ledger.done:
            logger.info("%s already has the results of %d of the %d lines.", path, ledger.done, ledger.total)
        job = _Job(ledger, output, settings)
        if ledger.done < ledger.total:
            with EngineProcess(options, worker) as process:
                # No line is turned away: no socket needs a key, and the dispatcher bounds the queue by waiting.
                server = replace(server, api_key=[], max_num_queued_reqs=sys.maxsize)
                job.run(start_service(process, text_options, server))
        logger.info("Finished: %d succeeded and %d failed, in %s.", ledger.done, job.failed, path)
        if transfer.is_url(settings.output_file):
            transfer.upload(path, settings.output_file)
    if job.failed and not ledger.done:
        raise LatentserveError("Every line failed. The first errors are above, and all are in the output.")


@contextmanager
def _ledger_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise ConfigError(f"Cannot keep the index of lines ({error}). Set TMPDIR to a folder with room.") from None


class _Job:
    def __init__(self, ledger: Ledger, output: OutputFile, settings: BatchSettings) -> None:
        self._ledger, self._output, self._settings = ledger, output, settings
        self.failed = 0

    def run(self, service: "Service") -> None:
        ledger, service.interactive = self._ledger, False
        if self._settings.enable_metrics:
            self._serve_metrics(service)
        interval = 0.2 if sys.stderr.isatty() else 30  # a log file keeps every frame
        self._bar = tqdm(total=ledger.total, initial=ledger.done, unit="line", mininterval=interval, smoothing=0.05)
        gc.freeze()
        try:
            with self._bar, logging_redirect_tqdm([logger]), rare_collections():
                uvloop.run(self._dispatch(service))
        except BaseException as error:
            again = " Run the same command to go on." if self._output.resumable else ""
            logger.warning("Stopped with %d of %d lines done.%s", ledger.done, ledger.total, again)
            if isinstance(error, asyncio.CancelledError):
                sys.exit(128 + signal.SIGTERM)
            raise

    async def _dispatch(self, service: "Service") -> None:
        from latentserve.server.batch.dispatch import Dispatcher

        options, settings = service.engine.connection.options, service.settings
        # Twice what can run, so that the engine never waits for a line to be read.
        enough = max(_LEAST_INFLIGHT, 2 * options.max_num_seqs * options.data_parallel_size)
        dispatcher = Dispatcher(service, self._settings.max_inflight or enough, self._record)
        await service.engine.connection.connect(settings.engine_timeout)
        work = asyncio.create_task(dispatcher.run(self._ledger.pending()))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, work.cancel)
        if not settings.disable_log_stats:
            self._stats = asyncio.create_task(service.metrics.log_throughput())  # cancelled when the loop ends
        with closing(service):
            await work

    def _record(self, outcome: "Outcome") -> None:
        line, *_, error = outcome
        self._output.append(encode_row(*outcome))
        if error is None:
            self._ledger.done += 1
        else:
            self.failed += 1
            self._bar.set_postfix(failed=self.failed, refresh=False)
            if self.failed <= _LOGGED_ERRORS:
                logger.warning("Line %d: %s", line.number, error["message"])
        self._bar.update()

    def _serve_metrics(self, service: "Service") -> None:
        from prometheus_client import start_http_server

        host, port = service.settings.host, service.settings.port
        with transfer.failing_as(f"serve metrics on {host}:{port}"):
            server, _ = start_http_server(port, host, service.metrics.registry)
        logger.info("Metrics are on %s, port %d.", host, server.server_port)
