"""Drafts on the real kernels, in graphs, with overlap scheduling."""

import pytest
import torch

from latentserve import SamplingParams
from latentserve.runner.block_drafter import BlockProposer
from tests.speculation.scripts import Scripts, speculative
from tests.support.checkpoints import random_prompts
from tests.support.tiny import VOCAB, run, tiny_llm

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda", "max_num_seqs": 8, "max_num_batched_tokens": 64}


def by_noise(seed, **keys):
    """So hot that the noise alone picks the tokens, and rounding cannot part two runs."""
    return SamplingParams(temperature=1e6, seed=seed, max_tokens=30, logprobs=0, **keys)


def logprobs(result):
    output = result.outputs[0]
    return torch.tensor([each[token].logprob for each, token in zip(output.logprobs, output.token_ids, strict=True)])


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("latent", "mtp"),
        ("sparse", "mtp"),
        ("pooled", "mtp"),
        ("compressed", "mtp"),
        ("blockwise", "dspark"),
        ("delta", "draft_model"),
    ],
)
def test_forced_accept_counts(monkeypatch, kind, method):
    from triton import knobs

    monkeypatch.setattr("latentserve.layers.builder.RESIDUAL_GAIN", 3)  # so that the context outweighs rounding
    prompts, params = random_prompts(*range(118, 123)), [by_noise(seed) for seed in range(5)]
    with tiny_llm(kind, **ON_GPU) as llm:
        plain = run(llm, prompts, params)
    first_logits, blocks = [], []
    for options in ({}, {"enforce_eager": True, "async_scheduling": False}):
        llm = tiny_llm(kind, speculative_config=speculative(method, 4), **ON_GPU, **options)
        with llm, monkeypatch.context() as patches:
            compiled = []
            patches.setattr(
                knobs.runtime, "jit_post_compile_hook", lambda seen=compiled, **hook: seen.append(hook["repr"])
            )
            run(llm, random_prompts(1, 20), by_noise(0, top_k=5, presence_penalty=1, min_tokens=3, stop_token_ids=[2]))
            scripts = Scripts(patches)
            for seed, result in enumerate(plain):
                scripts.add(seed, result, seed)
            for result, expected in zip(run(llm, prompts, params), plain, strict=True):
                assert result.outputs[0].token_ids == expected.outputs[0].token_ids
                assert (logprobs(result) - logprobs(expected)).abs().median() < 0.03
            assert scripts.accept_counts == set(range(5)) and not compiled
            first_logits.append(scripts.first_logits)
            blocks.append(scripts.blocks)
    if method == "dspark":  # its graph samples too, so the logits stay inside. With such noise its drafts are right.
        for (seed, position), (drafts, _) in [*blocks[0].items(), *blocks[1].items()]:
            output = plain[seed].outputs[0].token_ids[position + 1 - len(prompts[seed]) :][:4]
            assert drafts[: len(output)] == list(output)
        return
    graphs, eager = first_logits
    errors = torch.stack([(graphs[place] - eager[place]).abs().mean() for place in graphs.keys() & eager.keys()])
    assert len(errors) > 40 and errors.median() < 0.03


def test_dspark_logits_in_graphs_are_those_of_eager_launches(monkeypatch):
    """Those of each block's last draft, after prompts that take decode graphs, piecewise graphs and several chunks."""
    latest, runs = torch.zeros(8, VOCAB, device=ON_GPU["device"]), []
    sample, propose = BlockProposer._sample, BlockProposer.propose

    def copying_sample(proposer, logits, *rest):
        latest[: len(logits)] = logits  # a graph holds this copy too
        return sample(proposer, logits, *rest)

    def noted_propose(proposer, step, *rest):
        propose(proposer, step, *rest)
        for row, slot in enumerate(each.slot for each in step.inputs.sampled_work if each.proposals):
            runs[-1][int(proposer._frontier.positions[slot])] = latest[row].clone()

    monkeypatch.setattr("latentserve.layers.builder.RESIDUAL_GAIN", 3)
    monkeypatch.setattr(BlockProposer, "_sample", copying_sample)
    prompts = random_prompts(3, 50, 150)  # their outputs' positions do not overlap
    for options in ({}, {"enforce_eager": True, "async_scheduling": False}):
        llm = tiny_llm("blockwise", speculative_config=speculative("dspark", 4), **ON_GPU, **options)
        with llm, monkeypatch.context() as patches:
            patches.setattr(BlockProposer, "propose", noted_propose)
            runs.append({})
            for prompt in prompts:
                run(llm, [prompt], by_noise(0))
    graphs, eager = runs
    errors = torch.stack([(graphs[place] - eager[place]).abs().mean() for place in graphs.keys() & eager.keys()])
    assert len(errors) >= 15 and errors.median() < 0.03
