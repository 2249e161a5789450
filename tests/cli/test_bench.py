"""The floors, against sums written out from the published configs, and the command that prints them."""

import math

import pytest
import torch

from benchmarks.shapes import write_shape
from latentserve.cli import bench
from latentserve.cli.main import main
from latentserve.models.costs import Ceilings, count_costs
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from tests.support.tiny import tiny_folder

# On these devices a second is one byte, one bfloat16 operation or one in FP8, and all else is free.
BYTES, BF16, FP8 = (Ceilings(*(1 if rate == slow else math.inf for rate in range(3))) for slow in range(3))


def costs_of(name, layers):
    source = ModelSource(EngineOptions(write_shape(name, layers), load_format="dummy"))
    return count_costs(*source.build(torch.device("meta"), torch.bfloat16))


def for_context(costs, device, cached):
    return costs.step_seconds(device, 1, cached, 1) - costs.step_seconds(device, 1, 0, 1)


def test_sparse_attention_reads_its_selection_and_every_index_key():
    costs = costs_of("deepseek-v3.2", 1)
    assert for_context(costs, BYTES, 1000) == pytest.approx(1000 * 1152)
    assert for_context(costs, BYTES, 9999) == pytest.approx(2047 * 1152 + 10000 * 132)
    assert for_context(costs, BF16, 9999) == 2 * 128 * (2048 * (576 + 512) - (192 + 128))
    assert for_context(costs, FP8, 9999) == 10000 * 2 * 64 * 128


def test_compressed_attention_reads_its_window_and_its_entries():
    costs = costs_of("deepseek-v4-flash", 4)  # two layers with only the window, and one of each ratio
    rows = 4 * 127 + 512 + 12800 // 128
    assert for_context(costs, BYTES, 12799) == pytest.approx(rows * 1024 + 12800 // 4 * 132)
    assert for_context(costs, BF16, 12799) == rows * 4 * 64 * 512


def test_experts_at_half_width_with_their_projections():
    costs = costs_of("kimi-k3", 2)
    kda = 7168 * (5 * 12288 + 128 + 96) + 12288 * 128
    plain, routed = 2 * kda + 7168 * (3 * 33792 + 896 + 2 * 3584 + 3 * 6144), 16 * 3 * 3584 * 3072
    state = 2 * 2 * 96 * (128 * 128 + 1) * 4
    assert costs.step_seconds(BF16, 1, 0, 1) == pytest.approx(2 * (plain + routed))
    assert costs.step_seconds(BYTES, 1, 0, 1) == pytest.approx(2 * (plain + 163840 * 7168) + routed * 17 / 32 + state)


def test_only_gemms_with_quantised_inputs_take_the_fp8_rate():
    assert costs_of("deepseek-v2-lite", 2).step_seconds(FP8, 1, 0, 100) == 0
    costs = costs_of("deepseek-v3", 4)
    attention = 7168 * (1536 + 576 + 128 * 128) + 128 * (1536 * 192 + 512 * 256)
    weights = 4 * attention + 3 * 7168 * (3 * 18432 + 9 * 2048)
    assert costs.step_seconds(FP8, 2, 0, 50) == pytest.approx(100 * 2 * weights)


def test_the_command_times_each_kind_of_workload(monkeypatch, capsys):
    small = {name: each._replace(prompt=20, new=min(each.new, 4)) for name, each in bench.WORKLOADS.items()}
    small |= {name: small[name]._replace(requests=2, history=64) for name in ("agent-turn", "agents-8")}
    small["prefill-32k"] = bench.WORKLOADS["prefill-32k"]
    monkeypatch.setattr(bench, "WORKLOADS", small)
    monkeypatch.setattr("latentserve.runner.startup.ceilings.measure_ceilings", lambda *_: Ceilings(1e9, 1e9, 1e9))
    flags = ["--load-format=dummy", "--device=cpu", "--max-model-len=128", "--num-gpu-blocks-override=8", "--repeats=1"]
    main(["bench", tiny_folder("sparse"), *flags, "--only", "sampled-1", "agent-turn", "agents-8", "prefill-32k"])
    *timed, skipped = capsys.readouterr().out.splitlines()[2:]
    assert [line.split()[3] for line in timed] == ["ms", "ms", "tokens/s"] and all("%" in line for line in timed)
    assert "needs a max_model_len of 32769" in skipped
