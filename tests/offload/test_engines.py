"""Engines with experts in host memory against engines without. Here the CPU is made to heed the option."""

import json
import time
from contextlib import nullcontext

import pytest
import torch

from latentserve import SamplingParams
from latentserve.layers import expert_pool
from latentserve.runner.startup import expert_split
from latentserve.runner.startup.start import _Startup
from tests.support import four_bit_files as four_bit
from tests.support.checkpoints import generate, random_prompts, write_checkpoint
from tests.support.families import FAMILIES
from tests.support.quantised_files import write_fp8
from tests.support.ranks import ranks_as_threads
from tests.support.tiny import run, tiny_llm

DEEPER = {"num_hidden_layers": 4}
SOME = 60_000 / 2**30  # of the tiny models' experts: one or two of each layer's four


@pytest.fixture
def offloading_cpu(monkeypatch):
    def split(startup):
        return expert_split.choose_split(startup.sketch, startup.options, 0), ""

    monkeypatch.setattr(_Startup, "_split_experts", split)
    monkeypatch.setattr(expert_pool, "ON_DEMAND_TOKENS", 20)


def answers(llm, lengths=(3, 90, 17), tokens=8):
    """Twice, so that the prefix cache serves the second round."""
    torch.manual_seed(0)
    prompts = random_prompts(*lengths)
    results = generate(llm, prompts, tokens) + generate(llm, prompts[1:2], tokens)
    assert results[-1].num_cached_tokens
    return [(each.outputs[0].token_ids, each.outputs[0].cumulative_logprob) for each in results]


def assert_no_bit_changes(make, gib, **how):
    with make() as llm:
        expected, weight_bytes = answers(llm, **how), llm._core.info.weight_bytes
    with make(cpu_offload_gb=gib) as llm:
        assert answers(llm, **how) == expected and llm._core.info.weight_bytes == weight_bytes
        deadline = time.monotonic() + 10  # ranks answer a question late
        while not (stats := llm._core.stats()).expert_cache_queries and time.monotonic() < deadline:
            time.sleep(0.01)
        assert stats.expert_cache_hits < stats.expert_cache_queries


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"hidden_size": 192, "intermediate_size": 320, "moe_intermediate_size": 64, "n_shared_experts": 2}
    return write_checkpoint(tmp_path_factory.mktemp("plain"), FAMILIES["kimi-k2"] | DEEPER | sizes)


@pytest.mark.usefixtures("offloading_cpu", "poisoned_memory")
@pytest.mark.parametrize("kind", ["plain", "fp8", "fp8 on load", "nvfp4"])
def test_checkpoints(plain, tmp_path, kind):
    checkpoint, options = plain, {"quantization": "fp8"} if kind == "fp8 on load" else {}
    if kind == "fp8":
        checkpoint = write_fp8(plain, tmp_path)
    elif kind == "nvfp4":
        checkpoint = four_bit.write_packed(plain, tmp_path, four_bit.modelopt, four_bit.MODELOPT_FILE)
    assert_no_bit_changes(lambda **more: checkpoint.llm(**options, **more), 450_000 / 2**30, tokens=3)


@pytest.mark.usefixtures("offloading_cpu")
@pytest.mark.parametrize(
    ("gib", "options"),
    [
        ("auto", {}),  # with no room, that is every expert
        (SOME, {"quantization": "fp8", "speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}),
        (SOME, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        (SOME / 2, {"data_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=["all", "drafts", "tensor and pipeline", "experts"],
)
def test_dummy_weights_with_other_features(gib, options):
    with ranks_as_threads() if any("parallel" in name for name in options) else nullcontext():
        assert_no_bit_changes(lambda **more: tiny_llm("latent", hf_overrides=DEEPER, **options, **more), gib, tokens=4)


def test_the_cpu_accepts_the_option_and_offloads_nothing():
    with tiny_llm("latent", cpu_offload_gb=10**6) as llm:
        run(llm, [[1, 2]], SamplingParams(max_tokens=2))
        assert not llm._core.executor._started.expert_pools and llm._core.stats().expert_cache_queries == 0


@pytest.mark.gpu
def test_graphs_and_long_prompts_on_the_gpu(plain, tmp_path, monkeypatch):
    """Decode graphs, piecewise graphs, and a step that is longer than either, from stored FP8."""
    from triton import knobs

    checkpoint, compiled = write_fp8(plain, tmp_path), []

    def make(**more):
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", None)
        sizes = {"max_model_len": 4500, "max_num_batched_tokens": 4500, "num_gpu_blocks_override": 128}
        llm = checkpoint.llm(device="cuda", dtype="bfloat16", **sizes, **more)
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook["repr"]))
        return llm

    assert_no_bit_changes(make, 600_000 / 2**30, lengths=(3, 4300, 17, 300), tokens=100)
    assert not compiled


@pytest.mark.slow
@pytest.mark.usefixtures("offloading_cpu")
def test_the_benchmark_sets_the_routing_that_it_states(monkeypatch, capsys):
    from benchmarks import expert_offload

    monkeypatch.setattr(expert_offload, "PROMPT_TOKENS", 100)
    more = {"n_routed_experts": 32, "num_hidden_layers": 3, "compress_ratios": [4, 128, 4, 0]}
    with tiny_llm("compressed", hf_overrides=more, cpu_offload_gb=20 * SOME, enable_expert_metrics=True) as llm:
        expert_offload.Bench(llm).measure()
    split, _, unhindered, even, skewed, after = map(json.loads, capsys.readouterr().out.splitlines())
    assert split["share_on_card"] == 0.5 and unhindered["hit_rate"] == 1 and after["same_answer"]
    assert even["hit_rate"] == pytest.approx(0.5, abs=0.1)
    assert skewed["hit_rate_of_most_used"] == pytest.approx(0.83, abs=0.05)
    assert skewed["hit_rate"] > skewed["hit_rate_of_most_used"] - 0.05
