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
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import msgspec
from msgspec import msgpack

from latentserve.engine.workers.channel import TICK_SECONDS, Channel
from latentserve.errors import LatentserveError, RequestError
from latentserve.options import EngineOptions
from latentserve.protocol.messages import Call, Report

_PR_SET_PDEATHSIG = 1


class Parent:
    """The process ends when the channel does, or the process that started it, whatever the main thread is in."""

    def __init__(self) -> None:
        self.arguments: dict[str, Any] = json.loads(sys.argv[1])
        self.options = EngineOptions(**self.arguments["options"])
        self.channel = Channel(socket.socket(fileno=self.arguments["channel"]))
        self._calls: SimpleQueue[list[Call]] = SimpleQueue()
        self._stalled: float | None = None  # None while it starts, which may take any time
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches ranks too, and is the parent's business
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

    def obey(self, targets: list[Any], reply: Callable[[Any], None], wait: bool) -> None:
        """Runs the calls that have arrived. With `wait`, the first has a tick to do so. "close" ends the process."""
        self._stalled = 0.0
        with suppress(Empty):
            for _ in range(max(self._calls.qsize(), wait)):
                for call in self._calls.get(timeout=TICK_SECONDS):
                    if call.name == "close":
                        sys.exit()
                    result = invoke(next((each for each in targets if hasattr(each, call.name)), targets[-1]), call)
                    if call.replies:
                        reply(result)

    def stop_clock(self) -> None:
        """Until the next `obey`, the main thread does not count as stalled."""
        self._stalled = None

    def reply(self, result: Any) -> None:
        self.channel.send(report_result(result))

    def _listen(self) -> None:
        # A fork of a dead parent would keep the channel open.
        while (calls := self.channel.receive(list[Call], lambda: os.getppid() != self.arguments["parent"])) is not None:
            self._calls.put(calls)
        _exit()

    def _beat(self) -> None:
        while True:
            self.channel.send(Report(stalled=self._stalled or 0.0))
            time.sleep(TICK_SECONDS)
            if (stalled := self._stalled) is not None:
                self._stalled = stalled + TICK_SECONDS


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
