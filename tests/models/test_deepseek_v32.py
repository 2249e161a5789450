import pytest
import torch

from benchmarks.shapes import shape, write_shape
from latentserve.errors import ConfigError
from latentserve.layers import sparse_attention
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import read_architecture
from latentserve.models.source import ModelSource
from latentserve.ops.runtime.dispatch import use_kernels
from latentserve.options import EngineOptions
from tests.support.checkpoints import SMALL, errors, generate, random_prompts, write_checkpoint
from tests.support.offline import assert_compiles, every_card, warm_up_model

TOP_K = 24
COMMON = SMALL | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "index_n_heads": 32,  # with few, ReLU leaves scores of zero that tie
    "index_head_dim": 64,
    "index_topk": TOP_K,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 512,
}
YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
V32 = COMMON | {"model_type": "deepseek_v32", "rope_theta": 10000, "rope_scaling": YARN}
GLM5 = COMMON | {"model_type": "glm_moe_dsa", "v_head_dim": 32, "indexer_rope_interleave": True}


@pytest.fixture(scope="module", params=[(V32, True), (GLM5, False)], ids=["v3.2 as published", "glm-5 as saved"])
def checkpoint(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("sparse"), *request.param)


def all_errors(checkpoint, results):
    tokens = ([*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results)
    return torch.cat([errors(result, checkpoint.logprobs(ids)) for result, ids in zip(results, tokens, strict=True)])


@pytest.mark.parametrize("chunk", [512, 37])
def test_matches_transformers_on_both_sides_of_top_k(checkpoint, chunk, poisoned_memory):
    prompts = random_prompts(1, TOP_K - 3, TOP_K, TOP_K + 1, 150)
    llm = checkpoint.llm(max_num_batched_tokens=chunk)
    checkpoint.assert_matches(generate(llm, prompts, prompt_logprobs=0))
    repeated = generate(llm, prompts[-1:])
    assert repeated[0].num_cached_tokens == 128
    checkpoint.assert_matches(repeated)


def test_preemption_and_a_small_scratch(checkpoint, monkeypatch, poisoned_memory):
    monkeypatch.setattr(sparse_attention, "SCRATCH_BYTES", 10_000)
    llm = checkpoint.llm(num_gpu_blocks_override=3, max_model_len=128)
    checkpoint.assert_matches(generate(llm, random_prompts(60, 61, 62), max_tokens=8, prompt_logprobs=0))


def test_short_contexts_take_the_dense_path(checkpoint, monkeypatch):
    monkeypatch.delattr(sparse_attention.Indexer, "select")
    checkpoint.assert_matches(generate(checkpoint.llm(), random_prompts(TOP_K - 4), max_tokens=4))


def test_the_wrong_pairing_in_the_indexer_shows_only_past_top_k(checkpoint):
    other = checkpoint.oracle.config.model_type == "deepseek_v32"
    llm = checkpoint.llm(hf_overrides={"indexer_rope_interleave": other})
    wrong = all_errors(checkpoint, generate(llm, random_prompts(100), prompt_logprobs=0))
    assert wrong[:TOP_K].max() < 1e-3
    assert wrong[TOP_K:].max() > 0.1


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter runs only without a GPU")
def test_interpreted_kernels_match_in_a_step_of_every_kind_of_span(tmp_path, monkeypatch, poisoned_memory):
    pytest.importorskip("triton")
    monkeypatch.setattr("latentserve.runner.runner.use_kernels", lambda _: use_kernels())
    checkpoint = write_checkpoint(tmp_path, V32 | {"num_hidden_layers": 1, "index_n_heads": 16})
    prompts = random_prompts(2, TOP_K + 5, 18)
    checkpoint.assert_matches(generate(checkpoint.llm(), prompts, max_tokens=2, prompt_logprobs=0))


@pytest.mark.slow
@every_card
@pytest.mark.parametrize(("name", "cache"), [("deepseek-v3.2", "auto"), ("glm-5", "fp8")])
def test_whole_model_compiles(capability, name, cache):
    assert_compiles(warm_up, capability, name, cache)


def warm_up(name, cache):
    warm_up_model(shape(name, layers=1), kv_cache_dtype=cache)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_rounded_decoding_stays_near(checkpoint, device, cache):
    llm = checkpoint.llm(device=device, dtype="bfloat16", kv_cache_dtype=cache, max_num_batched_tokens=64)
    assert all_errors(checkpoint, generate(llm, random_prompts(15, 40, 130), max_tokens=16)).median() < 0.1


def test_only_the_projections_that_lead_to_scores_keep_their_inputs_unrounded(tmp_path):
    source = ModelSource(EngineOptions(write_shape("deepseek-v3.2", 1, tmp_path), load_format="dummy"))
    layer = source.build(torch.device("meta"), torch.bfloat16)[0].blocks[0]
    assert {weight.encoding.activations for weight in (layer.q_kv, layer.indexer.q_up)} == {"plain"}
    assert layer.indexer.key_and_weights.values.dtype == torch.bfloat16
    assert {weight.encoding.activations for weight in (layer.q_up, layer.kv_up, layer.out)} == {"power_of_two"}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("indexer_types", ["shared", "full"]),
        ("indexer_types", ["full"]),
        ("index_topk_pattern", "SF"),
        ("index_topk_pattern", "FX"),
        ("index_topk_freq", 0),
        ("index_kpool", 4),
        ("layer_types", ["full_attention", "deepseek_sparse_attention"]),
        ("index_topk", 8192),
        ("index_head_dim", 96),
        ("q_lora_rank", None),
    ],
)
def test_variants_are_refused_by_name(key, value):
    with pytest.raises(ConfigError, match=f"config.json: {key} "):
        read_architecture(RawConfig(GLM5 | {key: value}))


@pytest.mark.parametrize("name", ["indexed_attention", "deepseek_sparse_attention"])
def test_each_name_that_transformers_has_saved_the_layers_under(name):
    assert read_architecture(RawConfig(GLM5 | {"layer_types": [name] * 2})).indexer.top_k == TOP_K
