"""The engine process: steps the core for the server that started it. See `process.py` for the other end."""

import atexit
import ctypes
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from latentserve.engine.collector import rare_collections
from latentserve.engine.logs import show_logs
from latentserve.engine.workers.channel import Command, FrameReader, Report, frame
from latentserve.errors import LatentserveError
from latentserve.options import EngineOptions

if TYPE_CHECKING:
    from latentserve.engine.core import Core

STATS_INTERVAL = 0.25  # seconds; also the heartbeat
_PR_SET_PDEATHSIG = 1


def _start_core(options: EngineOptions) -> "Core":
    gc.disable()  # importing torch makes a great many objects and hardly any garbage
    from latentserve.engine.core import start_core  # it takes seconds, and the parent is watched by then

    gc.freeze()
    gc.enable()
    return start_core(options)


def _die_with_parent() -> None:
    """The parent holds the other end of stdin and writes nothing. This works while the core loads or hangs."""
    if sys.platform == "linux":  # and this wakes the process if it has been paused
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT))
    while os.read(0, 1):
        pass
    _end_group()


def _end_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def _obey(core: "Core", command: Command) -> None:
    for request in command.add:
        core.add(request)
    for sequence_id in command.abort:
        core.abort(sequence_id)
    if command.reset_prefix_cache:
        core.reset_prefix_cache()


@rare_collections()
def _serve(core: "Core", channel: socket.socket) -> None:
    reader, stats_due = FrameReader(Command), 0.0
    while True:
        if select.select([channel], [], [], 0 if core.has_work else STATS_INTERVAL)[0]:
            if not (data := channel.recv(1 << 22)):
                return
            for command in reader.feed(data):
                _obey(core, command)
        report = Report(updates=core.step() if core.has_work else [])
        if (now := time.monotonic()) >= stats_due or not core.has_work:
            report.stats, stats_due = core.stats(), now + STATS_INTERVAL
        if report.updates or report.stats:
            channel.sendall(frame(report))


def main(start_core: Callable[[EngineOptions], "Core"] = _start_core) -> None:
    """The arguments are the socket's descriptor, and the options as JSON."""
    threading.Thread(target=_die_with_parent, daemon=True).start()
    atexit.register(_end_group)  # the first to be registered runs last
    show_logs()
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)  # the server learns of this process's death when the socket closes
    try:
        options = EngineOptions(**json.loads(sys.argv[2]))
        with closing(start_core(options)) as core:
            if not options.skip_tokenizer_init:
                core.prepare_grammars()  # or the first grammar would stall every running request
            gc.freeze()  # a full collection over torch and the model would stall a step
            channel.sendall(frame(Report(info=core.info)))
            _serve(core, channel)
    except Exception as error:
        expected = isinstance(error, LatentserveError)
        with suppress(OSError):  # the server has gone, and this error follows from that
            channel.sendall(frame(Report(failure=str(error) if expected else f"The engine failed: {error!r}")))
            if not expected:
                traceback.print_exc()
        sys.exit(1)


if __name__ == "__main__":
    main()
