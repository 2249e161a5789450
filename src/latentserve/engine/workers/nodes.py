"""Several machines. Each further one connects its ranks to the driver on the first, and then only watches them."""

import hashlib
import json
import logging
import select
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

from latentserve.checkpoint.files import find_folder, read_json
from latentserve.engine.workers import messages as protocol
from latentserve.engine.workers.channel import frame
from latentserve.engine.workers.messages import Hello, Notice, receive_one
from latentserve.engine.workers.rank_process import end_ranks, local_ranks, start_rank
from latentserve.errors import ConfigError, EngineError, LatentserveError
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.version import __version__

log = logging.getLogger(__name__)

_OWN_OPTIONS = ("model", "download_dir", "node_rank", "master_addr")  # these may differ between machines
_GREETING_SECONDS = 5
_POLL_SECONDS = 0.2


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
        self._lines: dict[int, socket.socket] = {}

    def admit(self, channels: dict[int, socket.socket], store_port: int) -> None:
        """Wait for every other machine, and add its ranks to `channels`."""
        options = self._options
        if options.nnodes == 1:
            return
        settings, deadline = _settings(options), time.monotonic() + protocol.JOIN_SECONDS
        log.info("Waiting at %s:%d for the other nodes.", options.master_addr, options.master_port)
        with listen(options.master_addr, options.master_port) as door:
            while missing := self._missing(channels):
                if not select.select([door], [], [], max(0, deadline - time.monotonic()))[0]:
                    raise EngineError(
                        f"Node {missing[0]} has not joined within {protocol.JOIN_SECONDS} s. Start the same command "
                        f"there with --node-rank {missing[0]}, and check that it can reach this machine."
                    )
                self._greet(door.accept()[0], settings, channels)
        self._tell(Notice(store_port=store_port))

    def dismiss(self, failure: LatentserveError | None) -> None:
        self._tell(Notice(failure=None if failure is None else str(failure)))
        for line in self._lines.values():
            line.close()

    def _missing(self, channels: dict[int, socket.socket]) -> list[int]:
        nodes = range(1, self._options.nnodes)
        return [n for n in nodes if n not in self._lines or set(local_ranks(self._options, n)) - channels.keys()]

    def _greet(self, caller: socket.socket, settings: dict[str, Any], channels: dict[int, socket.socket]) -> None:
        caller.settimeout(_GREETING_SECONDS)
        if (hello := receive_one(caller, Hello)) is None:
            return caller.close()  # a health probe, say
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        known, key = (self._lines, hello.node) if hello.rank is None else (channels, hello.rank)
        differing = [name for name in settings if hello.settings.get(name) != settings[name]]
        if differing:
            name = differing[0]
            problem = (
                f"Node {hello.node} has {name}={hello.settings.get(name)!r}, but node 0 has {settings[name]!r}. "
                "Give every node the same version, model and engine options."
            )
        elif key in known:
            problem = f"Two machines have node_rank={hello.node}. Give each its own."
        else:
            known[key] = caller
            return None
        with caller, suppress(OSError):
            caller.sendall(frame(Notice(failure=problem)))
        raise ConfigError(problem)

    def _tell(self, notice: Notice) -> None:
        for line in self._lines.values():
            with suppress(OSError):  # its ranks' silence reports a lost machine
                line.sendall(frame(notice))


def run_node(options: EngineOptions) -> None:
    """What a machine other than the first does. Returns when the first shuts down, and raises if anything fails."""
    Layout.of(options)
    settings, ranks = _settings(options), local_ranks(options, options.node_rank)
    processes: list[subprocess.Popen[bytes]] = []
    log.info("Node %d is joining %s:%d.", options.node_rank, options.master_addr, options.master_port)
    with ExitStack() as stack:
        stack.callback(end_ranks, processes)
        line = stack.enter_context(_call(options, Hello(options.node_rank, None, settings)))
        channels = {}
        for rank in ranks:
            if channel := _call_again(options, Hello(options.node_rank, rank, settings)):
                channels[rank] = stack.enter_context(channel)
        if (store_port := _hear(line).store_port) is None:
            return
        for rank, channel in channels.items():
            with channel:
                processes.append(start_rank(options, rank, channel, store_port))
        while not select.select([line], [], [], _POLL_SECONDS)[0]:
            if any(process.poll() is not None for process in processes):
                line.settimeout(_GREETING_SECONDS)  # the driver knows why, if it can still be heard
                break
        _hear(line)


def _hear(line: socket.socket) -> Notice:
    notice = receive_one(line, Notice)
    if notice is None:
        raise EngineError(
            "The connection to node 0 is lost. Check that machine and its log, and start all nodes again."
        )
    if notice.failure is not None:
        raise EngineError(notice.failure)
    return notice


def _call(options: EngineOptions, hello: Hello) -> socket.socket:
    """The first machine may start later than this one."""
    deadline = time.monotonic() + protocol.JOIN_SECONDS
    while time.monotonic() < deadline:
        if channel := _call_again(options, hello):
            return channel
        time.sleep(_POLL_SECONDS)
    raise EngineError(
        f"Node 0 has not answered at {options.master_addr}:{options.master_port} within {protocol.JOIN_SECONDS} s. "
        "Start it, and check master_addr, master_port and the firewall."
    )


def _call_again(options: EngineOptions, hello: Hello) -> socket.socket | None:
    try:
        channel = socket.create_connection((options.master_addr, options.master_port), _GREETING_SECONDS)
        channel.sendall(frame(hello))
    except OSError:
        return None
    channel.settimeout(None)
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # a rank whose heartbeats go unacknowledged has lost the first machine
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, protocol.SILENCE_SECONDS * 1000)
    return channel


def _settings(options: EngineOptions) -> dict[str, Any]:
    config = json.dumps(read_json(find_folder(options) / "config.json"), sort_keys=True)
    shared = {name: value for name, value in asdict(options).items() if name not in _OWN_OPTIONS}
    identity = {"version": __version__, "config.json": hashlib.sha256(config.encode()).hexdigest()[:16]}
    return identity | json.loads(json.dumps(shared))
