"""Kimi Linear against transformers, and what its recurrent state asks of slots, snapshots and the prefix cache."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from benchmarks.shapes import write_shape
from latentserve import LLM
from latentserve.cache.storage import CacheLayout
from latentserve.errors import ConfigError
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import read_architecture
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from tests.support.checkpoints import SMALL, Checkpoint, errors, generate, random_prompts, write_checkpoint

PAGE = 64
DELTA = {"kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 4}
CONFIG = SMALL | {
    "model_type": "kimi_linear",
    "num_hidden_layers": 3,
    "model_max_length": 4096,
    "rms_norm_eps": 1e-5,
    "linear_attn_config": DELTA,
    "mla_use_nope": True,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "num_experts": 4,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "num_expert_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
}
SLOT_GIB = 2 * 4 * (2 * 16 * 16 + 3 * 3 * 2 * 16 + 2) / 2**30  # two layers of state, convolution inputs and counts


@pytest.fixture(autouse=True)
def _small_poisoned_cache(monkeypatch, poisoned_memory):
    monkeypatch.setattr("latentserve.runner.startup.memory.CPU_CACHE_BYTES", 8 << 20)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return slow_to_forget(tmp_path_factory.mktemp("published"), CONFIG)


def slow_to_forget(folder, config):
    """As published, and with decay so slow that a wrong state still shows a hundred tokens later."""
    saved = write_checkpoint(folder / "saved", config)
    tensors = {name: each for path in saved.folder.glob("*.safetensors") for name, each in load_file(path).items()}
    for name, tensor in [*tensors.items(), *saved.oracle.state_dict().items()]:
        if name.endswith("dt_bias"):
            tensor -= 5
    tensors = {name.replace("layers.0.block_sparse_moe", "layers.0.mlp"): each for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text((saved.folder / "config.json").read_text())
    return Checkpoint(folder, saved.oracle)


def cached_tokens(checkpoint, llm, *prompts, **params):
    """Also checks the results."""
    results = generate(llm, prompts, **{"max_tokens": 3} | params)
    checkpoint.assert_matches(results)
    assert llm._core.stats().cache_usage == 0
    return [result.num_cached_tokens for result in results]


@pytest.mark.parametrize("budget", [512, 37, 5])
def test_matches_transformers(checkpoint, budget):
    llm = checkpoint.llm(max_num_batched_tokens=budget)
    checkpoint.assert_matches(generate(llm, random_prompts(1, 2, 3, 16, 17, 90), prompt_logprobs=0))


@pytest.mark.parametrize("dropped", [(), ("linear_attn_config", "first_k_dense_replace")], ids=["resaved", "native"])
def test_the_dialects_of_transformers(tmp_path, dropped):
    config = {key: value for key, value in CONFIG.items() if key not in dropped} | {"q_lora_rank": 24}
    config |= {"num_experts": 8, "num_expert_group": 2}
    if dropped:
        config |= {"layer_types": ["full_attention", "linear_attention", "linear_attention"]}
        config |= {"linear_num_heads": 3, "linear_head_dim": 32}
    saved = write_checkpoint(tmp_path, config, published=False)
    saved.assert_matches(generate(saved.llm(), random_prompts(30), prompt_logprobs=0))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"mla_use_nope": False}, "mla_use_nope"),
        ({"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ({"num_nextn_predict_layers": 1}, "num_nextn_predict_layers"),
        ({"num_expert_group": 2, "use_grouped_topk": False}, "use_grouped_topk"),
        ({"num_experts_per_token": 5}, "num_experts_per_token"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ({"linear_attn_config": None}, "linear_conv_kernel_dim"),
        ({"linear_attn_config": DELTA | {"gate_lower_bound": -5}}, "gate_lower_bound"),
        ({"linear_attn_config": DELTA | {"short_conv_kernel_size": 3}}, "short_conv_kernel_size"),
        ({"linear_attn_config": DELTA | {"head_dim": 72}}, "head_dim"),
        ({"linear_attn_config": DELTA | {"kda_layers": [0, 2]}}, "kda_layers"),
        ({"linear_attn_config": DELTA | {"kda_layers": [1]}}, "kda_layers"),
        ({"linear_attn_config": DELTA | {"kda_layers": [1, 2, 3]}}, "kda_layers"),
    ],
)
def test_unknown_variants_are_refused(change, named):
    with pytest.raises(ConfigError, match=named):
        read_architecture(RawConfig(CONFIG | change))


def test_full_size_weights_and_cache(tmp_path):
    source = ModelSource(EngineOptions(write_shape("kimi-linear-48b", folder=tmp_path), load_format="dummy"))
    _, builder = source.build(torch.device("meta"), torch.bfloat16)
    layout = CacheLayout(tuple(builder.storages), PAGE)
    assert [index for index, kda in enumerate(source.architecture.is_kda) if not kda] == [
        3,
        7,
        11,
        15,
        19,
        23,
        26,
    ]
    assert layout.page_bytes == 8064 * PAGE
    assert layout.slot_bytes == 20 * (32 * 128 * 128 * 4 + 3 * 3 * 4096 * 2 + 32 * 4)
    in_float32 = 20 * (3 * 4096 * 4 + 4096 + 32) + 26 * 256
    assert builder.loader.bytes == 2 * (49_122_681_728 + in_float32)


def test_dummy_weights_give_finite_results(checkpoint):
    (result,) = generate(checkpoint.llm(load_format="dummy"), random_prompts(40), prompt_logprobs=0)
    assert errors(result, torch.zeros(46, 256)).isfinite().all()


@pytest.mark.parametrize("length", [64, 65, 128, 150])
def test_a_repeat_recomputes_at_most_the_last_page(checkpoint, length):
    llm, (prompt, other) = checkpoint.llm(max_num_seqs=1), random_prompts(length, 20)
    assert cached_tokens(checkpoint, llm, prompt, other, prompt) == [0, 0, (length - 1) // PAGE * PAGE]


def test_each_turn_of_a_chat_starts_in_the_last_page_of_the_old_prompt(checkpoint):
    llm, history, expected = checkpoint.llm(), [], 0
    for message in random_prompts(100, 5, 60, 30):
        (result,) = generate(llm, [history + message], max_tokens=12)
        checkpoint.assert_matches([result])
        assert result.num_cached_tokens == expected
        expected = (len(history + message) - 1) // PAGE * PAGE
        history += message + list(result.outputs[0].token_ids)


def test_a_shared_beginning_gets_a_snapshot_when_it_is_seen_again(checkpoint):
    llm, (system, *questions) = checkpoint.llm(), random_prompts(70, 65, 65, 65)
    assert [cached_tokens(checkpoint, llm, system + question) for question in questions] == [[0], [0], [64]]


def test_a_long_prompt_leaves_snapshots_on_the_way(checkpoint, monkeypatch):
    monkeypatch.setattr("latentserve.scheduler.kv.manager.SNAPSHOT_INTERVAL", 2 * PAGE)
    llm, (prompt, ending) = checkpoint.llm(), random_prompts(270, 10)
    assert cached_tokens(checkpoint, llm, prompt) == [0]
    assert cached_tokens(checkpoint, llm, prompt[:200] + ending) == [128]


def test_snapshots_of_prefills_whose_chunks_end_mid_page(checkpoint):
    llm, prompts = checkpoint.llm(max_num_batched_tokens=50), random_prompts(140, 75)
    assert cached_tokens(checkpoint, llm, *prompts) == [0, 0]
    assert cached_tokens(checkpoint, llm, *prompts[::-1]) == [64, 128]


def test_a_reused_slot_starts_from_nothing(checkpoint):
    assert cached_tokens(checkpoint, checkpoint.llm(max_num_seqs=1), *random_prompts(40, 1, 20, 2)) == [0] * 4


def test_snapshots_keep_to_their_budget_and_the_least_recent_goes(checkpoint):
    llm, (first, second, third) = checkpoint.llm(snapshot_memory_gb=2.5 * SLOT_GIB), random_prompts(66, 66, 66)
    hits = [cached_tokens(checkpoint, llm, prompt)[0] for prompt in (first, second, first, third, first, second)]
    assert hits == [0, 0, 64, 0, 64, 0]


def test_a_snapshot_without_its_pages_is_no_hit(checkpoint):
    llm, (first, second) = checkpoint.llm(num_gpu_blocks_override=2), random_prompts(70, 70)
    assert [cached_tokens(checkpoint, llm, prompt)[0] for prompt in (first, second, first, first)] == [0, 0, 0, 64]


@pytest.mark.parametrize("options", [{"snapshot_memory_gb": 0}, {"enable_prefix_caching": False}])
def test_without_snapshots_nothing_is_reused(checkpoint, options):
    assert cached_tokens(checkpoint, checkpoint.llm(max_num_seqs=1, **options), *random_prompts(70) * 2) == [0, 0]


def test_choices_share_the_prompt_and_then_part(checkpoint):
    llm, (prompt,) = checkpoint.llm(), random_prompts(70)
    (result,) = generate(llm, [prompt], n=3, temperature=1, seed=1)
    assert len({tuple(output.token_ids) for output in result.outputs}) == 3
    assert llm._core.stats().prefix_hit_tokens == 2 * PAGE
    while result.outputs:
        assert errors(result, checkpoint.logprobs(prompt + list(result.outputs[0].token_ids))).max() < 1e-3
        del result.outputs[0]


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_preemption(checkpoint, overlap_scheduling):
    llm = checkpoint.llm(num_gpu_blocks_override=5, async_scheduling=overlap_scheduling)
    cached_tokens(checkpoint, llm, *random_prompts(60, 125, 58), max_tokens=12)
    assert llm._core.stats().preemptions > 0


@pytest.mark.parametrize("overlap_scheduling", [False, True])
def test_rejected_drafts_leave_no_trace(checkpoint, overlap_scheduling):
    speculation = {"method": "ngram", "num_speculative_tokens": 6, "back_off": False}
    llm = checkpoint.llm(speculative_config=speculation, async_scheduling=overlap_scheduling, max_num_batched_tokens=60)
    prompts = random_prompts(7, 66, 100, vocab=2)
    for cached in (0, 64):  # one snapshot is taken after a decode span, whose last tokens are not yet in the state
        results = generate(llm, prompts, max_tokens=24, temperature=1, seed=cached, logit_bias={0: 100, 1: 100})
        assert [result.num_cached_tokens for result in results] == [0, cached, cached]
        for result in results:
            expected = checkpoint.logprobs([*result.prompt_token_ids, *result.outputs[0].token_ids])
            assert errors(result, expected).max() < 1e-3
    assert 0 < llm._core.stats().accepted_draft_tokens < llm._core.stats().draft_tokens


def test_requests_wait_when_memory_limits_the_slots(checkpoint, monkeypatch):
    monkeypatch.setattr("latentserve.runner.startup.memory.CPU_CACHE_BYTES", int(6 * SLOT_GIB * 2**30))
    llm, seen = checkpoint.llm(), []
    step = llm._core.step
    monkeypatch.setattr(llm._core, "step", lambda: seen.append(llm._core.stats()) or step())
    cached_tokens(checkpoint, llm, *random_prompts(5, 20, 1, 30, 8))
    assert max(stats.running for stats in seen) == 2
    assert seen[-1].preemptions == 0


@settings(max_examples=12)
@given(
    cuts=st.lists(st.tuples(st.sampled_from([0, 63, 64, 66, 128, 130]), st.integers(1, 20)), min_size=3, max_size=6),
    budget=st.sampled_from([23, 64, 200]),
    pages=st.integers(3, 8),
    snapshots=st.integers(1, 3),
    overlap_scheduling=st.booleans(),
)
def test_results_do_not_depend_on_the_schedule(checkpoint, cuts, budget, pages, snapshots, overlap_scheduling):
    torch.manual_seed(1)
    (stem,) = random_prompts(130)
    llm = checkpoint.llm(
        max_num_seqs=3,
        max_num_batched_tokens=budget,
        num_gpu_blocks_override=pages,
        snapshot_memory_gb=(snapshots + 0.5) * SLOT_GIB,
        async_scheduling=overlap_scheduling,
    )
    cached_tokens(checkpoint, llm, *(stem[:shared] + random_prompts(own)[0] for shared, own in cuts))


@pytest.mark.gpu
def test_narrow_heads_are_refused_on_a_gpu(checkpoint):
    with pytest.raises(ConfigError, match="head_dim of 16"):
        checkpoint.llm(device="cuda", dtype="bfloat16")


@pytest.mark.gpu
def test_kernels_and_graphs_match_transformers(tmp_path):
    checkpoint = slow_to_forget(tmp_path, CONFIG | {"linear_attn_config": DELTA | {"head_dim": 128}})
    options = {"skip_tokenizer_init": True, "max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    prompts = random_prompts(1, 70, 200)
    with LLM(str(checkpoint.folder), num_gpu_blocks_override=32, snapshot_memory_gb=0.01, **options) as llm:
        first, again = generate(llm, prompts, max_tokens=24), generate(llm, prompts, max_tokens=24)
    assert [result.num_cached_tokens for result in again] == [0, 64, 192]
    for result in first + again:
        expected = checkpoint.logprobs([*result.prompt_token_ids, *result.outputs[0].token_ids])
        assert errors(result, expected).median() < 0.05
