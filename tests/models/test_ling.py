"""Ling-3.0 against transformers."""

import pytest

from benchmarks.shapes import shape
from latentserve.errors import ConfigError
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import read_architecture
from tests.models.test_deepseek_v32 import all_errors
from tests.support.checkpoints import SMALL, generate, random_prompts, write_checkpoint
from tests.support.offline import all_cards, assert_compiles, warm_up_model
from tests.support.ranks import ranks_as_threads

CONFIG = shape("ling-3.0-tiny") | SMALL | {"layer_group_size": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
CONFIG |= {"head_dim": 64, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
CONFIG |= {"v_head_dim": 16, "num_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2}
CONFIG |= {"moe_intermediate_size": 32}
SNAPSHOTS = {"snapshot_memory_gb": 0.002}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("ling"), CONFIG)


def test_matches_transformers(checkpoint, poisoned_memory):
    prompts, llm = random_prompts(1, 17, 90), checkpoint.llm(max_num_batched_tokens=50, **SNAPSHOTS)
    checkpoint.assert_matches(generate(llm, prompts, max_tokens=4, prompt_logprobs=0))
    repeated = generate(llm, prompts[-1:], max_tokens=2)
    assert repeated[0].num_cached_tokens == 64
    checkpoint.assert_matches(repeated)


def test_as_saved_with_unbounded_decay_on_two_ranks(tmp_path):
    checkpoint = write_checkpoint(tmp_path, CONFIG | {"kda_safe_gate": False}, published=False)
    with ranks_as_threads(), checkpoint.llm(tensor_parallel_size=2, **SNAPSHOTS) as llm:
        checkpoint.assert_matches(generate(llm, random_prompts(20), max_tokens=2, prompt_logprobs=0))


@pytest.mark.gpu
def test_graphs_stay_near_transformers(checkpoint):
    with checkpoint.llm(device="cuda", dtype="bfloat16", max_num_batched_tokens=64, **SNAPSHOTS) as llm:
        results = generate(llm, random_prompts(15, 40, 130), max_tokens=16, prompt_logprobs=0)
    assert all_errors(checkpoint, results).median() < 0.05


def test_the_published_bound_is_an_integer():
    assert read_architecture(RawConfig(CONFIG | {"kda_lower_bound": -5})).kda.floor == -5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("architectures", ["BailingMoeV2_5ForCausalLM"]),
        ("architectures", None),
        ("expert_swiglu_limit_list", [0, 4]),
        ("share_expert_swiglu_limit_list", [0, 5]),
        ("gated_attention_proj_granularity_type", "element_wise"),
        ("kda_lower_bound", 5),
        ("use_kda_lora", True),
        ("use_mla_nope", True),
        ("moe_shared_expert_intermediate_size", 64),
        ("num_nextn_predict_layers", 1),
    ],
)
def test_variants_are_refused_by_name(key, value):
    with pytest.raises(ConfigError, match=f"config.json: {key} "):
        read_architecture(RawConfig(CONFIG | {key: value}))


@pytest.mark.slow
@all_cards
def test_whole_model_compiles(capability):
    assert_compiles(warm_up, capability)


def warm_up():
    warm_up_model(shape("ling-3.0-tiny", layers=2) | {"layer_group_size": 2})
