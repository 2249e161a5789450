"""What the driver, the ranks and the other machines say to each other. Plain data, in the frames of `wire.py`."""

import socket
from typing import Any, TypeVar

import msgspec

from latentserve.engine.workers.channel import FrameReader
from latentserve.protocol.control import EngineInfo
from latentserve.protocol.step import Capacity, Plan, StepResult

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 20  # a rank that has sent nothing for this long is lost
STEP_SECONDS = 300  # a step that takes longer has hung, even if every rank still sends heartbeats
JOIN_SECONDS = 1800  # how long machines wait for each other at the start

_GREETING_BYTES = 1 << 20
M = TypeVar("M", bound=msgspec.Struct)


class Order(msgspec.Struct, omit_defaults=True):
    """To a rank. Each holds one of a plan, masks, or the wish for the experts' counts."""

    plan: Plan | None = None
    samples: bool = False  # whether masks will follow this plan
    masks: dict[int, bytes] | None = None
    replies: bool = False  # whether this rank is the one that reports the step's result
    count_experts: bool = False


class Ready(msgspec.Struct):
    info: EngineInfo
    capacity: Capacity
    token_budget: int
    overlap_scheduling: bool


class Reply(msgspec.Struct, omit_defaults=True):
    """From a rank, in the order in which they were asked for. An empty one is a heartbeat."""

    ready: Ready | None = None
    result: StepResult | None = None
    expert_tokens: dict[int, list[int]] | None = None
    refusal: str | None = None  # a `ConfigError`
    crash: str | None = None  # any other exception, with its traceback


class Hello(msgspec.Struct):
    """From another machine, on one connection for each of its ranks and on one of its own."""

    node: int
    rank: int | None
    settings: dict[str, Any]  # all that the machines must agree on


class Notice(msgspec.Struct, omit_defaults=True):
    """To another machine: first the port of the store, and in the end neither that nor, if all went well, a failure."""

    store_port: int | None = None
    failure: str | None = None


def receive_one(channel: socket.socket, kind: type[M]) -> M | None:
    """One small message, and not a byte beyond it. None if the other end leaves, is too slow or sends anything else."""
    reader = FrameReader(kind)
    try:
        for _ in range(_GREETING_BYTES):
            if not (byte := channel.recv(1)):
                break
            for message in reader.feed(byte):
                return message
    except (OSError, msgspec.DecodeError):
        pass
    return None
