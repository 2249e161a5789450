"""GLM-5.3-Flash's text model against transformers."""

import json

import pytest
import torch
import transformers

from benchmarks.shapes import shape
from latentserve.errors import ConfigError
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import read_architecture
from latentserve.ops.runtime.dispatch import use_kernels
from tests.models.test_deepseek_v32 import COMMON, TOP_K, all_errors
from tests.support.checkpoints import Checkpoint, generate, random_prompts, randomised
from tests.support.offline import all_cards, assert_compiles, warm_up_model

KINDS = {"layer_types": ["linear_attention", "deepseek_sparse_attention"], "mlp_layer_types": ["dense", "sparse"]}
KDA = {"num_heads": 2, "head_dim": 64, "short_conv_kernel_size": 4, "gate_lower_bound": -4.0}
KDA |= {"kda_layers": [0], "full_attn_layers": [1]}
TEXT = COMMON | KINDS | {"model_type": "glm5_next_text", "linear_attn_config": KDA, "qk_rope_head_dim": 0}
# An epsilon and a limit at which leaving them out shows.
TEXT |= {"index_kpool": 4, "swiglu_limit": 1.0, "rms_norm_eps": 1e-2, "hc_sinkhorn_iters": 3}
VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 64}
VISION |= {"projection_intermediate_size": 16}
SNAPSHOTS = {"snapshot_memory_gb": 0.002}


def write(folder, published=True):
    config = {"text_config": TEXT, "vision_config": VISION}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        settings = transformers.AutoConfig.for_model("glm5_next", **json.loads(json.dumps(config)))
        oracle = randomised(transformers.AutoModelForImageTextToText.from_config(settings, dtype=torch.float32))
    oracle.save_pretrained(folder)
    if published:
        (folder / "config.json").write_text(json.dumps(config | {"model_type": "glm5_next"}))
    return Checkpoint(folder, oracle)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write(tmp_path_factory.mktemp("flash"))


def test_matches_transformers_at_every_place_in_a_pool(checkpoint, poisoned_memory):
    prompts, llm = random_prompts(1, TOP_K + 1, 90), checkpoint.llm(max_num_batched_tokens=37, **SNAPSHOTS)
    checkpoint.assert_matches(generate(llm, prompts, max_tokens=5, prompt_logprobs=0))
    repeated = generate(llm, prompts[-1:], max_tokens=2)
    assert repeated[0].num_cached_tokens == 64
    checkpoint.assert_matches(repeated)


def test_as_saved_and_with_preemption(tmp_path, poisoned_memory):
    checkpoint = write(tmp_path, published=False)
    llm = checkpoint.llm(num_gpu_blocks_override=2, max_model_len=128, **SNAPSHOTS)
    checkpoint.assert_matches(generate(llm, random_prompts(62, 63), max_tokens=4))
    assert llm._core.stats().preemptions


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter runs only without a GPU")
def test_interpreted_kernels_match(checkpoint, monkeypatch, poisoned_memory):
    pytest.importorskip("triton")
    monkeypatch.setattr("latentserve.runner.runner.use_kernels", lambda _: use_kernels())
    results = generate(checkpoint.llm(**SNAPSHOTS), random_prompts(2, TOP_K + 6), max_tokens=3, prompt_logprobs=0)
    checkpoint.assert_matches(results)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_graphs_stay_near_transformers(checkpoint, cache):
    options = {"device": "cuda", "dtype": "bfloat16", "kv_cache_dtype": cache, "max_num_batched_tokens": 64}
    with checkpoint.llm(**options | SNAPSHOTS) as llm:
        results = generate(llm, random_prompts(15, 40, 130), max_tokens=16)
    assert all_errors(checkpoint, results).median() < 0.1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("qk_rope_head_dim", 64),
        ("index_kpool", 16),
        ("index_topk", 30),
        ("index_kpool_always_select_tail", False),
        ("indexer_types", ["full", "shared"]),
        ("layer_types", ["linear_attention", "sliding_attention"]),
        ("hc_mult", 2),
        ("swiglu_limit", None),
    ],
)
def test_variants_are_refused_by_name(key, value):
    with pytest.raises(ConfigError, match=f"config.json: {key} "):
        read_architecture(RawConfig(TEXT | {key: value}))


@pytest.mark.slow
@all_cards
def test_whole_model_compiles(capability):
    assert_compiles(warm_up, capability)


def warm_up():
    warm_up_model(shape("glm-5.3-flash", layers=2) | KINDS)
