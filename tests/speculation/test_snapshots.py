"""A snapshot taken within a step holds the drafter's part of the slot too."""

import torch

from latentserve import SamplingParams
from tests.speculation.scripts import speculative
from tests.support.checkpoints import random_prompts
from tests.support.tiny import assert_same, run, tiny_llm


def test_the_drafts_after_a_prefix_hit_are_those_of_the_first_run(scripts, poisoned_memory):
    prompts, params = random_prompts(260), SamplingParams(seed=1, max_tokens=6, logprobs=0)
    plain = run(tiny_llm("compressed"), prompts, params)
    scripts.add(1, plain[0], 1)
    llm = tiny_llm("compressed", speculative_config=speculative("mtp", 2))
    assert_same(run(llm, prompts, params), plain)
    first, scripts.first_logits = scripts.first_logits, {}
    again = run(llm, prompts, params)
    assert again[0].num_cached_tokens == 256
    assert_same(again, plain)
    torch.testing.assert_close(scripts.first_logits, first, atol=1e-4, rtol=0)
