"""Starting and ending the ranks of one machine. See `worker.py` for the other end."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from latentserve.options import EngineOptions

WORKER = "latentserve.engine.workers.rank"
LOOPBACK = "127.0.0.1"
_REAP_SECONDS = 5  # a process inside a hung GPU driver cannot die yet, and is not waited for


def store_host(options: EngineOptions) -> str:
    return options.master_addr if options.nnodes > 1 else LOOPBACK


def local_ranks(options: EngineOptions, node: int) -> range:
    each = options.ranks // options.nnodes
    return range(node * each, (node + 1) * each)


def start_rank(
    options: EngineOptions, rank: int, channel: socket.socket, store_port: int, store: socket.socket | None = None
) -> subprocess.Popen[bytes]:
    """`channel` leads to the driver. The rank that is given the listening socket `store` keeps the store."""
    arguments = {
        "options": asdict(options),
        "rank": rank,
        "parent": os.getpid(),
        "channel": channel.fileno(),
        "store_port": store_port,
        "store": store and store.fileno(),
    }
    # -P keeps the current folder, which may be a checkpoint's, off the import path.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", WORKER, json.dumps(arguments)],
        stdin=subprocess.DEVNULL,
        pass_fds=[each.fileno() for each in (channel, store) if each],
        env=_environment(options),
    )


def end_ranks(processes: Iterable[subprocess.Popen[bytes]]) -> None:
    """Ranks hold nothing that needs saving, and one that waits in a collective heeds no gentler signal."""
    for process in processes:
        process.kill()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_REAP_SECONDS)


def _environment(options: EngineOptions) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    environment = {"OMP_NUM_THREADS": str(max(1, cores // len(local_ranks(options, 0))))} | dict(os.environ)
    if store_host(options) in (LOOPBACK, "localhost"):
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    home = Path(__file__).parents[3]
    if home.name not in ("site-packages", "dist-packages"):  # a script may have found the package through sys.path
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    return environment
