"""Results do not depend on chunking, prefix hits, preemption, overlap or neighbours, on memory full of NaN."""

import random

import pytest
import torch

from latentserve import SamplingParams
from latentserve.protocol.request import CoreRequest
from latentserve.runner import runner
from tests.support.checkpoints import generate, random_prompts, write_checkpoint
from tests.support.families import FAMILIES

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), FAMILIES["deepseek-v3"])


def run(llm, prompts, params):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("budget", [7, 64, 500])
def test_a_crowded_cache_gives_the_same_logprobs(checkpoint, budget, overlap):
    stem, *tails = random_prompts(64, 1, 30, 63, 60, 0)
    prompts = [stem + tail for tail in tails] + random_prompts(1, 55)
    with checkpoint.llm(num_gpu_blocks_override=5, max_num_batched_tokens=budget, async_scheduling=overlap) as llm:
        checkpoint.assert_matches(generate(llm, prompts, 12, prompt_logprobs=0) + generate(llm, prompts, 12))
        stats = llm._core.stats()
    assert stats.preemptions and stats.prefix_hit_tokens and stats.cache_usage == 0


def test_seeded_sampling_with_penalties_is_the_same_alone_and_preempted(checkpoint):
    common = {"max_tokens": 30, "ignore_eos": True, "frequency_penalty": 0.7, "repetition_penalty": 1.3, "top_p": 0.9}
    prompts, params = random_prompts(50, 60, 40, 45), [SamplingParams(seed=seed, **common) for seed in range(4)]
    with checkpoint.llm() as llm:
        alone = [run(llm, [prompt], each)[0].outputs[0].token_ids for prompt, each in zip(prompts, params, strict=True)]
    with checkpoint.llm(num_gpu_blocks_override=4, async_scheduling=True) as llm:
        assert [result.outputs[0].token_ids for result in run(llm, prompts, params)] == alone
        assert llm._core.stats().preemptions


def test_penalties_bias_and_min_tokens_follow_their_definitions(checkpoint):
    (prompt,), stop = random_prompts(40), 9
    penalties = {"presence_penalty": 0.4, "frequency_penalty": 0.3, "repetition_penalty": 1.5}
    params = SamplingParams(
        temperature=0, max_tokens=40, min_tokens=20, stop_token_ids=[stop], logit_bias={stop: 50, 3: 5}, **penalties
    )
    with checkpoint.llm(async_scheduling=True) as llm:
        output = run(llm, [prompt], params)[0].outputs[0]
    expected = []
    for _ in range(20):
        with torch.no_grad():
            logits = checkpoint.oracle(torch.tensor([prompt + expected])).logits[0, -1]
        logits[3] += 5
        for token in set(prompt + expected):
            logits[token] = logits[token] / 1.5 if logits[token] > 0 else logits[token] * 1.5
            logits[token] -= 0.3 * expected.count(token) + 0.4 * (token in expected)
        logits[[stop, FAMILIES["deepseek-v3"]["eos_token_id"]]] = -torch.inf
        expected.append(int(logits.argmax()))
    assert list(output.token_ids) == [*expected, stop] and output.finish_reason == "stop"


def test_top_logprobs_are_the_models_own(checkpoint):
    (prompt,) = random_prompts(20)
    with checkpoint.llm() as llm:
        result = run(llm, [prompt], SamplingParams(max_tokens=1, temperature=3, logprobs=4, prompt_logprobs=2))[0]
    expected = checkpoint.logprobs(prompt)
    for reported, row, top in (
        (result.outputs[0].logprobs[0], expected[-1], 4),
        (result.prompt_logprobs[5], expected[4], 2),
    ):
        assert set(row.topk(top).indices.tolist()) <= reported.keys() and len(reported) <= top + 1
        for token, entry in reported.items():
            assert (
                entry.logprob == pytest.approx(row[token].item(), abs=1e-4) and entry.rank == (row >= row[token]).sum()
            )


def test_a_full_length_prompt_is_scored_in_bounded_slices(checkpoint, monkeypatch):
    monkeypatch.setattr(runner, "PROMPT_LOGITS_ROWS", 100)
    with checkpoint.llm() as llm:
        decoder, rows = llm._core.executor._started.runner.decoder, []
        logits = decoder.logits
        monkeypatch.setattr(decoder, "logits", lambda hidden: rows.append(len(hidden)) or logits(hidden))
        checkpoint.assert_matches(generate(llm, random_prompts(511), 1, prompt_logprobs=0))
    assert max(rows) == 100


def test_siblings_share_their_prompt(checkpoint):
    with checkpoint.llm(num_gpu_blocks_override=8) as llm:
        outputs = run(llm, random_prompts(200), SamplingParams(n=4, max_tokens=8, ignore_eos=True))[0].outputs
        stats = llm._core.stats()
    assert len({tuple(output.token_ids) for output in outputs}) == 4
    assert (stats.prefix_hit_tokens, stats.preemptions) == (3 * 192, 0)


def test_aborts_at_any_step_leave_the_others_unharmed(checkpoint):
    rng, prompts = random.Random(0), random_prompts(*range(5, 125, 10))
    with checkpoint.llm(num_gpu_blocks_override=6, max_num_batched_tokens=40, async_scheduling=True) as llm:
        core, outputs, doomed = llm._core, {id: [] for id in range(len(prompts))}, [1, 4, 7, 10]
        for id, prompt in enumerate(prompts):
            core.add(CoreRequest(id, prompt, 10))
        while core.has_work:
            if doomed and rng.random() < 0.3:
                core.abort(doomed[0])
                del outputs[doomed.pop(0)]
            for update in core.step():
                outputs[update.id] += update.token_ids
        assert not doomed and core.stats().cache_usage == 0
    for id, output in outputs.items():
        assert output == checkpoint.logprobs(prompts[id] + output)[-11:-1].argmax(-1).tolist()
