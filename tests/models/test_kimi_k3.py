"""The text models of Kimi K3 and K3.1 against a plain oracle."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import shape, write_shape
from latentserve.cache.storage import CacheLayout
from latentserve.errors import ConfigError
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import read_architecture
from latentserve.models.source import ModelSource
from latentserve.ops.runtime.dispatch import use_kernels
from latentserve.options import EngineOptions
from tests.models.test_deepseek_v32 import all_errors
from tests.support.checkpoints import SMALL, generate, random_prompts
from tests.support.kimi_k3 import KimiK3Checkpoint, write_kimi_k3
from tests.support.offline import all_cards, assert_compiles, warm_up_model
from tests.support.ranks import DATA, EXPERT, TENSOR, ranks_as_threads

TOP_K = 32
K3 = shape("kimi-k3") | SMALL | {"num_hidden_layers": 5, "attn_res_block_size": 2, "routed_expert_hidden_size": 32}
K3 |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16}
K3 |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "num_experts": 4, "num_experts_per_token": 2}
# Limits and an epsilon at which leaving them out shows.
K3 |= {
    "moe_intermediate_size": 64,
    "activation_situ_beta": 1.5,
    "activation_situ_linear_beta": 2.5,
    "rms_norm_eps": 0.01,
}
KDA = K3["linear_attn_config"] | {"num_heads": 2, "head_dim": 64, "kda_layers": [1, 4], "full_attn_layers": [2, 3, 5]}
K3 |= {"linear_attn_config": KDA}
# With enough heads that no two tokens tie at a score of zero.
DSA = shape("kimi-k3.1")["dsa_config"] | {"dsa_layers": [2, 5], "index_head_dim": 64, "index_topk": TOP_K}
K31 = K3 | {"dsa_config": DSA}
SNAPSHOTS = {"snapshot_memory_gb": 0.002}


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    return write_kimi_k3(tmp_path_factory.mktemp("k3"), K3)


@pytest.fixture(scope="module")
def k31(tmp_path_factory):
    return write_kimi_k3(tmp_path_factory.mktemp("k31"), K31)


@pytest.mark.parametrize("model", ["k3", "k31"])
def test_matches_the_oracle_in_chunks_and_from_the_prefix_cache(model, request, poisoned_memory):
    checkpoint, prompts = request.getfixturevalue(model), random_prompts(1, TOP_K - 1, 90)
    llm = checkpoint.llm(max_num_batched_tokens=37, **SNAPSHOTS)
    checkpoint.assert_matches(generate(llm, prompts, max_tokens=4, prompt_logprobs=0))
    repeated = generate(llm, prompts[-1:], max_tokens=2)
    assert repeated[0].num_cached_tokens == 64
    checkpoint.assert_matches(repeated)


def test_preemption(k31, poisoned_memory):
    llm = k31.llm(num_gpu_blocks_override=2, max_model_len=128, **SNAPSHOTS)
    k31.assert_matches(generate(llm, random_prompts(62, 63), max_tokens=4))
    assert llm._core.stats().preemptions


@pytest.mark.parametrize(
    "layout",
    [TENSOR, {"pipeline_parallel_size": 5}, TENSOR | DATA | EXPERT],
    ids=["tensor", "a stage at every place in a run of layers", "tensor+data+expert"],
)
def test_layouts(k31, layout):
    with ranks_as_threads(), k31.llm(**layout | SNAPSHOTS) as llm:
        k31.assert_matches(generate(llm, random_prompts(3, 40), max_tokens=2, prompt_logprobs=0))


def test_an_fp8_cache_stays_near_the_oracle(k3):
    results = generate(k3.llm(kv_cache_dtype="fp8", **SNAPSHOTS), random_prompts(50), max_tokens=4, prompt_logprobs=0)
    assert 1e-4 < all_errors(k3, results).median() < 0.05


def test_the_text_model_alone_with_one_rate_a_head(k3, tmp_path):
    """As converters write it."""
    stored = load_file(k3.folder / "model.safetensors")
    text = {name.removeprefix("language_model."): each for name, each in stored.items() if "vision" not in name}
    save_file(
        {name: each[:2] if "A_log" in name else each for name, each in text.items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps(K3))
    llm = KimiK3Checkpoint(tmp_path, None).llm(**SNAPSHOTS)
    k3.assert_matches(generate(llm, random_prompts(20), max_tokens=1, prompt_logprobs=0))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter runs only without a GPU")
def test_interpreted_kernels_match(k31, monkeypatch, poisoned_memory):
    pytest.importorskip("triton")
    monkeypatch.setattr("latentserve.runner.runner.use_kernels", lambda _: use_kernels())
    k31.assert_matches(generate(k31.llm(**SNAPSHOTS), random_prompts(2, TOP_K + 6), max_tokens=3, prompt_logprobs=0))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"activation_situ_linear_beta": None}, "activation_situ_linear_beta"),
        ({"latent_moe_use_norm": False}, "latent_moe_use_norm"),
        ({"routed_expert_hidden_size": None}, "routed_expert_hidden_size"),
        ({"mla_use_output_gate": None}, "mla_use_output_gate"),
        ({"mla_use_nope": False}, "mla_use_nope"),
        ({"attn_res_block_size": 0}, "attn_res_block_size"),
        ({"num_nextn_predict_layers": 1}, "num_nextn_predict_layers"),
        ({"linear_attn_config": KDA | {"use_full_rank_gate": False}}, "use_full_rank_gate"),
        ({"linear_attn_config": KDA | {"gate_lower_bound": None}}, "gate_lower_bound"),
        ({"dsa_config": DSA | {"dsa_layers": [1]}}, "dsa_layers"),
        ({"dsa_config": DSA | {"index_rope_dim": 64}}, "index_rope_dim"),
        ({"dsa_config": DSA | {"index_topk_freq": 2}}, "index_topk_freq"),
        ({"dsa_config": DSA | {"index_k_norm_type": None}}, "index_k_norm_type"),
    ],
)
def test_variants_are_refused_by_name(change, named):
    with pytest.raises(ConfigError, match=rf"config.json: (\w+\.)?{named} "):
        read_architecture(RawConfig(K31 | change))


@pytest.mark.parametrize("method", ["mtp", "dspark"])
def test_drafters_that_it_lacks_are_refused(k3, method):
    with pytest.raises(ConfigError, match="ngram"):
        k3.llm(speculative_config={"method": method})


def test_four_layers_at_full_size(tmp_path):
    source = ModelSource(EngineOptions(write_shape("kimi-k3.1", 4, tmp_path), load_format="dummy"))
    decoder, builder = source.build(torch.device("meta"), torch.bfloat16)
    layout = CacheLayout(tuple(builder.storages), 64)
    assert layout.page_bytes == 64 * (1152 + 132)
    assert layout.slot_bytes == 3 * (96 * 128 * 128 * 4 + 3 * 3 * 12288 * 2 + 96 * 4)
    assert decoder.blocks[3].experts.down.nbytes == 896 * 3584 * (1536 + 96)
    widths = [source.architecture.stream(torch.bfloat16, layer)[0][0] // 7168 for layer in (1, 12, 13, 47, 92)]
    assert widths == [2, 2, 3, 5, 9]


# One rank of eight: its heads, and its share of each width, with all 896 experts and 16 choices.
RANK = shape("kimi-k3.1", layers=3) | {"num_attention_heads": 12, "num_key_value_heads": 12, "vocab_size": 20480}
RANK |= {"intermediate_size": 4224, "moe_intermediate_size": 384}
RANK["linear_attn_config"] |= {"num_heads": 12, "kda_layers": [1], "full_attn_layers": [2, 3]}
RANK["dsa_config"] |= {"dsa_layers": [3]}


@pytest.fixture(scope="module")
def real_width(tmp_path_factory):
    fewer = {"vocab_size": 256, "num_experts": 24, "attn_res_block_size": 2}
    fewer["dsa_config"] = RANK["dsa_config"] | {"index_topk": 128}
    return write_kimi_k3(tmp_path_factory.mktemp("wide"), RANK | fewer)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_graphs_stay_near_the_oracle_at_the_widths_of_a_rank(real_width, cache):
    """The references in bfloat16 have a median error of 0.008, and of 0.009 with an FP8 cache."""
    options = {"device": "cuda", "dtype": "bfloat16", "kv_cache_dtype": cache, "max_num_batched_tokens": 128}
    with real_width.llm(**options, snapshot_memory_gb=0.01) as llm:
        results = generate(llm, random_prompts(15, 40, 200), max_tokens=32, prompt_logprobs=0)
        results += generate(llm, random_prompts(120), max_tokens=32)
    found = all_errors(real_width, results)
    print(f"median error {found.median():.4f}, largest {found.max():.4f}")
    assert found.median() < 0.03


@pytest.mark.slow
@all_cards
def test_a_rank_compiles(capability):
    assert_compiles(warm_up, capability)


def warm_up(kv_cache_dtype="auto"):
    warm_up_model(RANK, kv_cache_dtype=kv_cache_dtype)
