"""Processes that compile kernels into Triton's cache. Threads would take turns, since its front end holds the GIL.

Only that cache, whose keys cover all of a kernel's source and settings, carries their results. Whatever they fail to
put there is compiled by the caller, who then also sees the error.
"""

import io
import logging
import os
import pickle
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
from triton.runtime import JITFunction, cache, driver, jit

from latentserve.ops.runtime.policy import TRITON
from latentserve.subprocesses import Process, run_module

log = logging.getLogger(__name__)

WORKERS = min(os.cpu_count() or 1, 16)


def _hash_callees_first() -> None:
    """Or a kernel's key has the constants of only those callees that its process happens to have hashed before."""
    update = jit.DependenciesFinder._update_hash
    jit.DependenciesFinder._update_hash = lambda finder, callee: callee.cache_key and update(finder, callee)


if TRITON < (3, 9):
    _hash_callees_first()


class _KernelsByName(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, JITFunction):
            return pkgutil.resolve_name, (f"{obj.fn.__module__}:{obj.fn.__qualname__}",)
        return NotImplemented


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
            _KernelsByName(job := io.BytesIO()).dump((src, target, options))
            self._ask(job.getvalue())
        except Exception as error:
            log.debug("No other process compiled %s: %r", src.name, error)
        return triton.compile(src, target, options, **more)

    def _ask(self, job: bytes) -> None:
        with self._lock:
            self._process = self._process or self._start()
        connection = self._idle.get()
        try:
            connection.send_bytes(job)
            connection.recv_bytes()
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


def _fill_cache(src: ASTSource, target: Any, options: dict[str, Any]) -> None:
    driver.set_active(SimpleNamespace(get_current_target=lambda: target))  # kernels ask for it, and no GPU is opened
    triton.compile(src, target, options)


def _serve(connection: Connection) -> NoReturn:
    try:
        while True:
            job = connection.recv_bytes()
            with suppress(Exception):
                _fill_cache(*pickle.loads(job))
            connection.send_bytes(b"")
    finally:  # the caller has closed its end, or has died
        os._exit(0)


def _main(descriptors: list[int]) -> NoReturn:
    """Forks for each connection."""
    cache.triton_key()  # which hashes all of Triton, once for all forks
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
