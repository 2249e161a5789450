"""A connection between two processes. It carries MessagePack, never a pickle, each message after its length."""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec import DecodeError, msgpack

# Between heartbeats. Time limits count these ticks, not the clock: a machine that was suspended has lost no worker.
TICK_SECONDS = 0.25
_LENGTH = struct.Struct("<Q")
Message = TypeVar("Message")


class Channel:
    """Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        # `recv` returns after a tick. `settimeout` would also cut a `sendall` short.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(TICK_SECONDS * 1e6)))
        connection.set_inheritable(False)  # the other end learns of this process's death when the socket closes
        self.socket = connection
        self.silence = 0.0  # seconds for which `receive` has heard nothing
        self._buffer, self._sending = bytearray(), threading.Lock()

    def send(self, message: object) -> None:
        """A lost connection is left for the receiving side to notice."""
        payload = msgpack.encode(message)
        with self._sending, suppress(OSError):
            self.socket.sendall(_LENGTH.pack(len(payload)) + payload)

    def receive(self, kind: type[Message], give_up: Callable[[], bool], max_bytes: int = 1 << 62) -> Message | None:
        """None if the other end has left or sends anything else, or if `give_up` says so after a silent tick."""
        buffer, self.silence = self._buffer, 0.0
        with suppress(OSError, DecodeError):
            while (payload := self._next_payload()) is None:
                try:
                    if len(buffer) > max_bytes or not (data := self.socket.recv(1 << 18)):
                        return None
                    buffer += data
                    self.silence = 0.0
                except BlockingIOError:
                    self.silence += TICK_SECONDS
                    if give_up():
                        return None
            return msgpack.decode(payload, type=kind)
        return None

    def poll(self, kind: type[Message]) -> list[Message] | None:
        """For an event loop: the messages that have arrived, without waiting. None if the other end has left."""
        try:
            if not (data := self.socket.recv(1 << 16, socket.MSG_DONTWAIT)):
                return None
        except OSError as error:
            return [] if isinstance(error, BlockingIOError) else None
        self._buffer += data
        return [msgpack.decode(payload, type=kind) for payload in iter(self._next_payload, None)]

    def _next_payload(self) -> bytearray | None:
        buffer = self._buffer
        if len(buffer) < _LENGTH.size or len(buffer) < (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            return None
        payload = buffer[_LENGTH.size : end]
        del buffer[:end]
        return payload

    def close(self) -> None:
        with self.socket, suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes the threads that wait in `send` or `receive`
