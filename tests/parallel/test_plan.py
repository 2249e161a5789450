"""Which layouts divide a model and fit, found without starting a rank."""

import re
from unittest import mock

import pytest
import torch

from benchmarks.shapes import write_shape
from latentserve import LLM, SamplingParams
from latentserve.cli.main import main
from latentserve.errors import ConfigError
from latentserve.models.assembly import assemble
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout, layouts_of
from latentserve.parallel.place import Stage, find_place
from latentserve.protocol.step import Capacity
from latentserve.runner.startup.memory import GIB, common_capacity
from latentserve.runner.startup.planner import forecast
from tests.support.ranks import DATA, EXPERT, PIPELINE, TENSOR, Threads, small_llm, stored_model, threaded_llm


@pytest.fixture(autouse=True)
def _no_rank_starts(monkeypatch):
    monkeypatch.setattr("latentserve.engine.workers.cluster.start_rank", lambda *_: pytest.fail("ranks were started"))


def test_every_rank_has_its_own_position_and_every_layer_one_stage():
    for layout in layouts_of(12):
        assert [layout.rank(*layout.position(rank)) for rank in range(layout.ranks)] == list(range(12))
    for count in range(1, 17):
        stages = [Stage(index, count).layers(61) for index in range(count)]
        assert [layer for stage in stages for layer in stage] == list(range(61))
        assert len(stages[0]) - len(stages[-1]) <= 1


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("latent", {"tensor_parallel_size": 4}, "2 attention heads .* 4 ranks.*--tensor-parallel-size 2 --data-par"),
        ("latent", {"pipeline_parallel_size": 3}, "2 layers .* 3 stages.*use one of: --data-parallel-size 3\\."),
        ("latent", {"data_parallel_size": 3} | EXPERT, "4 routed experts .* 3 ranks"),
        ("grouped", TENSOR | EXPERT, "no experts"),
        ("grouped", TENSOR | {"speculative_config": {"method": "mtp"}}, "no multi-token .* instead\\.$"),
        ("grouped", TENSOR | {"hf_overrides": {"num_hidden_layers": 1}}, "which this model does not use"),
        ("latent", DATA | EXPERT | {"hf_overrides": {"num_nextn_predict_layers": 0}}, "which this model does not use"),
        ("grouped", TENSOR | {"nnodes": 3}, "spread evenly"),
        ("grouped", {"nnodes": 2}, "spread evenly"),
        ("grouped", TENSOR | {"nnodes": 2, "master_port": 65536}, "up to 65535"),
        ("grouped", {"node_rank": 1}, "below nnodes"),
        ("grouped", TENSOR | {"nnodes": 2, "node_rank": 1}, "latentserve serve"),
        ("grouped", PIPELINE | {"async_scheduling": True}, "async_scheduling"),
    ],
)
def test_refusals(kind, options, message):
    with pytest.raises(ConfigError, match=message):
        small_llm(kind, **options)


def test_a_split_inside_a_scale_block_is_refused_before_the_weights_are_looked_for():
    """10,944 channels give four ranks 2,736 each, and eight ranks 1,368, which FP8 blocks cannot be cut to."""
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    with pytest.raises(ConfigError, match="use one of: --tensor-parallel-size 4 --data-parallel-size 2"):
        LLM(write_shape("deepseek-v2-lite", 2), hf_overrides=fp8, skip_tokenizer_init=True, tensor_parallel_size=8)


def test_a_model_that_does_not_fit_points_to_plan(monkeypatch):
    monkeypatch.setattr("latentserve.runner.startup.memory.usable_bytes", lambda *_: 1000)
    with pytest.raises(ConfigError, match=r"does not fit.*latentserve plan"):
        small_llm("latent")


def test_a_rank_reads_only_its_slices():
    source, layout = ModelSource(EngineOptions(stored_model("latent"))), Layout(2, 2, 2, expert=True)
    model = assemble(source, torch.device("cpu"), torch.float32, find_place(layout, layout.rank(1, 1, 0)))
    with mock.patch("latentserve.checkpoint.loader.stream") as stream:
        model.fill(0)
    read = {copy.source.key: copy.size / (4 * torch.Size(copy.source.shape).numel()) for copy in stream.call_args[0][0]}
    assert not any("layers.0" in name or "embed" in name for name in read)
    assert {re.search(r"\.experts\.(\d+)", name)[1] for name in read if ".experts." in name} == {"2"}
    assert read["model.layers.1.mlp.experts.2.down_proj.weight"] == 1
    assert read["model.layers.1.self_attn.o_proj.weight"] == read["lm_head.weight"] == 0.5
    assert len(model.cache.storages) == 1


def test_ranks_agree_on_what_all_have_room_for():
    plain, stateful = Capacity(64, pages=10, slots=256), Capacity(64, 999, 8, snapshots=5, has_slot_state=True)
    assert common_capacity([plain, stateful]) == Capacity(64, 10, 8, 5, True)


@pytest.mark.parametrize("options", [TENSOR, PIPELINE, TENSOR | DATA | EXPERT])
@pytest.mark.parametrize("kind", ["compressed", "depth"])
def test_the_forecast_counts_the_weights_that_load_and_the_bytes_that_are_sent(kind, options, monkeypatch):
    sent = []

    def counting(name, share):
        def call(group, x, *counts):
            sent.append(x.nbytes * share(group))
            return real(group, x, *counts)

        real = getattr(Threads, name)
        monkeypatch.setattr(Threads, name, call)

    counting("all_reduce", lambda group: 2 * (group.size - 1) / group.size)
    counting("gather_columns", lambda group: group.size - 1)
    counting("broadcast", lambda group: group.rank == 0)
    counting("all_to_all", lambda group: (group.size - 1) / group.size)
    engine = EngineOptions(stored_model(kind), **options)
    layout = Layout.of(engine)
    with threaded_llm(kind, **options) as llm:
        llm.generate([[1]] * layout.data, SamplingParams(max_tokens=1), use_tqdm=False)
        loaded = llm._core.info.weight_bytes
    expected = forecast(ModelSource(engine), layout, 80 * GIB, torch.float32)
    assert expected.exchanged_bytes == pytest.approx(sum(sent) / layout.data, rel=0.02)
    assert loaded / layout.ranks <= expected.weight_bytes < loaded
    assert layout.pipeline > 1 or expected.weight_bytes * layout.ranks == loaded


def test_the_command_needs_only_a_config(capsys):
    main(["plan", write_shape("deepseek-v2-lite"), "--gpus", "3", "--gpu-memory", "24"])
    output = capsys.readouterr().out
    weights, tokens, in_all, _ = re.search(r"(\S+) +(\S+) +(\S+) +(\S+) +--pipeline-parallel-size 3\n", output).groups()
    cache_gib = int(tokens.replace(",", "")) * 9 * 576 * 2 / GIB
    assert "29.3 GiB of weights" in output and tokens == in_all
    assert 24 * 0.9 - 3 < float(weights) + cache_gib < 24 * 0.9 - 1.5
    assert re.search(r"29\.26 +does not fit +0 +--data-parallel-size 3\n", output)
    assert re.search(r"16 attention heads .*\n  --tensor-parallel-size 3\n", output)


@pytest.mark.parametrize("flags", [["--gpus=0"], ["--gpu-memory=nan"], ["-tp", "2"], ["--max-model-len=999999999"]])
def test_the_command_refuses_bad_flags(flags):
    with pytest.raises(SystemExit, match="latentserve: error"):
        main(["plan", stored_model("grouped"), "--gpus=2", "--gpu-memory=24", *flags])
