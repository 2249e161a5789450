"""DSpark has no kernel of its own, but it calls others with no heads, a longer window and a float32 residual."""

import pytest
import torch

from benchmarks.shapes import shape
from latentserve import SamplingParams
from tests.speculation.scripts import speculative
from tests.support.checkpoints import random_prompts
from tests.support.offline import assert_compiles, warm_up_model
from tests.support.tiny import run, tiny_llm

pytestmark = pytest.mark.slow


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_interpreted_kernels_give_the_logits_of_the_references(scripts, poisoned_memory):
    prompts, blocks = random_prompts(2, 19, 1), []
    scripts.by_seed = {seed: [3] * 40 for seed in range(3)}
    small = {"num_hidden_layers": 1, "compress_ratios": [0, 0], "dspark_target_layer_ids": [0]}
    for kernels in (False, True):
        llm = tiny_llm("blockwise", speculative_config=speculative("dspark", 2), hf_overrides=small)
        llm._core.executor._started.runner.kernels, scripts.blocks = kernels, {}
        run(llm, prompts, [SamplingParams(seed=seed, max_tokens=3 if seed else 6) for seed in range(3)])
        blocks.append(scripts.blocks)
    assert len(blocks[0]) > len(prompts)  # so some follow a decode span
    torch.testing.assert_close(*blocks, atol=1e-3, rtol=0)


def drafting_model(name):
    config = shape(name, layers=1) | {"num_attention_heads": 16, "o_groups": 2, "engram_layer_ids": []}
    config["moe_intermediate_size"] //= 4
    warm_up_model(config, slots=8, token_budget=64, speculative_config=speculative("dspark", 7))


@pytest.mark.parametrize("name", ["deepseek-v4-flash-0731", "deepseek-v4.1-flash"])
def test_compiles_for_hopper_as_one_rank_of_four(name):
    assert_compiles(drafting_model, 90, name)
