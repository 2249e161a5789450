"""The engine process: how a server and its event loop see it, and then what it does."""

import asyncio
import gc
import logging
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

from latentserve.checkpoint.files import pin_revisions
from latentserve.engine.interpreter import rare_collections, show_logs
from latentserve.engine.submission import Submission
from latentserve.engine.workers.channel import TICK_SECONDS, Channel
from latentserve.engine.workers.supervisor import Supervisor, Worker, spawn
from latentserve.engine.workers.worker import Parent
from latentserve.errors import EngineError, LatentserveError
from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineInfo, EngineStats
from latentserve.protocol.messages import Call, Report
from latentserve.protocol.request import CoreRequest, Update

if TYPE_CHECKING:
    from latentserve.engine.core import EngineCore

log = logging.getLogger(__name__)

WORKER = __name__
ENGINE_TIMEOUT = 120.0
_EXIT_SECONDS = 5


class EngineProcess:
    """The process leads a group of its own. So Ctrl-C does not reach it, and one signal ends all that it started."""

    def __init__(self, options: EngineOptions, worker: str = WORKER) -> None:
        self.options, self.stats = pin_revisions(options), EngineStats()
        self.failure: EngineError | None = None
        self.failed = asyncio.Event()
        self._started = self._closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._sender = ThreadPoolExecutor(1, "engine")  # an engine that does not read must not block the event loop
        # Steps have a socket of their own, which the event loop reads: a thread in between would cost a wake-up and a
        # wait for the GIL at every token. Once its buffer is full, the engine is held back.
        (ours, theirs), (our_steps, their_steps) = socket.socketpair(), socket.socketpair()
        self._steps = Channel(our_steps)
        with their_steps:
            their_steps.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)  # for a server that is briefly busy
            arguments = {"options": asdict(self.options), "steps": their_steps.fileno()}
            self._process = spawn(worker, theirs, arguments, process_group=0, pass_fds=[their_steps.fileno()])
        self._supervisor = Supervisor(self._explain, self._ended, self._heard)
        self._supervisor.workers[0] = Worker(Channel(ours), self._process)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._close_steps()
        if self._started:
            self._send(Call.of("close"))  # so that other machines hear of a clean end
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        self._supervisor.end(EngineError("The server is shutting down."))

    def wait_until_ready(self) -> EngineInfo:
        info = self._supervisor.watch(EngineInfo)[0].result()
        self._started = True
        return info

    def subscribe(self, on_updates: Callable[[list[Update]], None], on_end: Callable[[EngineError], None]) -> None:
        """Both run on the event loop: `on_end` when the engine fails or is closed."""
        self._on_updates, self._on_end = on_updates, on_end

    async def connect(self, timeout: float = ENGINE_TIMEOUT) -> None:
        """From now on the engine counts as hung once it has been silent, or in one step, for `timeout` seconds."""
        self._loop, self._supervisor.patience = asyncio.get_running_loop(), timeout
        if self._supervisor.failure is not None:
            self._fail(str(self._supervisor.failure))
        else:
            self._loop.add_reader(self._steps.socket, self._take)

    def close(self) -> None:
        self._closed = True
        self._on_end(EngineError("The server is shutting down."))

    def check(self) -> None:
        if self.failure is not None or self._closed:
            raise EngineError(str(self.failure or "The server is shutting down."))

    def add(self, requests: list[CoreRequest]) -> None:
        self._send(Call.of("submit", Submission.of(requests)))

    def abort(self, ids: list[int]) -> None:
        self._send(*(Call.of("abort", id) for id in ids))

    async def call(self, name: str, *args: Any, returns: Any = Any) -> Any:
        """Runs the core's method `name` between two steps, after all that was sent before.

        Raises its `RequestError` if it refuses, and an `EngineError` if the engine fails.
        """
        self.check()
        sent = self._sender.submit(self._supervisor.call, 0, name, *args, returns=returns)
        return await asyncio.wrap_future(await asyncio.wrap_future(sent))

    def _send(self, *calls: Call) -> None:
        self._sender.submit(self._supervisor.send, [0], *calls)

    def _take(self) -> None:
        loop = asyncio.get_running_loop()
        reports = self._steps.poll(Report) if loop is self._loop else None
        if reports is None:  # the supervisor tells of the engine's end
            loop.remove_reader(self._steps.socket)
        for report in reports or ():
            self.stats = report.stats or self.stats
            self._on_updates(report.updates)

    def _close_steps(self) -> None:
        """From any thread. It frees an engine that is held back."""

        def close(loop: asyncio.AbstractEventLoop) -> None:
            loop.remove_reader(self._steps.socket)
            self._steps.close()

        if self._loop is None or self._loop.is_closed():
            return self._steps.close()
        with suppress(OSError):
            self._steps.socket.shutdown(socket.SHUT_RDWR)
        return self._post(close, self._loop)

    def _fail(self, message: str) -> None:
        if self.failure is None and not self._closed:
            log.error(message)
            self.failure = EngineError(message)
            self._on_end(self.failure)
            self.failed.set()

    # The rest runs on the supervisor's thread.

    def _heard(self, report: Report) -> None:
        self.stats = report.stats or self.stats
        if report.stalled >= self._supervisor.patience:
            self._supervisor.end(self._explain(0, None, self._supervisor.patience))

    def _ended(self, failure: LatentserveError) -> None:
        self._post(self._fail, str(failure))
        with suppress(ProcessLookupError, PermissionError):  # the group is empty, or only zombies remain
            os.killpg(self._process.pid, signal.SIGKILL)

    def _post(self, callback: Callable[[Any], None], argument: Any) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has been closed
                self._loop.call_soon_threadsafe(callback, argument)

    def _explain(self, _: int, report: Report | None, silence: float) -> EngineError:
        if report and report.traceback:
            log.error(report.traceback.strip())
            return EngineError(f"The engine failed: {report.failure}")
        if report:
            return EngineError(report.failure)
        if silence:
            return EngineError(
                f"The engine has been silent for {silence:g} s. If a step takes that long, raise --engine-timeout."
            )
        if self._started:
            return EngineError("The engine process has died.")
        status = self._process.wait()
        hint = "It was killed, most often for lack of memory." if status == -signal.SIGKILL else "See its log above."
        return EngineError(f"The engine process ended with status {status} while it started. {hint}")


def _start_core(options: EngineOptions) -> "EngineCore":
    gc.disable()  # importing torch makes a great many objects and hardly any garbage
    from latentserve.engine.core import start_core  # it takes seconds, and the parent is watched by then

    gc.freeze()
    gc.enable()
    return start_core(options)


class _Door:
    """The call that the core does not know, because only a request from another process is packed."""

    def __init__(self, core: "EngineCore") -> None:
        self._core = core

    def submit(self, submission: Submission) -> None:
        for request in submission.requests():
            self._core.add(request)


def _serve(parent: Parent, start_core: Callable[[EngineOptions], "EngineCore"]) -> None:
    steps = Channel(socket.socket(fileno=parent.arguments["steps"]))
    with closing(start_core(parent.options)) as core, rare_collections():
        if not parent.options.skip_tokenizer_init:
            core.prepare_grammars()  # or the first grammar would stall every running request
        gc.freeze()  # a full collection over torch and the model would stall a step
        parent.reply(core.info)
        stats_due, targets = 0.0, [_Door(core), core]
        while True:
            parent.obey(targets, parent.reply, wait=not core.has_work)
            report = Report(updates=core.step() if core.has_work else [])
            if (now := time.monotonic()) >= stats_due or not core.has_work:
                report.stats, stats_due = core.stats(), now + TICK_SECONDS
            if report.updates:
                parent.stop_clock()  # a caller that is slow to read has not made the engine hang
                steps.send(report)
            elif report.stats:
                parent.channel.send(report)


def main(start_core: Callable[[EngineOptions], "EngineCore"] = _start_core) -> None:
    parent = Parent()
    show_logs()
    parent.run(lambda: _serve(parent, start_core))


if __name__ == "__main__":
    main()
