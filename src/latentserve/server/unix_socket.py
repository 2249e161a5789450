"""The listener of `--uds`."""

import socket
from contextlib import suppress
from pathlib import Path

from latentserve.errors import ConfigError


def listen_at(path: str) -> socket.socket:
    """Replaces the socket file of a server that has ended, and nothing else."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        if Path(path).is_socket():
            _remove_if_stale(path)
        listener.bind(path)
        listener.listen()  # at once, or a second server would take this one's file for stale while the model loads
    except OSError as error:
        listener.close()
        raise ConfigError(f"Cannot listen on {path} ({error}). Choose another --uds.") from None
    return listener


def _remove_if_stale(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as probe, suppress(BlockingIOError):  # a live server whose queue is full
        probe.setblocking(False)
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            Path(path).unlink()
