"""Starts and ends the engine process. See `worker.py` for the other end."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Self

from latentserve.engine.workers.channel import FrameReader, Report
from latentserve.errors import EngineError
from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineInfo

WORKER = "latentserve.engine.workers.engine_main"
_EXIT_SECONDS = 5


class EngineProcess:
    """The process leads a group of its own. So Ctrl-C does not reach it, and one signal ends all that it started."""

    def __init__(self, options: EngineOptions, worker: str = WORKER) -> None:
        self.options = options
        self.reader = FrameReader(Report)
        self.channel, theirs = socket.socketpair()
        self._responsive = False
        with theirs:
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)  # a busy server must not hold up a step
            # -P keeps the current folder, which may be a checkpoint's, off the import path.
            command = [sys.executable, "-P", "-m", worker, str(theirs.fileno()), json.dumps(asdict(options))]
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], process_group=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()
        if self._responsive:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_EXIT_SECONDS)
        self.kill()
        self._child.communicate()

    def wait_until_ready(self) -> EngineInfo:
        while data := self.channel.recv(1 << 16):
            for report in self.reader.feed(data):
                if report.failure is not None:
                    raise EngineError(report.failure)
                if report.info is not None:
                    self._responsive = True
                    return report.info
        status = self._child.wait()
        hint = " It was killed, most often for lack of memory." if status == -signal.SIGKILL else " See its log above."
        raise EngineError(f"The engine process ended with status {status} while it started.{hint}")

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # the group is empty, or only zombies remain
            os.killpg(self._child.pid, signal.SIGKILL)
