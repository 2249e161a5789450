"""Graphs with gaps, against the same steps launched one kernel at a time."""

import pytest
import torch

from latentserve import SamplingParams
from latentserve.runner.piecewise import PiecewiseGraph
from tests.support.checkpoints import random_prompts
from tests.support.tiny import run, tiny_llm

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_memory")]
# Sizes rise and fall, fill a graph or leave stale rows, mix short and prefill spans, and exceed the budget.
STEPS = [(17,), (256,), (70, 3, 40, 1), (33,), (200, 2, 150), (260, 250), (64,), (20,)]


def logprobs(llm, batches):
    """Of the prompts, and of forced tokens: those read what a short span beside a prefill has stored."""
    params = SamplingParams(temperature=0, max_tokens=3, prompt_logprobs=0, logprobs=0, allowed_token_ids=[5])
    for prompts in batches:
        results = run(llm, prompts, params)
        scores = [entry for result in results for entry in (*result.prompt_logprobs[1:], *result.outputs[0].logprobs)]
        yield torch.tensor([next(iter(entry.values())).logprob for entry in scores])


@pytest.mark.parametrize("kind", ["latent", "sparse", "delta", "compressed", "pooled", "depth"])
def test_replayed_prompts_match_launched_ones_and_compile_nothing(kind, monkeypatch):
    from triton import knobs

    batches, replayed, compiled = [random_prompts(*lengths) for lengths in STEPS], [], []
    options = {"device": "cuda", "max_num_batched_tokens": 384, "max_num_seqs": 4}
    with tiny_llm(kind, enforce_eager=True, **options) as llm:
        expected = list(logprobs(llm, batches))
    replay = PiecewiseGraph.replay
    monkeypatch.setattr(PiecewiseGraph, "replay", lambda *args: replayed.append(len(args[0].hidden)) or replay(*args))
    with tiny_llm(kind, **options) as llm:
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook["repr"]))
        for found, wanted in zip(logprobs(llm, batches), expected, strict=True):
            assert found.isfinite().all() and (found - wanted).abs().quantile(0.9) < 0.02
    assert set(replayed) == {32, 64, 128, 256, 384} and not compiled
