"""The event stream without HTTP, and a second API over the same service. The scripted core runs in this process."""

import asyncio
import json
from functools import partial

import httpx
import pytest

from latentserve import SamplingParams
from latentserve.frontend.events import CallArguments, CallStart, Finish, Reasoning, Start, Text, Tokens, Usage
from latentserve.frontend.generation import GenerationRequest
from latentserve.frontend.inputs import Frontend, ModelText, TextOptions
from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineInfo
from latentserve.server import app
from latentserve.server.service import Api, Body, Service
from latentserve.server.settings import ServerSettings
from latentserve.text.chat.prompt import ChatRequest
from latentserve.text.tools.formats import TOOL_FORMATS
from tests.server.harness import HELLO
from tests.server.scripted import _Sequence
from tests.text.families import tool


@pytest.fixture(scope="module")
def frontend(glm_folder):
    options = EngineOptions(str(glm_folder))
    info = EngineInfo(options.model, "llama", 384, 4096, 4096, 1.0, 1, "cpu", "float32")
    return Frontend(ModelText(options, TextOptions()), info, options)


def saying(frontend, text, **script):
    return json.dumps({"script": {"tokens": frontend.text.tokenizer.encode(text, False), **script}})


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_becomes_typed_events(frontend, stream):
    salt = saying(frontend, "ab</think>cd" + TOOL_FORMATS["glm47"].write([("weather", {"city": "Bern"})]))
    conversation = ChatRequest(HELLO, tools=[tool("weather", {"city": {"type": "string"}})])
    generation = frontend.generation(GenerationRequest(conversation, SamplingParams(max_tokens=99), stream, salt))
    sequence, events = _Sequence(generation.choices[0].request), []
    while generation.unfinished:
        generation.advance(0, sequence.step())
        if stream or not generation.unfinished:
            events += generation.read()

    def of(*kinds):
        return [event for event in events if isinstance(event, kinds)]

    assert of(Start) == events[:1] and of(Finish) == events[-1:] == [Finish(0, "stop", None, has_calls=True)]
    assert ["".join(event.text for event in of(kind)) for kind in (Reasoning, Text)] == ["ab", "cd"]
    assert [event.name for event in of(CallStart)] == ["weather"] and bool(of(CallArguments)) == stream
    assert json.loads("".join(event.arguments for event in of(CallStart, CallArguments))) == {"city": "Bern"}
    assert sum(len(event.token_ids) for event in of(Tokens)) == sequence.made
    assert of(Usage)[-1] == Usage(0, len(sequence.request.prompt), 0, sequence.made, reasoning_tokens=2)
    assert generation.read() == []


def test_a_choice_waits_for_the_sibling_that_computes_the_prompts_logprobs(frontend):
    generation = frontend.generation(GenerationRequest([[5, 6, 7]], SamplingParams(n=2, prompt_logprobs=0), True))
    first, second = (_Sequence(choice.request) for choice in generation.choices)
    generation.advance(1, second.step())
    assert generation.read() == []
    generation.advance(0, first.step())
    starts = [event for event in generation.read() if isinstance(event, Start)]
    assert [(start.index, len(start.logprobs)) for start in starts] == [(0, 2), (1, 2)]


class InstantEngine:
    """In place of the engine process: each request gets one update."""

    options = EngineOptions("tiny")

    def subscribe(self, on_updates, on_end):
        self._on_updates = on_updates

    def check(self):
        pass

    def add(self, requests):
        self._on_updates([_Sequence(request).step() for request in requests])

    def abort(self, ids):
        pass


class SayBody(Body):
    salt: str
    stream: bool = False

    def to_request(self, sampling_defaults):
        return GenerationRequest(["a"], SamplingParams(), self.stream, self.salt)


class SayEncoder:
    def __init__(self, body, model, generation):
        pass

    def whole(self, events):
        return {"said": [event.text for event in events if isinstance(event, Text)]}

    def stream(self, events):
        return f"said {self.whole(events)['said']};".encode()

    def end(self, failure):
        return f"end {failure and failure.status}".encode()


def say_api(service):
    api = Api(lambda failure: {"sorry": failure.status}, key_header="x-key")
    api.post("/say", SayBody, partial(service.generate, SayBody.to_request, SayEncoder))
    return api


def test_a_second_api_has_its_own_framing_errors_and_key_header(frontend, monkeypatch):
    monkeypatch.setattr(app, "APIS", [*app.APIS, say_api])
    transport = httpx.ASGITransport(app.build_app(Service(InstantEngine(), frontend, ServerSettings(api_key=["k"]))))
    good, refused = saying(frontend, "ok", burst=9), saying(frontend, "", fault="request")

    def post(path="/say", key="k", **body):
        client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1", headers={"x-key": key})
        return asyncio.run(client.post(path, json=body))

    assert post(salt=good).json() == {"said": ["ok"]}
    assert post(salt=good, stream=True).text == "said ['ok'];end None"
    assert post(salt=refused, stream=True).text == "end 400"
    assert post(salt=refused).json() == post(salt=good, unknown=1).json() == {"sorry": 400}
    assert post(key="wrong", salt=good).json() == {"sorry": 401}
    assert post("/v1/completions", prompt="a").json()["error"]["code"] == 401
