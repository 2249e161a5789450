"""One rank's process: how it is started, and what it does. See `cluster.py` for the other end."""

import gc
import logging
import os
import socket
import sys
from dataclasses import asdict
from queue import SimpleQueue
from typing import Any

from latentserve.engine.interpreter import rare_collections
from latentserve.engine.workers.supervisor import spawn
from latentserve.engine.workers.worker import Parent
from latentserve.options import EngineOptions
from latentserve.subprocesses import Process

SILENCE_SECONDS = 20  # a rank that has sent nothing for this long is lost
_LOOPBACK = "127.0.0.1"


def store_host(options: EngineOptions) -> str:
    return options.master_addr if options.nnodes > 1 else _LOOPBACK


def local_ranks(options: EngineOptions, node: int) -> range:
    each = options.ranks // options.nnodes
    return range(node * each, (node + 1) * each)


def start_rank(options: EngineOptions, rank: int, channel: socket.socket, port: int, store: int | None) -> Process:
    """`channel` leads to the driver. The rank that is given `store`, a socket listening on `port`, keeps the store."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    environment = {"OMP_NUM_THREADS": str(max(1, cores // len(local_ranks(options, 0))))} | dict(os.environ)
    if store_host(options) in (_LOOPBACK, "localhost"):
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    arguments = {"options": asdict(options), "rank": rank, "port": port, "store": store}
    return spawn(__name__, channel, arguments, env=environment, pass_fds=[] if store is None else [store])


def _serve(parent: Parent) -> None:
    """The main thread launches steps, and another waits for their results, so that the next launch is never late."""
    from latentserve.engine.executor import LocalExecutor  # torch takes seconds, and the parent is watched by then
    from latentserve.parallel.distributed import join, open_store

    def reply() -> None:
        executor.adopt_thread()
        while True:
            result = results.get()
            parent.reply(result.wait() if hasattr(result, "wait") else result)

    options, rank = parent.options, parent.arguments["rank"]
    if rank:
        logging.getLogger("latentserve").setLevel(logging.ERROR)  # every rank would give the same warnings
    store = open_store(store_host(options), parent.arguments["port"], parent.arguments["store"])
    executor = LocalExecutor(options, join(options, rank, store))
    gc.freeze()  # a full collection over torch and the model would stall a step, and with it every rank
    parent.reply(executor.spec)
    results: SimpleQueue[Any] = SimpleQueue()
    parent.start_thread(reply)
    with rare_collections():
        while True:
            parent.obey([executor], results.put, wait=True)


def main() -> None:
    sys.setswitchinterval(0.0005)  # a result must not wait 5 ms for the thread that launches kernels
    parent = Parent()
    parent.run(lambda: _serve(parent))


if __name__ == "__main__":
    main()
