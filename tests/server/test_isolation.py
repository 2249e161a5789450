"""One request's size, cost or slowness is its own problem. The application runs in this process."""

import asyncio
import json
import threading
from functools import partial

import httpx
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve import SamplingParams, StructuredOutputsParams
from latentserve.engine.submission import Submission
from latentserve.errors import EngineError, RequestError
from latentserve.frontend.generation import GenerationRequest
from latentserve.frontend.inputs import Frontend, ModelText, TextOptions
from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineInfo, EngineStats
from latentserve.server import documents, intake
from latentserve.server.app import build_app
from latentserve.server.service import Service
from latentserve.server.settings import ServerSettings
from tests.server.scripted import _Sequence

JSON = st.recursive(
    st.none() | st.integers(-9, 9) | st.text('\\",:[{a', max_size=6),
    lambda inner: st.lists(inner, max_size=9) | st.dictionaries(st.text('\\",:a', max_size=3), inner, max_size=3),
)


@pytest.fixture(scope="module")
def frontend(glm_folder):
    options = EngineOptions(str(glm_folder))
    info = EngineInfo(options.model, "llama", 384, 4096, 4096, 1.0, 1, "cpu", "float32")
    return Frontend(ModelText(options, TextOptions()), info, options)


class Engine:
    """In place of the engine process. It runs each sequence to its end, once `running` is set."""

    options, stats = EngineOptions("tiny"), EngineStats()

    def __init__(self):
        self.running, self.sequences = True, {}

    def subscribe(self, on_updates, on_end):
        self._on_updates = on_updates

    def check(self):
        pass

    def add(self, requests):
        self.sequences |= {request.id: _Sequence(request) for request in requests}
        self.run() if self.running else None

    def abort(self, ids):
        for id in ids:
            self.sequences.pop(id, None)

    def run(self):
        while updates := [sequence.step() for sequence in self.sequences.values()]:
            self.abort(update.id for update in updates if update.finish_reason)
            self._on_updates(updates)


@pytest.fixture
def serve(frontend):
    def run(scenario, **settings):
        service = Service(Engine(), frontend, ServerSettings(**settings))
        client = httpx.AsyncClient(transport=httpx.ASGITransport(build_app(service)), base_url="http://127.0.0.1")
        return asyncio.run(asyncio.wait_for(scenario(service, client), 60))

    return run


def complete(client, **fields):
    return asyncio.create_task(client.post("/v1/completions", json={"prompt": [1, 2], "max_tokens": 2} | fields))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def upload(client, *pieces, pause=600):
    async def content():
        for piece in pieces:
            yield piece
            await asyncio.sleep(pause)

    return asyncio.create_task(client.post("/v1/completions", content=content()))


@pytest.mark.parametrize("replicas", [1, 3])
def test_the_queue_begins_where_all_replicas_are_full(serve, monkeypatch, replicas):
    monkeypatch.setattr(Engine, "options", EngineOptions("tiny", max_num_seqs=2, data_parallel_size=replicas))

    async def scenario(service, client):
        service.engine.connection.running, held = False, []
        for count in range(1, 2 * replicas + 2):
            held.append(complete(client))
            await until(lambda count=count: service.engine.num_sequences == count or held[-1].done())
        assert not any(each.done() for each in held)
        assert (await complete(client)).status_code == 429

    serve(scenario, max_num_queued_reqs=1)


def test_what_choices_share_is_built_sent_and_held_once(frontend):
    shared = {"logit_bias": dict.fromkeys(range(384), 1.0), "stop_token_ids": list(range(300))}
    params = SamplingParams(n=8, structured_outputs=StructuredOutputsParams(regex="a" * 5000), **shared)
    generation = frontend.generation(GenerationRequest([[1] * 2000, [2] * 2000], params, cache_salt="s" * 5000))
    requests = [choice.request for choice in generation.choices]
    message = msgspec.msgpack.encode(Submission.of(requests))
    assert len(message) < 2 * len(msgspec.msgpack.encode(requests[0]))
    received = msgspec.msgpack.decode(message, type=Submission).requests()
    assert received == requests
    for side in (requests, received):
        parts = [(each.prompt, each.grammar, each.sampling.logit_bias, each.sampling.stop_ids) for each in side]
        assert [len(set(map(id, part))) for part in zip(*parts, strict=True)] == [2, 1, 1, 1]


def test_a_reply_holds_a_limited_number_of_logprobs(serve):
    async def scenario(service, client):
        scored = partial(complete, client, prompt=[[1] * 10, [2] * 10], prompt_logprobs=5)
        choices = (await scored(n=2)).json()["choices"]
        assert [next(iter(choice["prompt_logprobs"][1])) for choice in choices] == ["1", "1", "2", "2"]
        assert (await complete(client, logprobs=5, max_tokens=40)).status_code == 200
        assert (await complete(client, logprobs=5, max_tokens=41, stream=True)).text.count('"error"') == 0
        short = json.dumps({"script": {"tokens": [5]}})  # what counts is the output, not its bound
        assert (await complete(client, logprobs=5, max_tokens=4000, cache_salt=short)).status_code == 200
        echo = {"prompt": [1] * 41, "echo": True, "logprobs": 5, "stream": True}
        for refused in (scored(n=3), complete(client, logprobs=5, n=2, max_tokens=21), complete(client, **echo)):
            assert (await refused).status_code == 400 and "--max-reply-logprobs" in refused.result().text
        assert service.engine.num_sequences == 0
        assert "cache_salt" in (await complete(client, n=128, cache_salt="s" * 140_000)).text

    serve(scenario, max_reply_logprobs=200)


@settings(derandomize=True, deadline=None)
@given(JSON, st.integers(1, 9))
def test_json_in_pieces_is_the_same_json(value, pieces):
    assert b"".join(documents.encode_in_pieces(value, pieces)) == msgspec.json.encode(value)


def test_no_piece_is_a_large_part_of_a_reply():
    for reply in ({"choices": [{"logprobs": {"content": [{"a": 1}] * 9000}}]}, {"choices": [{"a": [1] * 99}] * 300}):
        sizes = [len(piece) for piece in documents.encode_in_pieces(reply)]
        assert max(sizes) < sum(sizes) / 30


@settings(derandomize=True, deadline=None)
@given(JSON, st.integers(1, 7))
def test_punctuation_in_text_is_not_counted(value, slice_bytes):
    def without_text(value):
        if isinstance(value, dict):
            return "{" + ",".join(":" + without_text(item) for item in value.values()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(without_text, value)) + "]"
        return "" if isinstance(value, str) else json.dumps(value)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_SLICE_BYTES", slice_bytes)
        assert b"".join(documents._outside_strings(msgspec.json.encode(value))).decode() == without_text(value)


@pytest.mark.parametrize(
    ("item", "count", "words"), [(b"1,", 10**7, "token ids"), (b"[],", 10**6, "lists"), (b'"1":1,', 10**6, "keys")]
)
def test_long_lists_are_refused_before_they_are_built(item, count, words):
    with pytest.raises(RequestError, match=words):
        documents.load_json(b'{"prompt": [' + item * count)  # a parser would have called it truncated
    assert documents.load_json(msgspec.json.encode({"prompt": item.decode() * count}))


def test_detokenize_takes_as_many_ids_as_tokenize_gives(serve):
    async def scenario(service, client):
        return [(await client.post("/detokenize", json={"tokens": [1] * n})).status_code for n in (262144, 262145)]

    assert serve(scenario) == [200, 400]


def test_nothing_small_or_finished_waits_for_the_preparation_of_others(serve, frontend, monkeypatch):
    gate, prepare = threading.Event(), frontend.generation
    monkeypatch.setattr(frontend, "generation", lambda request: (request.stream and gate.wait(), prepare(request))[1])

    async def scenario(service, client):
        engine = service.engine.connection
        held = [complete(client, stream=True, user="u" * size) for size in (100_000, 2_000_000) for _ in range(20)]
        await until(lambda: service._preparing == 40)
        assert (await complete(client)).status_code == 200
        engine.running, running = False, complete(client)
        await until(lambda: engine.sequences)
        held += [complete(client, stream=True) for _ in range(20)]  # now every lane is taken
        await until(lambda: service._preparing == 60)
        engine.run()
        assert (await running).status_code == (await client.get("/metrics")).status_code == 200
        service.fail_requests(EngineError("Closing."))
        assert {response.status_code for response in await asyncio.gather(*held, complete(client))} == {503}

    try:
        serve(scenario)
    finally:
        gate.set()


def test_an_upload_ends_when_it_stalls_or_trickles_for_too_long(serve, monkeypatch):
    async def scenario(service, client):
        assert (await upload(client, b'{"prompt"', b': "a"}', pause=0.01)).status_code == 200
        for limit, pause in (("STALL_SECONDS", 600), ("UPLOAD_SECONDS", 0.01)):
            with monkeypatch.context() as patch:
                patch.setattr(intake, limit, 0.1)
                response = await upload(client, *[b" "] * 10_000, pause=pause)
            assert response.status_code == response.json()["error"]["code"] == 408
        assert service.intake.held_bytes == 0

    serve(scenario)


def test_stalled_uploads_give_way_to_a_live_one(serve, monkeypatch):
    monkeypatch.setattr(intake, "MAX_HELD_BYTES", 1_000_000)

    async def scenario(service, client):
        stalled = []
        for count in range(1, 4):
            stalled.append(upload(client, b" " * 300_000))
            await until(lambda count=count: service.intake.held_bytes == count * 300_000)
        assert (await complete(client, user="u" * 500_000)).status_code == 200
        assert [(await each).status_code for each in stalled[:2]] == [429, 429]
        assert not stalled[2].done() and service.intake.held_bytes == 300_000

    serve(scenario)
