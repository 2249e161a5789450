"""What a worker process and its supervisor say to each other: MessagePack, each message after its length."""

import socket
import struct
import threading
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import msgpack

from latentserve.protocol.control import EngineStats
from latentserve.protocol.request import Update

# Between heartbeats. Time limits count these ticks, not the clock: a machine that was suspended has lost no worker.
TICK_SECONDS = 0.25
_LENGTH = struct.Struct("<Q")
Message = TypeVar("Message")


class Call(msgspec.Struct, array_like=True):
    """To a worker: a method of the object that it serves, whose annotations say how to decode the arguments."""

    name: str
    args: msgspec.Raw
    replies: bool = False

    @classmethod
    def of(cls, name: str, *args: Any, replies: bool = False) -> "Call":
        return cls(name, msgspec.Raw(msgpack.encode(args)), replies)


class Report(msgspec.Struct, omit_defaults=True):
    """From a worker. Any report is a sign of life. Calls are answered in order, after a first result for the start."""

    result: msgspec.Raw = msgspec.Raw()
    refusal: str | None = None  # in place of a result; the worker goes on
    failure: str | None = None  # why the worker cannot go on
    traceback: str | None = None  # with a failure whose message was not written for the user
    stalled: float = 0.0  # in a heartbeat: seconds since the main thread last looked for calls
    updates: list[Update] = []
    stats: EngineStats | None = None


class Channel:
    """Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.set_inheritable(False)  # the other end learns of this process's death when the socket closes
        self.socket = connection
        self._buffer, self._sending = bytearray(), threading.Lock()

    def send(self, message: object) -> None:
        """A lost connection is left for the receiving side to notice."""
        payload = msgpack.encode(message)
        with self._sending, suppress(OSError):
            self.socket.sendall(_LENGTH.pack(len(payload)) + payload)

    def receive(self, kind: type[Message], max_bytes: int = 1 << 62) -> Message | None:
        """None if the other end has left or sends anything else. After a `TimeoutError`, it can be called again."""
        buffer = self._buffer
        try:
            while len(buffer) < _LENGTH.size or len(buffer) < (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
                if len(buffer) > max_bytes or not (data := self.socket.recv(1 << 18)):
                    return None
                buffer += data
            payload = buffer[_LENGTH.size : end]
            del buffer[:end]
            return msgpack.decode(payload, type=kind)
        except BlockingIOError:
            raise TimeoutError from None
        except (OSError, msgspec.DecodeError):
            return None

    def limit_wait(self, seconds: float) -> None:
        """For `receive` alone; 0 is no limit. `socket.settimeout` would also cut a `send` short."""
        timeval = struct.pack("ll", *divmod(int(seconds * 1e6), 10**6))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)

    def close(self) -> None:
        with self.socket, suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes the threads that wait in `send` or `receive`
