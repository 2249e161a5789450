"""`AsyncLLM` and `EngineArgs`, on a tiny model with random weights."""

import argparse
import asyncio
import dataclasses
import subprocess
import sys
from contextlib import aclosing

import pytest

from latentserve import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    EngineArgs,
    RequestOutputKind,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
)
from latentserve.frontend.keywords import sort_keywords
from latentserve.options import EngineOptions
from tests.server.harness import ENVIRONMENT, TINY, TINY_FLAGS, wait_for, write_model

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    roomy = TINY | {"max_model_len": 4096, "num_gpu_blocks_override": 256}
    return AsyncEngineArgs(model=write_model(tmp_path_factory.mktemp("model")), trust_remote_code=True, **roomy)


@pytest.fixture(scope="module")
def loaded(arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        with AsyncLLM.from_engine_args(arguments) as engine:
            yield engine


@pytest.fixture
def engine(loaded):
    """Each test has an event loop of its own, and leaves nothing running."""
    yield loaded
    assert not loaded._calls and not loaded._engine.num_sequences
    wait_for(lambda: (stats := loaded._engine.connection.stats).running == stats.cache_usage == 0)


async def collect(results):
    return [result async for result in results]


def test_every_kind_of_output_adds_up_to_that_of_llm(engine, arguments):
    params = SamplingParams(n=2, seed=5, max_tokens=30, logprobs=1, prompt_logprobs=1, stop="e")
    with LLM.from_engine_args(arguments) as llm:
        (expected,) = llm.generate(TextPrompt(prompt="Hello"), params)

    def run(kind):
        prompt = TokensPrompt(prompt_token_ids=expected.prompt_token_ids)
        results = asyncio.run(collect(engine.generate(prompt, dataclasses.replace(params, output_kind=kind), "a")))
        assert [result.finished for result in results] == [False] * (len(results) - 1) + [True]
        assert {result.request_id for result in results} == {"a"}
        return results

    (final,), totals, deltas = (run(RequestOutputKind[name]) for name in ("FINAL_ONLY", "CUMULATIVE", "DELTA"))
    assert sum(each.prompt_logprobs is not None for each in deltas) == 1
    assert len(final.prompt_logprobs) == len(totals[-1].prompt_logprobs) == len(expected.prompt_token_ids)
    for index, wanted in enumerate(expected.outputs):
        parts = [output for result in deltas for output in result.outputs if output.index == index]
        assert [part.finished() for part in parts] == [False] * (len(parts) - 1) + [True]
        assert all(wanted.text.startswith(result.outputs[index].text) for result in totals)
        for pieces in (parts, [final.outputs[index]], [totals[-1].outputs[index]]):
            assert "".join(piece.text for piece in pieces) == wanted.text
            assert [token for piece in pieces for token in piece.token_ids] == wanted.token_ids
            assert [set(table) for piece in pieces for table in piece.logprobs] == list(map(set, wanted.logprobs))
            assert pieces[-1].cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)
            assert (pieces[-1].finish_reason, pieces[-1].stop_reason) == (wanted.finish_reason, wanted.stop_reason)


def test_an_abort_ends_one_request_with_a_last_result(engine):
    async def main():
        other = asyncio.create_task(collect(engine.generate("b", SamplingParams(ignore_eos=True), "other")))
        results = []
        async for result in engine.generate("a", ENDLESS, "long"):
            results.append(result)
            await engine.abort(["long", "unknown"])
        return results, await other

    (first, last), other = asyncio.run(main())
    assert not first.finished and first.outputs[0].finish_reason is None
    assert last.finished and last.outputs[0].finish_reason == "abort"
    assert other[-1].outputs[0].finish_reason == "length"


@pytest.mark.parametrize("running", [False, True])
def test_an_abort_wakes_all_who_wait_under_its_id(engine, running):
    async def main():
        params = dataclasses.replace(ENDLESS, output_kind=RequestOutputKind.FINAL_ONLY)
        tasks = [asyncio.create_task(collect(engine.generate("a", params, "same"))) for _ in range(2)]
        await asyncio.sleep(0)  # both are being tokenised
        while running and engine._engine.num_sequences < 2:
            await asyncio.sleep(0.001)
        await engine.abort("same")
        return await asyncio.gather(*tasks)

    assert [[result.outputs[0].finish_reason for result in each] for each in asyncio.run(main())] == [["abort"]] * 2


def test_leaving_or_cancelling_aborts(engine):
    async def main():
        async with aclosing(engine.generate("a", ENDLESS, "left")) as results:
            await anext(results)
        assert not engine._engine.num_sequences
        task = asyncio.create_task(collect(engine.generate("a", ENDLESS, "cancelled")))
        while not engine._engine.num_sequences:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        assert not engine._engine.num_sequences and await engine.reset_prefix_cache()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("prompt", "params", "others", "words"),
    [
        ("", ENDLESS, {}, "empty"),
        ("a", None, {}, "must be a SamplingParams"),
        ("a", ENDLESS, {"lora_request": 1}, "lora_request"),
        ("a", ENDLESS, {"priority": 1}, "priority"),
    ],
)
def test_a_bad_request_raises(engine, prompt, params, others, words):
    with pytest.raises(ValueError, match=words):
        asyncio.run(collect(engine.generate(prompt, params, "bad", **others)))
    assert engine.is_running and not engine.errored


def test_a_shutdown_fails_what_runs_and_a_script_needs_none(arguments):
    program = f"""
import asyncio, pytest
from latentserve import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
new = lambda: AsyncLLMEngine.from_engine_args(AsyncEngineArgs({str(arguments.model)!r}, **{TINY}))
async def main():
    engine = new()
    with pytest.raises(RuntimeError, match="shutting down"):
        async for _ in engine.generate("a", SamplingParams(n=64, max_tokens=500, ignore_eos=True), "0"):
            engine.shutdown()
    with pytest.raises(RuntimeError):
        await engine.check_health()
    assert not engine.is_running
asyncio.run(main())
left_open = new()
"""
    result = subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr


def test_engine_args_as_vllms_scripts_use_them():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model="m")
    parser.add_argument("--prompt")
    dashed = [flag.replace("_", "-") for flag in TINY_FLAGS]
    args = parser.parse_args([*dashed, "-dp", "2", "-dpl", "1", "-dpa", "head", "--hf-token", "secret"])
    assert args.tensor_parallel_size == 1 and "secret" not in repr(EngineArgs.from_cli_args(args))
    args.hf_token = None
    expected = EngineOptions("m", **TINY, data_parallel_size=2, nnodes=2, master_addr="head")
    assert sort_keywords(dataclasses.asdict(EngineArgs.from_cli_args(args)))[0] == expected
    del args.prompt
    assert sort_keywords(vars(args))[0] == expected
    with pytest.raises(TypeError, match="max_model_length"):
        EngineArgs(max_model_length=5)
