"""The server's port: taken before the model loads, so that a clash shows at once, and opened when it is ready."""

import resource
import socket
import sys
from contextlib import suppress

from latentserve.errors import ConfigError
from latentserve.server.settings import ServerSettings
from latentserve.server.unix_socket import listen_at


def bind(settings: ServerSettings) -> socket.socket:
    """Connections are refused until `open_port`, because scripts take an open port for a ready server."""
    _allow_many_connections()
    if settings.uds:
        return listen_at(settings.uds)
    host, port = settings.host, settings.port
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    # Without SO_REUSEADDR, the last server's closed connections would block the port for a minute.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
    try:
        listener.bind((host, port))
        if port and sys.platform == "linux":
            # With it, Linux lets others bind the port too, unless it has been listened on and the option is off again.
            listener.listen()
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
            listener.shutdown(socket.SHUT_RD)  # stops listening, and stays bound
    except (OSError, OverflowError) as error:
        listener.close()
        raise _unusable(host, port, error) from None
    return listener


def open_port(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    try:
        listener.listen()
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _unusable(host, port, error) from None


def _unusable(host: str, port: int, error: Exception) -> ConfigError:
    return ConfigError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.")


def _allow_many_connections() -> None:
    """The usual limit of 1024 open files is below the length of the queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 65535 if hard == resource.RLIM_INFINITY else min(65535, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
