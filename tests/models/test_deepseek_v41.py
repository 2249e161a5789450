import math
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.shapes import write_shape
from latentserve.cache.storage import CacheLayout
from latentserve.cache.tensors import Cache
from latentserve.cli.main import main
from latentserve.errors import ConfigError
from latentserve.models.costs import Ceilings, count_costs
from latentserve.models.decoder import Decoder
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import read_architecture
from latentserve.models.source import ModelSource
from latentserve.ops.runtime.dispatch import use_kernels
from latentserve.options import EngineOptions
from latentserve.protocol.step import Capacity
from tests.support.batches import as_pieces_see, make_batch
from tests.support.checkpoints import errors, generate, random_prompts
from tests.support.offline import assert_compiles, every_card, warm_up_model
from tests.support.pressure import errors_under_pressure
from tests.support.ranks import DATA, EXPERT, TENSOR, ranks_as_threads
from tests.support.shares import always_share
from tests.support.v41_files import CONFIG, LAYERS, PUBLISHED, V41Checkpoint, write_tokenizer, write_v41

PAGE, CPU = 256, torch.device("cpu")
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_v41(tmp_path_factory.mktemp("v41"))


@pytest.fixture
def as_in_piecewise_graphs(monkeypatch):
    """Outside its gaps a step knows only the graph's inputs, and what a gap is lent is overwritten after it."""
    forward = Decoder.forward

    def blindly(decoder, batch, cache):
        def leave_gap(work, rows):
            lent = [each.clone() for each in rows]
            work(batch, *lent)
            for each, copy in zip(rows, lent, strict=True):
                each.copy_(copy)
                copy.fill_(99)

        return forward(decoder, as_pieces_see(batch, leave_gap), cache)

    monkeypatch.setattr(Decoder, "forward", blindly)


@pytest.mark.parametrize(("chunk", "overlap"), [(512, False), (19, True)])
def test_matches_the_oracle_however_it_is_chunked(checkpoint, chunk, overlap, poisoned_memory):
    llm = checkpoint.llm(max_num_batched_tokens=chunk, async_scheduling=overlap)
    checkpoint.assert_matches(generate(llm, random_prompts(1, 6, 22, 75), prompt_logprobs=0))


@pytest.mark.parametrize("host_tier", [{}, {"kv_offloading_size": 0.01}], ids=["device", "host"])
def test_a_prefix_hit_restores_the_window_and_the_latest_tokens(checkpoint, host_tier, poisoned_memory):
    llm = checkpoint.llm(max_num_seqs=1, num_gpu_blocks_override=2 if host_tier else 8, **host_tier)
    first, other = random_prompts(PAGE + 9, PAGE + 1)
    results = generate(llm, [first, other, [*first[:PAGE], 5]], max_tokens=3)
    assert [result.num_cached_tokens for result in results] == [0, 0, PAGE]
    checkpoint.assert_matches(results)


def test_preemption(checkpoint, poisoned_memory):
    llm = checkpoint.llm(num_gpu_blocks_override=2)
    checkpoint.assert_matches(generate(llm, random_prompts(255, 253), max_tokens=5))
    assert llm._core.stats().preemptions > 0


def test_rejected_drafts_leave_no_trace(checkpoint, poisoned_memory):
    llm = checkpoint.llm(speculative_config=NGRAM | {"back_off": False}, async_scheduling=True)
    checkpoint.assert_matches(generate(llm, [list(range(256))], max_tokens=12))
    assert llm._core.stats().draft_tokens > 6


@pytest.mark.slow
def test_the_kernels_together(checkpoint, poisoned_memory):
    """A decode step past all the limits of selection. On a GPU, the engine's tests below do this."""
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")
    (tokens,) = random_prompts(42)
    decoder, builder = ModelSource(EngineOptions(str(checkpoint.folder))).build(CPU, torch.float32)
    builder.loader.fill(0)
    cache = Cache(CacheLayout(tuple(builder.storages), PAGE), Capacity(PAGE, 1, 1), CPU)
    for start, end in ((0, 41), (41, 42)):
        batch = make_batch([(start, end - start)], CPU, page_size=PAGE)
        with use_kernels(start > 0):
            hidden = decoder.forward(replace(batch, token_ids=torch.tensor(tokens[start:end]).int()), cache)
            found = decoder.logits(hidden).log_softmax(-1)
    assert (found - checkpoint.logprobs(tokens)[41:]).abs().max() < 1e-3


def test_an_fp8_cache_stays_close(checkpoint, poisoned_memory):
    (result,) = generate(checkpoint.llm(kv_cache_dtype="fp8"), random_prompts(60), max_tokens=2, prompt_logprobs=0)
    assert (
        1e-4
        < errors(result, checkpoint.logprobs([*result.prompt_token_ids, *result.outputs[0].token_ids])).median()
        < 0.1
    )


@pytest.mark.parametrize("layout", [TENSOR, {"pipeline_parallel_size": 6}, DATA | EXPERT], ids=str)
def test_layouts(checkpoint, layout, as_in_piecewise_graphs):
    """With a stage for each layer, everything that layers share crosses from one stage to another."""
    with ranks_as_threads(), checkpoint.llm(max_num_batched_tokens=30, **layout) as llm:
        checkpoint.assert_matches(generate(llm, random_prompts(3, 50), max_tokens=3, prompt_logprobs=0))


def test_ranks_select_and_nominate_in_shares(checkpoint, monkeypatch, as_in_piecewise_graphs):
    always_share(monkeypatch.setattr, (shared := []).append)
    with ranks_as_threads(), checkpoint.llm(max_num_batched_tokens=30, **TENSOR) as llm:
        checkpoint.assert_matches(generate(llm, random_prompts(3, 70), max_tokens=3, prompt_logprobs=0))
    assert shared


def test_tables_that_memory_cannot_hold_are_read_from_the_disk(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr("latentserve.checkpoint.tables.host_memory", lambda: 1000)
    checkpoint.assert_matches(generate(checkpoint.llm(), random_prompts(30), max_tokens=2))
    assert "read from the disk" in caplog.text


def test_dummy_weights_need_no_tokenizer_and_no_room_for_the_tables(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("latentserve.checkpoint.tables.DUMMY_ROWS", 1000)
    shutil.copy(checkpoint.folder / "config.json", tmp_path)
    llm = V41Checkpoint(tmp_path, None).llm(load_format="dummy", hf_overrides={"engram_vocab_size": 2 * 10**9})
    (result,) = generate(llm, random_prompts(20), max_tokens=2)
    assert -20 < result.outputs[0].cumulative_logprob < 0


def test_another_tokenizer_or_none_is_refused(checkpoint, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(checkpoint.folder / name, tmp_path)
    with pytest.raises(ConfigError, match=r"tokenizer\.json is missing"):
        V41Checkpoint(tmp_path, None).llm()
    write_tokenizer(tmp_path, 200)
    with pytest.raises(ConfigError, match="100 classes, but engram_compressed_vocab_size"):
        V41Checkpoint(tmp_path, None).llm()


def test_mtp_is_refused(checkpoint):
    with pytest.raises(ConfigError, match="multi-token prediction layer"):
        checkpoint.llm(speculative_config={"method": "mtp"})


@pytest.mark.parametrize(
    "change",
    [
        {"compress_ratios": [0, 4, 4, 1, 1, 1]},
        {"kv_source_layer_ids": [1]},
        {"kv_source_layer_ids": [3]},
        {"kv_source_layer_ids": "all"},
        {"index_source_layer_ids": [1, 5]},
        {"index_source_layer_ids": [0, 1, 3]},
        {"candidate_source_layer_id": 1},
        {"candidate_source_layer_id": 4},
        {"candidate_block_size": 7},
        {"candidate_topk_blocks": 10**4},
        {"engram_num_embeddings": [600, 600]},
        {"engram_layer_ids": [1, 1]},
        {"engram_head_dim": 48},
        {"num_hash_layers": 1},
    ],
    ids=str,
)
def test_variants_are_refused_by_name(change):
    with pytest.raises(ConfigError, match=next(iter(change))):
        read_architecture(RawConfig(CONFIG | change))


def test_the_floor_counts_shared_entries_for_every_reader_and_candidates_once_they_limit(tmp_path):
    source = ModelSource(EngineOptions(write_shape("deepseek-v4.1-flash", folder=tmp_path), load_format="dummy"))
    source.architecture = replace(source.architecture, moe=replace(source.architecture.moe, routed=8))
    costs = count_costs(*source.build(torch.device("meta"), torch.bfloat16))

    def cache_bytes(context):
        read = [costs.step_seconds(Ceilings(1, math.inf, math.inf), 1, each - 1, 1) for each in (context, 1)]
        return read[0] - read[1] + (40 + 20) * 1024  # the first token reads its window, and its entry at ratio 1

    attended = (40 * 128 + 38 * 512) * 1024
    assert cache_bytes(100_000) == pytest.approx(attended + (3 * 50_000 + 100_000 + 4 * 16384) * 132)


def test_plan_gives_the_host_memory(tmp_path, capsys):
    folder = write_shape("deepseek-v4.1-flash", layers=15, folder=tmp_path)
    main(["plan", folder, "--gpus", "1", "--gpu-memory", "80", "--hf-overrides", '{"n_routed_experts": 8}'])
    assert f"tables take {(384006168 + 384016682) * 264 / 2**30:.1f} GiB of host memory" in capsys.readouterr().out


def rank_config(ranks):
    split = ("num_attention_heads", "o_groups", "moe_intermediate_size", "engram_n_heads")
    return PUBLISHED | LAYERS | {key: PUBLISHED[key] // ranks for key in split}


def rank_of(ranks, kv_cache_dtype="auto"):
    with mock.patch("latentserve.layers.engram.Engram._fetch"):  # no ids come back from the meta device
        warm_up_model(rank_config(ranks), kv_cache_dtype=kv_cache_dtype)


@pytest.mark.slow
@every_card
def test_every_kernel_of_a_rank_compiles(capability):
    assert_compiles(rank_of, capability, 4)


@pytest.fixture(scope="module")
def wide_checkpoint(tmp_path_factory):
    """Rounding swaps selected entries, which matters less among many."""
    few = ("vocab_size", "n_routed_experts", "num_experts_per_tok", "engram_vocab_size", "engram_compressed_vocab_size")
    config = rank_config(4) | {key: CONFIG[key] for key in (*few, "expert_dtype")}
    return write_v41(tmp_path_factory.mktemp("wide"), config | {"index_topk": 128, "candidate_topk_blocks": 24})


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"kv_cache_dtype": "fp8", "speculative_config": NGRAM}], ids=["plain", "fp8"])
def test_graphs_preemption_and_prefix_hits_on_unwritten_memory(wide_checkpoint, options, monkeypatch):
    """At the widths of a rank of four."""
    for found in errors_under_pressure(wide_checkpoint, options, monkeypatch):
        print(f"median error {found.median():.4f}, in the output {found[-60:].median():.4f}")
        assert found.isfinite().all() and found.median() < 0.05 and found[-60:].median() < 0.05
