"""What crosses a channel between the engine's processes. An engine in one process needs none of it, nor msgspec."""

from typing import Any

import msgspec

from latentserve.protocol.control import EngineStats
from latentserve.protocol.request import Update


class Call(msgspec.Struct, array_like=True):
    """To a worker: a method of the object that it serves, whose annotations say how to decode the arguments."""

    name: str
    args: msgspec.Raw
    replies: bool = False

    @classmethod
    def of(cls, name: str, *args: Any, replies: bool = False) -> "Call":
        return cls(name, msgspec.Raw(msgspec.msgpack.encode(args)), replies)


class Report(msgspec.Struct, omit_defaults=True):
    """From a worker. Any report is a sign of life. Calls are answered in order, after a first result for the start."""

    result: msgspec.Raw = msgspec.Raw()
    refusal: str | None = None  # in place of a result; the worker goes on
    failure: str | None = None  # why the worker cannot go on
    traceback: str | None = None  # with a failure whose message was not written for the user
    stalled: float = 0.0  # in a heartbeat: seconds since the main thread last looked for calls
    updates: list[Update] = []
    stats: EngineStats | None = None


class Hello(msgspec.Struct):
    """From another machine, on one connection for each of its ranks and on one of its own."""

    node: int
    rank: int | None
    settings: dict[str, Any]  # all that the machines must agree on


class Notice(msgspec.Struct, omit_defaults=True):
    """To another machine: first the port of the store, and last the failure, or nothing if all went well."""

    store_port: int | None = None
    failure: str | None = None
