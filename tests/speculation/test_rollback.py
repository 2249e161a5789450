"""Whatever is accepted, every kind of storage goes on as in plain decoding."""

from itertools import product

import pytest
import torch

from latentserve import SamplingParams
from tests.speculation.scripts import speculative
from tests.support.checkpoints import random_prompts
from tests.support.tiny import assert_same, run, tiny_llm

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def greedy(tokens, seed=0):
    return SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, seed=seed)


@pytest.mark.parametrize(
    ("kind", "method", "overlap_scheduling"),
    [
        ("grouped", "ngram", False),
        ("latent", "mtp", True),
        ("sparse", "mtp", False),
        ("compressed", "mtp", True),
        ("pooled", "mtp", True),
        ("delta", "ngram", False),
        ("delta", "draft_model", True),
        ("depth", "ngram", True),
    ],
)
def test_every_accept_count_at_every_start(scripts, kind, method, overlap_scheduling):
    """Six drafts; the spans start at every position modulo 4, and cross 128 at each of their tokens."""
    prompts = random_prompts(121, 122, 123, 124)
    plain = run(tiny_llm(kind), prompts, greedy(16))
    cases = list(product(range(4), range(7)))
    for seed, (prompt, right) in enumerate(cases):
        scripts.add(seed, plain[prompt], right)
    llm = tiny_llm(
        kind,
        speculative_config=speculative(method, 6),
        async_scheduling=overlap_scheduling,
        max_num_batched_tokens=4096,
    )
    results = run(llm, [prompts[prompt] for prompt, _ in cases], [greedy(16, seed) for seed in range(len(cases))])

    assert_same(results, [plain[prompt] for prompt, _ in cases])
    full = [(start, accepted) for start, drafts, accepted in scripts.verdicts if drafts == 6]
    assert {(start % 4, accepted) for start, accepted in full} == set(product(range(4), range(7)))
    assert {start for start, _ in full} >= set(range(121, 130))
    assert llm._core.stats().cache_usage == 0
    # The drafter's own cache is rolled back too: its logits are those of the sequence that accepted nothing.
    assert bool(scripts.first_logits) == (method != "ngram")
    for (seed, position), logits in scripts.first_logits.items():
        if (baseline := scripts.first_logits.get((seed - seed % 7, position))) is not None:
            torch.testing.assert_close(logits, baseline, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["delta", "compressed"])
@pytest.mark.parametrize("budget", [4, 512])
def test_a_chunk_as_long_as_a_verified_span_is_not_taken_for_one(scripts, kind, budget):
    prompts = random_prompts(4, 8, 1)
    plain = run(tiny_llm(kind), prompts, greedy(8))
    for seed, result in enumerate(plain):
        scripts.add(seed, result, 1)
    llm = tiny_llm(kind, speculative_config=speculative("ngram", 3), max_num_batched_tokens=budget, max_num_seqs=1)
    assert_same(run(llm, prompts, [greedy(8, seed) for seed in range(3)]), plain)
    assert scripts.accept_counts >= {1}


@pytest.mark.parametrize(("kind", "method"), [("latent", "mtp"), ("delta", "ngram"), ("grouped", "draft_model")])
def test_preemption_and_the_longest_sequence(scripts, kind, method):
    prompts, lengths = random_prompts(58, 60, 180), (20, 20, 12)
    params = [greedy(length, seed) for seed, length in enumerate(lengths)]
    plain = run(tiny_llm(kind), prompts, params)
    for seed, result in enumerate(plain):
        scripts.add(seed, result, 2 + seed)
    options = {"async_scheduling": True, "num_gpu_blocks_override": 3, "max_model_len": 192}
    llm = tiny_llm(kind, speculative_config=speculative(method, 4), **options)
    assert_same(run(llm, prompts, params), plain)
    assert llm._core.stats().preemptions > 0 and llm._core.stats().accepted_draft_tokens > 0


@pytest.mark.parametrize(("kind", "page"), [("latent", 64), ("compressed", 256)])
def test_prefix_hits_leave_the_drafts_of_mtp_unchanged(scripts, kind, page):
    """Its row at a page's last position took in the token after the page, so that token must match too."""
    [prompt] = random_prompts(page + 5)
    variant = [*prompt[:page], (prompt[page] + 1) % 256, *prompt[page + 1 :]]
    prompts = [prompt, prompt, variant]
    plain = run(tiny_llm(kind), prompts, greedy(6))
    for seed in range(6):
        scripts.add(seed, plain[seed % 3], 1)
    config = speculative("mtp", 2)
    cached = tiny_llm(kind, speculative_config=config, max_num_batched_tokens=100)
    uncached = tiny_llm(kind, speculative_config=config, enable_prefix_caching=False)
    results = [run(cached, [prompt], greedy(6, seed))[0] for seed, prompt in enumerate(prompts)]
    run(uncached, prompts, [greedy(6, seed) for seed in (3, 4, 5)])

    assert [result.num_cached_tokens for result in results] == [0, page, 0]
    assert_same(results, plain)
    for seed in range(3):
        got, want = (scripts.first_logits[each, len(prompt)] for each in (seed, seed + 3))
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
