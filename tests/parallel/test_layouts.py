"""Every layout gives the answers of one device, which the models' own tests hold to those of transformers."""

import random
import re
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

from latentserve import LLM, SamplingParams, StructuredOutputsParams
from latentserve.protocol.request import CoreRequest
from latentserve.runner.startup import warmup
from latentserve.runner.startup.start import _Startup
from tests.server.harness import write_model
from tests.speculation.test_graphs import excerpt_of, pretend_to_capture
from tests.support.batches import as_pieces_see
from tests.support.ranks import (
    DATA,
    EXPERT,
    HAVE_MTP,
    PIPELINE,
    TENSOR,
    ranks_as_threads,
    small_llm,
    stored_model,
    threaded_llm,
)
from tests.support.tiny import KINDS, VOCAB, assert_same, run

PROMPTS = [random.Random(length).choices(range(VOCAB), k=length) for length in (1, 17, 70)]
PROMPTS.append([token % VOCAB for token in range(264)])  # with every token in it, ngram always has a draft
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=2)
SAMPLED = SamplingParams(seed=1, top_p=0.9, repetition_penalty=1.2, max_tokens=4, ignore_eos=True, logprobs=0)
PARAMS = [GREEDY, SAMPLED, GREEDY, GREEDY]
EVERYTHING = TENSOR | PIPELINE | DATA | EXPERT


@cache
def expected(kind):
    with small_llm(kind) as llm:
        return run(llm, PROMPTS, PARAMS)


def assert_like_one_device(kind, **options):
    with threaded_llm(kind, **options) as llm:
        assert_same(run(llm, PROMPTS, PARAMS), expected(kind), 1e-4)
        (again,) = run(llm, PROMPTS[-1:], GREEDY)  # alone, so that any other replica is idle
        assert_same([again], expected(kind)[-1:], 1e-4)
        assert again.num_cached_tokens == 256
        stats = llm._core.stats()
        assert (stats.running, stats.cache_usage) == (0, 0)
        return stats


def name(layout):
    return "+".join(key.split("_parallel")[0].removeprefix("enable_") for key in layout)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_attention_is_split_over_shards_and_stages(kind):
    assert_like_one_device(kind, **TENSOR | PIPELINE)


@pytest.mark.parametrize("kind", ["sparse", "delta", "compressed"])
def test_replicas_exchange_tokens(kind):
    assert_like_one_device(kind, **DATA | EXPERT)


@pytest.mark.parametrize("layout", [TENSOR | EXPERT, DATA, EVERYTHING], ids=name)
def test_layouts_combine(layout):
    assert_like_one_device("latent", **layout)


@pytest.mark.parametrize("layout", [TENSOR, PIPELINE, DATA | EXPERT], ids=name)
@pytest.mark.parametrize("method", ["ngram", "mtp"])
def test_speculation(layout, method):
    ahead = {} if layout == PIPELINE else {"async_scheduling": True}
    config = {"method": method, "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    assert assert_like_one_device("latent", speculative_config=config, **layout | ahead).draft_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["latent", "sparse", "delta", "compressed"])
def test_everything_at_once(kind):
    config = {"method": "mtp" if kind in HAVE_MTP else "ngram", "num_speculative_tokens": 3}
    assert_like_one_device(kind, speculative_config=config, **EVERYTHING)


@pytest.mark.parametrize("kind", ["delta", "grouped"])
def test_a_pipeline_accepts_drafts(kind):
    """The model drafts for itself, or finds a forced token again, so that earlier stages must follow acceptances."""
    drafter = {"model": stored_model(kind)} if kind == "grouped" else {"method": "ngram", "prompt_lookup_min": 1}
    bias = None if kind == "grouped" else {5: 9.0, 6: 7.5}
    params = SamplingParams(seed=2, max_tokens=24, ignore_eos=True, logprobs=2, logit_bias=bias)
    with small_llm(kind) as llm:
        wanted = run(llm, PROMPTS[:3], params)
    with threaded_llm(kind, speculative_config=drafter | {"num_speculative_tokens": 3}, **PIPELINE) as llm:
        assert_same(run(llm, PROMPTS[:3], params), wanted, 1e-4)
        assert llm._core.stats().accepted_draft_tokens > 5


def test_more_shards_than_key_value_heads():
    assert_like_one_device("grouped", tensor_parallel_size=4)


def test_a_vocabulary_that_does_not_divide_is_kept_whole():
    options = {"load_format": "dummy", "hf_overrides": {"vocab_size": VOCAB + 1}}
    with threaded_llm("grouped", **options | TENSOR) as llm:
        (result,) = run(llm, [[VOCAB]], SamplingParams(max_tokens=1, logit_bias={VOCAB: 100.0}))
    assert list(result.outputs[0].token_ids) == [VOCAB]


def test_preemption_and_the_host_tier_in_a_pipeline_with_a_stage_that_has_no_pages():
    options = {"num_gpu_blocks_override": 5, "max_model_len": 320, "kv_offloading_size": 0.01}
    with threaded_llm("delta", **options | PIPELINE) as llm:
        assert_same(run(llm, PROMPTS[::-1], PARAMS[::-1]), expected("delta")[::-1], 1e-4)
        (again,) = run(llm, PROMPTS[-1:], GREEDY)
        assert_same([again], expected("delta")[-1:], 1e-4)
        assert again.num_cached_tokens == 256
        longer = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
        crowd = [[token] * 60 for token in range(4)]
        results = run(llm, crowd, longer)
        assert llm._core.stats().preemptions > 0
    with small_llm("delta") as llm:
        assert_same(results, run(llm, crowd, longer), 1e-4)


def test_prompt_logprobs_and_expert_counts():
    params, found = SamplingParams(temperature=0, max_tokens=2, prompt_logprobs=0), []
    for make, layout in ((small_llm, {}), (threaded_llm, EVERYTHING)):
        with make("compressed", enable_expert_metrics=True, **layout) as llm:
            results = run(llm, PROMPTS[1:3], params)
            scores = [each.logprob for result in results for top in result.prompt_logprobs[1:] for each in top.values()]
            found.append((scores, llm._core.stats().expert_tokens))
    assert found[1][0] == pytest.approx(found[0][0], abs=1e-4)
    assert found[1][1] == found[0][1] and sum(found[0][1][0]) == 2 * (17 + 70 + 2)


def test_a_pipeline_has_a_step_in_flight_for_each_stage():
    with ranks_as_threads() as sent, small_llm("grouped", **PIPELINE) as llm:
        core = llm._core
        for id in range(4):
            core.add(CoreRequest(id, [id], max_tokens=5))
        in_flight = []
        while core.has_work:
            core.step()
            in_flight.append(len(core.replicas[0].in_flight))
        sizes = [len(plan.work) for plan in sent.plans(0)]
    assert sizes[:8] == [2] * 8
    assert in_flight[:8] == [1] * 8  # the next step was launched before this one was read


def test_requests_follow_their_prefix_until_that_replica_is_too_busy():
    with threaded_llm("grouped", **DATA) as llm:
        core, first, second = llm._core, PROMPTS[2], PROMPTS[2][::-1]
        run(llm, [first, second], GREEDY)
        assert [result.num_cached_tokens for result in run(llm, [second, first, second], GREEDY)] == [64] * 3
        for id in range(12):
            core.add(CoreRequest(id, second, max_tokens=1))
        assert [replica.load for replica in core.replicas] == [4, 8]
        for id in range(12, 16):
            core.add(CoreRequest(id, [id], max_tokens=1))
        assert [replica.load for replica in core.replicas] == [8, 8]


def test_replicas_are_told_to_choose_the_same_graph():
    with ranks_as_threads() as sent, small_llm("latent", **DATA | EXPERT) as llm:
        run(llm, [[1] * 17, [2] * 3, [3] * 2], [SamplingParams(max_tokens=n, ignore_eos=True) for n in (3, 1, 2)])
        plans = [sent.plans(rank) for rank in range(2)]
    assert [[plan.tokens for plan in own] for own in plans] == [[19, 2, 1], [3, 0, 0]]
    assert [[plan.peer_tokens for plan in own] for own in plans] == [[[19, 3], [2, 0], [1, 0]]] * 2
    assert [[plan.peer_has_prefill for plan in own] for own in plans] == [[True, False, False]] * 2


def test_a_grammar_masks_every_shard_of_the_last_stage(tmp_path):
    options = {"load_format": "dummy", "device": "cpu", "num_gpu_blocks_override": 8, "max_model_len": 64}
    options |= {"hf_overrides": {"num_hidden_layers": 2}} | TENSOR | PIPELINE | DATA
    params = SamplingParams(seed=0, n=3, structured_outputs=StructuredOutputsParams(regex="[a-c]{5}x"))
    with ranks_as_threads() as sent, LLM(write_model(tmp_path), **options) as llm:
        (result,) = llm.generate("Hello", params, use_tqdm=False)
        masks = [sent.masks(rank) for rank in range(8)]
    assert all(re.fullmatch("[a-c]{5}x", output.text) for output in result.outputs)
    assert not any(masks[:4]) and masks[4] == masks[5] != [] and masks[6] == masks[7] != []


def replay_piecewise(runner, size, replayed, batch):
    """Like a piecewise graph: the pieces see only its padded inputs, and the gaps only the real rows."""
    replayed.append(size)
    return runner.decoder.forward(as_pieces_see(batch, size=size), runner.cache)[: len(batch.token_ids)]


@pytest.mark.parametrize(("kind", "split"), [("latent", PIPELINE), ("compressed", TENSOR)])
def test_ranks_stay_in_step_through_the_warm_up_and_in_graphs(kind, split, monkeypatch):
    """On stand-ins for graphs, which keep the fixed sizes and the padding of real ones."""
    replayed = []

    def capture(shapes, forward, *rest):
        return pretend_to_capture(shapes, lambda *args: replayed.append(args[1].tokens) or forward(*args), *rest)

    def new_runner(startup, capacity, length):
        trial, runner = real(startup, capacity, 32), real(startup, capacity, length)
        warmup.warm_up(trial, warmup.heaviest(trial, 20))
        runner.capture_graphs(runner.graph_shapes(4), excerpt_of(runner, startup.place))
        for size in (32, 64):
            runner.piecewise_graphs[size] = SimpleNamespace(replay=partial(replay_piecewise, runner, size, replayed))
        startup.place.gather([])
        replayed.clear()
        return runner

    expected(kind)  # before anything is patched
    real = _Startup._new_runner
    monkeypatch.setattr(_Startup, "_new_runner", new_runner)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    for module in ("runner", "drafter"):
        monkeypatch.setattr(f"latentserve.runner.{module}.capture", capture)
    wanted = {"method": "mtp", "num_speculative_tokens": 2}
    assert_like_one_device(kind, speculative_config=wanted, **split | DATA | EXPERT)
    assert {4, 32} <= set(replayed)
