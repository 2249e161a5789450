"""A worker process's side of its supervision. The main thread does the work; others listen and send heartbeats."""

import atexit
import ctypes
import inspect
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import msgspec
from msgspec import msgpack

from latentserve.engine.workers.channel import TICK_SECONDS, Call, Channel, Report
from latentserve.errors import LatentserveError, RequestError

_PR_SET_PDEATHSIG = 1


class Parent:
    """The process ends when the channel does, or the process that started it, whatever the main thread is in."""

    def __init__(self) -> None:
        self.arguments: dict[str, Any] = json.loads(sys.argv[1])
        self.channel = Channel(socket.socket(fileno=self.arguments["channel"]))
        self._calls: SimpleQueue[Call] = SimpleQueue()
        self._stalled: float | None = None  # None while it starts, which may take any time
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
        if sys.platform == "linux":  # a paused process must wake to see that its parent has died
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT))
        atexit.register(_exit)  # the first to be registered runs last
        self.start_thread(self._listen)
        self.start_thread(self._beat)

    def run(self, task: Callable[[], None]) -> None:
        """A worker that fails stays until it is ended, so that its peers do not blur the cause with theirs."""
        try:
            task()
        except Exception as error:
            self.channel.send(report_failure(error))
            threading.Event().wait()

    def start_thread(self, task: Callable[[], None]) -> None:
        threading.Thread(target=self.run, args=(task,), daemon=True).start()

    def calls(self, wait: bool) -> Iterator[Call]:
        """Those that have arrived. With `wait`, the first is given a tick to do so."""
        self._stalled = 0.0
        if wait:
            with suppress(Empty):
                yield self._calls.get(timeout=TICK_SECONDS)
        for _ in range(self._calls.qsize()):
            yield self._calls.get()

    def _listen(self) -> None:
        while (calls := self.channel.receive(list[Call])) is not None:
            for call in calls:
                self._calls.put(call)
        _exit()

    def _beat(self) -> None:
        while os.getppid() == self.arguments["parent"]:  # a fork of the parent would keep the channel open
            self.channel.send(Report(stalled=self._stalled or 0.0))
            time.sleep(TICK_SECONDS)
            if self._stalled is not None:
                self._stalled += TICK_SECONDS
        _exit()


def invoke(target: Any, call: Call) -> Any:
    """The method's result or, if a reply is awaited, its `RequestError`. Any other error ends the worker."""
    try:
        try:
            args = _argument_decoder(target.__class__, call.name).decode(call.args)
        except (AttributeError, TypeError, msgspec.ValidationError) as error:
            raise RequestError(f"The engine cannot take the call {call.name!r}: {error}") from None
        return getattr(target, call.name)(*args)
    except RequestError as error:
        if not call.replies:
            raise
        return error


def report_result(result: Any) -> Report:
    if isinstance(result, RequestError):
        return Report(refusal=str(result))
    return Report(result=msgspec.Raw(msgpack.encode(result)))


def report_failure(error: Exception) -> Report:
    if isinstance(error, LatentserveError):
        return Report(failure=str(error))
    return Report(failure=repr(error), traceback="".join(traceback.format_exception(error)))


@cache
def _argument_decoder(owner: type, name: str) -> msgpack.Decoder[Any]:
    _self, *parameters = inspect.signature(getattr(owner, name), eval_str=True).parameters.values()
    kinds = tuple(Any if each.annotation is each.empty else each.annotation for each in parameters)
    return msgpack.Decoder(tuple[kinds])  # type: ignore[valid-type]


def _exit() -> None:
    if os.getpgrp() == os.getpid():  # a group's leader takes all that it started with it
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
