"""What a generation yields, in no API's shape. Events are copies, so any thread may encode them.

A read gives, for each choice that has advanced:  [Start]  reply  Tokens  [Usage]  [Finish]
`Usage` is in a choice's first and last read. Unless the request is streamed there is one read, in which the
reasoning, the text and each call are one event.
"""

from dataclasses import dataclass

from latentserve.protocol.request import TokenLogprobs


@dataclass(slots=True)
class Event:
    index: int  # of the choice


@dataclass(slots=True)
class Start(Event):
    prompt: list[int]
    logprobs: list[TokenLogprobs]  # if asked for: one a prompt token but the first


@dataclass(slots=True)
class Reasoning(Event):
    text: str


@dataclass(slots=True)
class Text(Event):
    text: str


@dataclass(slots=True)
class CallStart(Event):
    call: int  # counts the choice's tool calls from 0
    id: str | None
    name: str
    arguments: str  # the start of their JSON


@dataclass(slots=True)
class CallArguments(Event):
    call: int
    arguments: str


@dataclass(slots=True)
class Tokens(Event):
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # if asked for: one a token


@dataclass(slots=True)
class Usage(Event):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int  # so far
    reasoning_tokens: int = 0  # among those


@dataclass(slots=True)
class Finish(Event):
    reason: str  # "stop" or "length"
    stop_reason: int | str | None  # the request's own stop string or stop id, if one ended it
    has_calls: bool
