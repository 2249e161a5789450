"""Starts, calls, watches and ends workers: a server's engine process, or a driver's ranks. See also `worker.py`."""

import json
import math
import os
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import msgpack

from latentserve.engine.workers.channel import Channel
from latentserve.errors import LatentserveError, RequestError
from latentserve.protocol.messages import Call, Report
from latentserve.subprocesses import Process, run_module

_REAP_SECONDS = 5  # a process inside a hung GPU driver cannot die yet, and is not waited for


def spawn(module: str, channel: socket.socket, arguments: dict[str, Any], **popen: Any) -> Process:
    """Runs `module` as a worker. This takes `channel`, the worker's end, away from the caller."""
    with channel:
        arguments = arguments | {"parent": os.getpid(), "channel": channel.fileno()}
        descriptors = [channel.fileno(), *popen.pop("pass_fds", ())]
        return run_module(module, json.dumps(arguments), pass_fds=descriptors, **popen)


def kill(processes: Collection[Process]) -> None:
    """Workers hold nothing that needs saving, and one that waits in a collective heeds no gentler signal."""
    for process in processes:
        process.kill()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_REAP_SECONDS)


@dataclass
class Worker:
    channel: Channel
    process: Process | None = None  # None if it is on another machine
    awaited: deque[tuple[Future[Any], Any]] = field(default_factory=deque)  # each reply to come, with its type


class Supervisor:
    """Workers stand or fall together. After any failure, all have been ended and every call raises that failure.

    The callbacks run on the threads that listen to the workers. `explain` words a failure, given the worker's index,
    its report of the failure if it made one, and its seconds of silence if they ran out; with neither, it has died.
    """

    def __init__(
        self,
        explain: Callable[[int, Report | None, float], LatentserveError],
        on_end: Callable[[LatentserveError], None],
        on_report: Callable[[Report], None] = lambda report: None,
    ) -> None:
        self.workers: dict[int, Worker] = {}
        self.patience = math.inf  # seconds of silence after which a worker is lost
        self.failure: LatentserveError | None = None
        self._explain, self._on_end, self._on_report = explain, on_end, on_report
        self._lock = threading.RLock()

    def watch(self, ready: type) -> list[Future[Any]]:
        """Once all `workers` are there. Returns what each says when it has started."""
        replies = [self._expect(index, ready) for index in sorted(self.workers)]
        for index in self.workers:
            threading.Thread(target=self._listen, args=(index,), name=f"worker {index}", daemon=True).start()
        return replies

    def send(self, indices: Iterable[int], *calls: Call) -> None:
        self.check()
        for index in indices:
            self.workers[index].channel.send(calls)

    def call(self, index: int, name: str, *args: Any, returns: Any = Any) -> Future[Any]:
        call = Call.of(name, *args, replies=True)
        reply = self._expect(index, returns)
        self.send([index], call)
        return reply

    def check(self) -> None:
        with self._lock:
            if self.failure is not None:
                raise self.failure

    def end(self, failure: LatentserveError) -> None:
        with self._lock:
            if self.failure is not None:
                return
            self.failure = failure
            self._on_end(failure)
            kill([worker.process for worker in self.workers.values() if worker.process])
            for worker in self.workers.values():
                worker.channel.close()
                while worker.awaited:
                    worker.awaited.popleft()[0].set_exception(failure)

    def _expect(self, index: int, kind: Any) -> Future[Any]:
        reply: Future[Any] = Future()
        reply.set_running_or_notify_cancel()  # the worker will answer even if the caller has left
        with self._lock:
            self.check()
            self.workers[index].awaited.append((reply, kind))
        return reply

    def _listen(self, index: int) -> None:
        worker = self.workers[index]

        def is_silent() -> bool:
            return worker.channel.silence >= self.patience

        while (report := worker.channel.receive(Report, is_silent)) and report.failure is None:
            if report.result or report.refusal is not None:
                with self._lock:
                    if self.failure is None:
                        _resolve(*worker.awaited.popleft(), report)
            self._on_report(report)
        if self.failure is None:
            self.end(self._explain(index, report, self.patience if is_silent() else 0))


def _resolve(reply: Future[Any], kind: Any, report: Report) -> None:
    try:
        if report.refusal is not None:
            raise RequestError(report.refusal)
        reply.set_result(msgpack.decode(report.result, type=kind))
    except Exception as error:  # also if the caller named the wrong type
        reply.set_exception(error)
