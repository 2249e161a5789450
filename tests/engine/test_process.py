"""Calls to the engine process, and its heartbeat. The core is the scripted one."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import pytest

from latentserve.engine.process import EngineProcess
from latentserve.errors import EngineError, RequestError
from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineStats
from latentserve.protocol.request import CoreRequest
from tests.server.harness import ENVIRONMENT


@pytest.fixture
def connected(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"vocab_size": 8}')
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])

    @asynccontextmanager
    async def connect(timeout):
        with EngineProcess(EngineOptions(str(tmp_path)), "tests.server.scripted") as engine:
            engine.wait_until_ready()
            engine.subscribe(lambda updates: None, lambda error: None)
            await engine.connect(timeout)
            yield engine

    return connect


def request(id, max_tokens, **script):
    return CoreRequest(id, [1], max_tokens, cache_salt=json.dumps({"script": script}))


def test_a_call_is_answered_in_order_and_a_bad_one_harms_nothing(connected):
    async def check():
        async with connected(60) as engine:
            engine.add([request(0, 10_000, delay=0.01), request(1, 10_000)])
            assert (await engine.call("stats", returns=EngineStats)).running == 2
            with pytest.raises(RequestError, match="no_such_verb"):
                await engine.call("no_such_verb")
            with pytest.raises(RequestError, match="Expected `object`, got `str`"):
                await engine.call("add", "not a request")
            abandoned = asyncio.create_task(engine.call("reset_prefix_cache"))
            await asyncio.sleep(0.002)
            abandoned.cancel()
            assert await engine.call("abort", 1) is None
            assert (await engine.call("stats", returns=EngineStats)).running == 1

    asyncio.run(check())


def test_a_caller_that_blocks_its_loop_holds_the_engine_back_and_loses_nothing(connected):
    async def check():
        async with connected(1.5) as engine:
            tokens = []
            engine.subscribe(lambda updates: tokens.extend(updates[0].token_ids), lambda error: None)
            engine.add([request(0, 20_000)])  # more steps than the socket holds
            time.sleep(2.5)
            while len(tokens) < 20_000:
                engine.check()
                await asyncio.sleep(0.01)

    asyncio.run(check())


def test_only_a_step_past_the_limit_counts_as_hung(connected):
    async def check():
        async with connected(1.5) as engine:
            await asyncio.sleep(2)  # idle
            engine.add([request(0, 4, delay=0.5)])
            await asyncio.sleep(2.1)  # busy, in steps of two heartbeats each
            assert (await engine.call("stats", returns=EngineStats)).waiting == 0
            engine.add([request(1, 1, delay=600)])
            await asyncio.sleep(0.6)
            with pytest.raises(EngineError, match=r"1\.5 s. If a step takes that long"):
                await engine.call("stats")
            await asyncio.wait_for(engine.failed.wait(), 5)

    asyncio.run(check())
