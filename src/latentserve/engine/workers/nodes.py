"""Several machines. Each further one connects its ranks to the driver on the first, and then only watches them."""

import hashlib
import json
import logging
import select
import socket
import time
from contextlib import ExitStack
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from latentserve.checkpoint.files import find_folder, hub_commit, pin_revisions, read_json
from latentserve.engine.workers.channel import TICK_SECONDS, Channel
from latentserve.engine.workers.rank import SILENCE_SECONDS, local_ranks, start_rank
from latentserve.engine.workers.supervisor import Worker, kill
from latentserve.errors import ConfigError, EngineError, LatentserveError
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.protocol.messages import Hello, Notice
from latentserve.subprocesses import Process
from latentserve.version import __version__

log = logging.getLogger(__name__)

JOIN_SECONDS = 1800  # how long machines wait for each other at the start
# These may differ between machines.
_OWN_OPTIONS = ("model", "revision", "tokenizer", "tokenizer_revision", "download_dir", "node_rank", "master_addr")
_GREETING_SECONDS = 5
_GREETING_BYTES = 1 << 20
_LOST = "The connection to node 0 is lost. Check that machine and its log, and start all nodes again."


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port} ({error}). Give an address of the first machine as master_addr, "
            "and a free master_port."
        ) from None


class OtherNodes:
    """The first machine's side."""

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._lines: dict[int, Channel] = {}

    def admit(self, ranks: dict[int, Worker], store_port: int) -> None:
        """Wait for every other machine, and add to `ranks` those that it runs."""
        options = self._options
        if options.nnodes == 1:
            return
        settings, deadline = _settings(options), time.monotonic() + JOIN_SECONDS
        log.info("Waiting at %s:%d for the other nodes.", options.master_addr, options.master_port)
        with listen(options.master_addr, options.master_port) as door:
            while missing := self._missing(ranks):
                if not select.select([door], [], [], max(0, deadline - time.monotonic()))[0]:
                    raise EngineError(
                        f"Node {missing[0]} has not joined within {JOIN_SECONDS} s. Start the same command "
                        f"there with --node-rank {missing[0]}, and check that it can reach this machine."
                    )
                self._greet(Channel(door.accept()[0]), settings, ranks)
        for line in self._lines.values():
            line.send(Notice(store_port=store_port))

    def dismiss(self, failure: LatentserveError | None) -> None:
        for line in self._lines.values():
            line.send(Notice(failure=None if failure is None else str(failure)))
            line.close()

    def _missing(self, ranks: dict[int, Worker]) -> list[int]:
        nodes = range(1, self._options.nnodes)
        return [n for n in nodes if n not in self._lines or set(local_ranks(self._options, n)) - ranks.keys()]

    def _greet(self, caller: Channel, settings: dict[str, Any], ranks: dict[int, Worker]) -> None:
        if not (hello := caller.receive(Hello, lambda: caller.silence >= _GREETING_SECONDS, _GREETING_BYTES)):
            return caller.close()  # a health probe, say
        caller.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if name := next((name for name in settings if _differ(name, hello.settings, settings)), None):
            problem = (
                f"Node {hello.node} has {name}={hello.settings.get(name)!r}, but node 0 has {settings[name]!r}. "
                "Give every node the same kind of GPU, versions, model and engine options."
            )
        elif hello.rank is None and hello.node not in self._lines:
            self._lines[hello.node] = caller
            return None
        elif hello.rank is not None and hello.rank not in ranks:
            ranks[hello.rank] = Worker(caller)
            return None
        else:
            problem = f"Two machines have node_rank={hello.node}. Give each its own."
        caller.send(Notice(failure=problem))
        caller.close()
        raise ConfigError(problem)


def run_node(options: EngineOptions) -> None:
    """What a machine other than the first does. Returns when the first shuts down, and raises if anything fails."""
    Layout.of(options)
    options = pin_revisions(options)
    settings = _settings(options)
    processes: list[Process] = []
    log.info("Node %d is joining %s:%d.", options.node_rank, options.master_addr, options.master_port)
    with ExitStack() as stack:
        stack.callback(kill, processes)
        deadline = time.monotonic() + JOIN_SECONDS  # the first machine may start later than this one
        while not (line := _connect(options, Hello(options.node_rank, None, settings))):
            if time.monotonic() > deadline:
                raise EngineError(
                    f"Node 0 has not answered at {options.master_addr}:{options.master_port} within {JOIN_SECONDS} s. "
                    "Start it, and check master_addr, master_port and the firewall."
                )
            time.sleep(TICK_SECONDS)
        stack.callback(line.close)
        sockets = {}
        for rank in local_ranks(options, options.node_rank):
            if channel := _connect(options, Hello(options.node_rank, rank, settings)):
                sockets[rank] = stack.enter_context(channel.socket)
        if (store_port := _hear(line, processes).store_port) is not None:
            processes.extend(start_rank(options, rank, each, store_port, None) for rank, each in sockets.items())
            _hear(line, processes)


def _hear(line: Channel, processes: list[Process]) -> Notice:
    """Node 0's next notice. If a rank here dies, node 0 has a few seconds to say why."""
    notice = line.receive(Notice, lambda: any(process.poll() is not None for process in processes))
    notice = notice or line.receive(Notice, lambda: line.silence >= _GREETING_SECONDS) or Notice(failure=_LOST)
    if notice.failure is not None:
        raise EngineError(notice.failure)
    return notice


def _connect(options: EngineOptions, hello: Hello) -> Channel | None:
    try:
        channel = Channel(socket.create_connection((options.master_addr, options.master_port), _GREETING_SECONDS))
    except OSError:
        return None
    channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # a rank whose heartbeats go unacknowledged has lost the first machine
        channel.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000)
    channel.send(hello)
    return channel


def _settings(options: EngineOptions) -> dict[str, Any]:
    folder = find_folder(options)
    config = json.dumps(read_json(folder / "config.json"), sort_keys=True)
    shared = {name: value for name, value in asdict(options).items() if name not in _OWN_OPTIONS}
    model = {"config.json": hashlib.sha256(config.encode()).hexdigest()[:16], "commit": hub_commit(folder)}
    return {"version": __version__} | model | json.loads(json.dumps(shared)) | _arithmetic(options)


def _arithmetic(options: EngineOptions) -> dict[str, Any]:
    """Every shard samples for itself. With other kernels it could round, and so choose, differently."""
    on_gpus = options.device != "cpu" and torch.cuda.is_available()
    count = min(torch.cuda.device_count(), len(local_ranks(options, 0))) if on_gpus else 0
    gpus = sorted({torch.cuda.get_device_name(index) for index in range(count)})
    triton = import_module("triton").__version__ if gpus and find_spec("triton") else None
    return {"GPU": ", ".join(gpus) or None, "torch": str(torch.__version__), "triton": triton}


def _differ(name: str, theirs: dict[str, Any], ours: dict[str, Any]) -> bool:
    values = theirs.get(name), ours[name]
    return values[0] != values[1] and not (name == "commit" and None in values)  # a plain folder has no commit
