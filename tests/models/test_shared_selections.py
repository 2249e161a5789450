"""GLM-5.2 and 5.3, in which layers without an indexer attend to what an earlier one selected."""

from dataclasses import replace

import pytest
import torch

from benchmarks.shapes import shape, write_shape
from latentserve.layers.sparse_attention import SparseMLA
from latentserve.models.decoder import Decoder
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import read_architecture
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.runner.startup.planner import forecast
from tests.models.test_deepseek_v32 import GLM5, TOP_K, all_errors
from tests.support.checkpoints import generate, random_prompts, write_checkpoint
from tests.support.ranks import ranks_as_threads
from tests.support.shares import always_share

# Of three stages, the second hands on a selection that it did not make, and the third replaces it.
PATTERN = ["full", "shared", "shared", "shared", "shared", "full", "shared"]
CONFIG = GLM5 | {"num_hidden_layers": 7, "indexer_types": PATTERN, "index_share_for_mtp_iteration": True}
CONFIG |= {"first_k_dense_replace": 6, "head_dim": 192}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("shared"), CONFIG)


def test_matches_transformers_on_both_sides_of_top_k(checkpoint, poisoned_memory):
    prompts, llm = random_prompts(1, TOP_K - 2, 90), checkpoint.llm(max_num_batched_tokens=37)
    checkpoint.assert_matches(generate(llm, prompts, max_tokens=4, prompt_logprobs=0))
    repeated = generate(llm, prompts[-1:], max_tokens=2)
    assert repeated[0].num_cached_tokens == 64
    checkpoint.assert_matches(repeated)


def test_masked_spans_match_transformers_beside_gathering_ones(checkpoint, monkeypatch, poisoned_memory):
    masked = []
    monkeypatch.setattr(SparseMLA, "_masks", lambda _, span: masked.append(span.length > 25) or masked[-1])
    llm, (prompt, other) = checkpoint.llm(max_num_batched_tokens=100), random_prompts(150, 20)
    prompts = [other, prompt, prompt[:70] + other * 2, prompt[:70] + other[:14]]  # the last three share a page
    checkpoint.assert_matches(generate(llm, prompts, max_tokens=3))
    assert set(masked) == {False, True}


def test_a_selection_crosses_stages_within_the_gaps_of_piecewise_graphs(checkpoint, monkeypatch, poisoned_memory):
    forward = Decoder.forward

    def forward_with_gaps(decoder, batch, cache):
        def leave_gap(work, rows):
            work(batch, *rows)

        return forward(decoder, replace(batch, leave_gap=leave_gap, max_context=None, prefill_spans=None), cache)

    monkeypatch.setattr(Decoder, "forward", forward_with_gaps)
    with ranks_as_threads(), checkpoint.llm(pipeline_parallel_size=3, max_num_batched_tokens=20) as llm:
        checkpoint.assert_matches(generate(llm, random_prompts(3, 50), max_tokens=3, prompt_logprobs=0))


def test_a_selection_that_ranks_made_in_shares_crosses_stages(checkpoint, monkeypatch, poisoned_memory):
    always_share(monkeypatch.setattr, (shared := []).append)
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}
    with ranks_as_threads(), checkpoint.llm(max_num_batched_tokens=30, **layout) as llm:
        checkpoint.assert_matches(generate(llm, random_prompts(3, 50), max_tokens=3, prompt_logprobs=0))
    assert shared


@pytest.mark.gpu
def test_graphs_stay_near_transformers(checkpoint):
    with checkpoint.llm(device="cuda", dtype="bfloat16", max_num_batched_tokens=64) as llm:
        results = generate(llm, random_prompts(15, 40, 130), max_tokens=16, prompt_logprobs=0)
    assert all_errors(checkpoint, results).median() < 0.1


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk_pattern": "FFFSSSFS"},
        {"index_topk_pattern": "FFFFFFFF", "indexer_types": ["full"] * 3 + ["shared"] * 3 + ["full", "shared"]},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    ],
)
def test_every_spelling_of_the_shared_layers(keys):
    assert read_architecture(RawConfig(GLM5 | {"num_hidden_layers": 8} | keys)).shared_layers == {3, 4, 5, 7}


def test_the_plan_counts_a_selection_that_crosses_stages(checkpoint):
    source = ModelSource(EngineOptions(str(checkpoint.folder)))
    sent = forecast(source, Layout(pipeline=3), 8 << 30, torch.float32).exchanged_bytes
    assert sent == 2 * 4 * CONFIG["hidden_size"] + 4 * (TOP_K + 2)


def test_shared_layers_keep_no_indexer_keys(tmp_path):
    assert 78 - len(read_architecture(RawConfig(shape("glm-5.3"))).shared_layers) == 21
    source = ModelSource(EngineOptions(write_shape("glm-5.3", 4, tmp_path), load_format="dummy"))
    storages = source.build(torch.device("meta"), torch.bfloat16)[1].storages
    assert sum(each.shape[0] * each.dtype.itemsize for each in storages) == 4 * 1152 + 3 * 132
