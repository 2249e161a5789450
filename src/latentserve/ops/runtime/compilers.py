"""Processes that compile kernels into Triton's cache. Threads would take turns, since its front end holds the GIL.

Only that cache, whose keys cover all of a kernel's source and settings, carries their results. Whatever they fail to
put there is compiled by the caller, who then also sees the error.
"""

import logging
import os
import pkgutil
import sys
import threading
from contextlib import suppress
from copy import copy
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from subprocess import DEVNULL
from types import SimpleNamespace
from typing import Any, NoReturn

import triton
from triton.compiler import ASTSource
from triton.runtime import cache, driver

from latentserve.subprocesses import Process, run_module

log = logging.getLogger(__name__)

WORKERS = min(os.cpu_count() or 1, 16)


class _NotCachedError(Exception):
    pass


def _refuse(*_: Any) -> NoReturn:
    raise _NotCachedError


class Compilers:
    """The processes start with the first kernel that is not cached."""

    def __init__(self) -> None:
        self._kernels: set[Any] = set()
        self._lock = threading.Lock()
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._process: Process | None = None

    def take_over(self, kernel: Any) -> None:
        """Until `close`, the threads that would compile this kernel's variants wait for a process to do it."""
        if kernel not in self._kernels:
            kernel.device_caches[driver.active.get_current_device()]  # the first look-up sets `compile`
            kernel.compile = self._compile
            self._kernels.add(kernel)

    def close(self) -> None:
        for kernel in self._kernels:
            kernel.compile = triton.compile
        while not self._idle.empty():
            self._idle.get().close()
        if self._process:
            self._process.wait()

    def _compile(self, src: ASTSource, target: Any, options: dict[str, Any], **more: Any) -> Any:
        only_cached = copy(src)
        only_cached.make_ir = _refuse
        with suppress(_NotCachedError):
            return triton.compile(only_cached, target, options, **more)
        try:
            self._ask((f"{src.fn.fn.__module__}:{src.name}", src.signature, src.constants, src.attrs, target, options))
        except Exception as error:
            log.debug("No other process compiled %s: %r", src.name, error)
        return triton.compile(src, target, options, **more)

    def _ask(self, job: tuple[Any, ...]) -> None:
        with self._lock:
            self._process = self._process or self._start()
        connection = self._idle.get()
        try:
            connection.send(job)
            connection.recv()
        finally:
            self._idle.put(connection)

    def _start(self) -> Process:
        ours, theirs = zip(*(Pipe() for _ in range(WORKERS)), strict=True)
        descriptors = [each.fileno() for each in theirs]
        process = run_module(__name__, *map(str, descriptors), pass_fds=descriptors, stdout=DEVNULL, stderr=DEVNULL)
        for own, other in zip(ours, theirs, strict=True):
            self._idle.put(own)
            other.close()
        return process


def _fill_cache(name: str, signature: Any, constants: Any, attrs: Any, target: Any, options: dict[str, Any]) -> None:
    driver.set_active(SimpleNamespace(get_current_target=lambda: target))  # kernels ask for it, and no GPU is opened
    triton.compile(ASTSource(pkgutil.resolve_name(name), signature, constants, attrs), target, options)


def _serve(connection: Connection) -> NoReturn:
    try:
        while True:
            job = connection.recv()
            with suppress(Exception):
                _fill_cache(*job)
            connection.send(None)
    finally:  # the caller has closed its end, or has died
        os._exit(0)


def _main(descriptors: list[int]) -> NoReturn:
    """Forks for each connection, after doing once the slow things that all would do."""
    import torch  # noqa: F401 (every module of kernels does)

    cache.triton_key()
    forks = []
    while descriptors:
        connection = Connection(descriptors.pop())
        if (fork := os.fork()) == 0:
            for other in descriptors:  # or the caller would not notice the death of the fork that has it
                os.close(other)
            _serve(connection)
        connection.close()
        forks.append(fork)
    for fork in forks:
        os.waitpid(fork, 0)
    os._exit(0)


if __name__ == "__main__":
    _main([int(each) for each in sys.argv[1:]])
