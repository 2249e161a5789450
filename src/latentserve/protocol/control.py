"""What the engine's processes say to each other besides steps: facts about themselves, calls and reports."""

from dataclasses import dataclass, fields
from typing import Any

import msgspec

from latentserve.protocol.request import Update
from latentserve.protocol.step import Capacity


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """Facts about a started engine."""

    folder: str  # holds the config and the tokenizer's files
    model_type: str
    vocab_size: int
    max_model_len: int  # a sequence of this length fits an empty cache
    cache_tokens: int
    cache_bytes_per_token: float
    weight_bytes: int
    device: str
    dtype: str


@dataclass(frozen=True, slots=True)
class ExecutorSpec:
    """Facts about a started rank or replica. The sizes in `info` are its own share."""

    info: EngineInfo
    capacity: Capacity
    token_budget: int
    overlap_scheduling: bool  # whether a step may take a token that the step before it is still sampling


@dataclass(slots=True)
class EngineStats:
    """Gauges, then counters since the start."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # the share of pages held by sequences; exactly 0 when all are free
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    expert_tokens: dict[int, list[int]] | None = None  # by layer, then expert; only with `enable_expert_metrics`

    @classmethod
    def total(cls, replicas: list["EngineStats"]) -> "EngineStats":
        total = cls()
        for name in (field.name for field in fields(cls) if field.name != "expert_tokens"):
            setattr(total, name, sum(getattr(each, name) for each in replicas))
        total.cache_usage /= len(replicas)
        if counted := [each.expert_tokens for each in replicas if each.expert_tokens]:
            total.expert_tokens = {
                layer: [sum(counts) for counts in zip(*(each[layer] for each in counted), strict=True)]
                for layer in counted[0]
            }
        return total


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
