"""What the server and the engine process say to each other: MessagePack frames, each after its length."""

import struct
from typing import Generic, TypeVar

import msgspec

from latentserve.protocol.control import EngineInfo, EngineStats
from latentserve.protocol.request import CoreRequest, Update

_LENGTH = struct.Struct("<Q")
_encoder = msgspec.msgpack.Encoder()


class Command(msgspec.Struct, omit_defaults=True):
    """To the engine process. Closing the socket tells it to exit."""

    add: list[CoreRequest] = []
    abort: list[int] = []
    reset_prefix_cache: bool = False


class Report(msgspec.Struct, omit_defaults=True):
    """From the engine process. Any report is also a sign of life."""

    updates: list[Update] = []
    stats: EngineStats | None = None
    info: EngineInfo | None = None  # once, when it has started
    failure: str | None = None  # its last words


Message = TypeVar("Message", bound=msgspec.Struct)


def frame(message: msgspec.Struct) -> bytes:
    payload = _encoder.encode(message)
    return _LENGTH.pack(len(payload)) + payload


class FrameReader(Generic[Message]):
    def __init__(self, kind: type[Message]) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(kind)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """The messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            messages.append(self._decoder.decode(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
