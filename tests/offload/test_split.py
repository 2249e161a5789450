"""How many experts go to host memory, as start-up and `plan` work it out, and their errors."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks.shapes import shape, write_shape
from latentserve.cli.main import main
from latentserve.errors import ConfigError
from latentserve.models.assembly import META, assemble
from latentserve.models.source import ModelSource
from latentserve.ops.runtime import pinned
from latentserve.options import EngineOptions
from latentserve.parallel.place import ALONE
from latentserve.runner.startup import expert_split, start
from latentserve.runner.startup.memory import GIB

EXPERT = 3 * 2048 * 1408 * 2  # DeepSeek-V2-Lite's, of which 26 layers have 64 each


def options_of(name="deepseek-v2-lite", layers=None, **options):
    return EngineOptions(write_shape(name, layers), load_format="dummy", **options)


def sketch_of(options):
    return assemble(ModelSource(options), META, torch.bfloat16, ALONE)


@pytest.fixture(scope="module")
def sketch():
    return sketch_of(options_of())


@pytest.mark.parametrize(("gib", "away"), [(1e-9, 1), (10, 23), (1000, 64)])
def test_a_size_takes_as_many_experts_of_each_layer_as_it_holds(sketch, gib, away):
    split = expert_split.choose_split(sketch, options_of(cpu_offload_gb=gib), 0)
    assert (split.host_bytes, split.saved_bytes) == (26 * away * EXPERT, 24 * away * EXPERT)


@pytest.mark.parametrize(("short", "away"), [(0, 0), (1, 1), (24 * EXPERT + 1, 2), (2**50, 64)])
def test_auto_takes_the_fewest_that_make_room(sketch, short, away):
    split = expert_split.choose_split(sketch, options_of(cpu_offload_gb="auto"), sketch.weight_bytes - short)
    assert split.host_bytes == 26 * away * EXPERT
    assert expert_split.choose_split(sketch, options_of(cpu_offload_gb=split.option), 0) == split


def test_a_drafter_and_a_lone_layer_in_another_format_stay_on_the_card():
    mixed = shape("deepseek-v3")["quantization_config"] | {"modules_to_not_convert": ["model.layers.4.mlp"]}
    overrides = {"quantization_config": mixed}
    options = options_of(
        "deepseek-v3", 7, hf_overrides=overrides, speculative_config={"method": "mtp"}, cpu_offload_gb=9
    )
    [pool] = expert_split.choose_split(sketch_of(options), options, 0).pools
    assert pool.layers == [f"model.layers.{index}.mlp." for index in (3, 5, 6)]


def test_a_model_without_experts_offloads_nothing():
    options = options_of("smollm2-135m", cpu_offload_gb=4)
    assert not expert_split.choose_split(sketch_of(options), options, 0).pools


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "all", "4", True, None])
def test_bad_values_are_refused(value):
    with pytest.raises(ConfigError, match="cpu_offload_gb"):
        EngineOptions(cpu_offload_gb=value)


def start_on_a_card(monkeypatch, host_gib, **options):
    """On one with 20 GiB to use, up to the allocation of the weights, which raises MemoryError."""

    def only_sketch(source, device, *more):
        if device != META:
            raise MemoryError
        return assemble(source, device, *more)

    monkeypatch.setattr(start, "choose_device", lambda _: (torch.device("cuda"), torch.bfloat16, True))
    monkeypatch.setattr(start, "assemble", only_sketch)
    monkeypatch.setattr(start.memory, "usable_bytes", lambda *_: 20 * GIB)
    monkeypatch.setattr(expert_split, "host_memory", lambda _: host_gib * GIB)
    start.start_runner(options_of(**options))


@pytest.mark.parametrize("given", [0, 2])
def test_a_model_that_does_not_fit_names_a_value_that_passes(monkeypatch, given):
    with pytest.raises(ConfigError, match="does not fit") as refusal:
        start_on_a_card(monkeypatch, 64, cpu_offload_gb=given)
    named = float(re.search(r"--cpu-offload-gb ([\d.]+)", str(refusal.value))[1])
    assert 29.3 - 20 < named < 29.3 - 10
    with pytest.raises(MemoryError):
        start_on_a_card(monkeypatch, 64, cpu_offload_gb=named)


def test_too_little_host_memory_is_refused_before_loading(monkeypatch):
    with pytest.raises(ConfigError, match=r"host has too little memory.* 8\.0 GiB is available"):
        start_on_a_card(monkeypatch, 8, cpu_offload_gb="auto")


def test_a_container_limits_the_host_memory(monkeypatch, tmp_path):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "limit").write_text("1000\n")
    monkeypatch.setattr("latentserve.ops.runtime.host_memory._CGROUP_LIMITS", [tmp_path / "absent", tmp_path / "none"])
    assert expert_split.host_memory() > 1000
    monkeypatch.setattr("latentserve.ops.runtime.host_memory._CGROUP_LIMITS", [tmp_path / "limit"])
    assert expert_split.host_memory() < 1000


def test_a_limit_on_pinned_memory_is_named(monkeypatch):
    runtime = SimpleNamespace(cudaError=SimpleNamespace(success=0), cudaGetErrorString=lambda _: "out of memory")
    runtime.cudaHostRegister = lambda *_: 2
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    with pytest.raises(ConfigError, match=r"could not be pinned \(out of memory\). Lower cpu_offload_gb.*ulimit -l"):
        pinned.pin([pinned.host_bytes(4096)], runtime, torch.device("cuda"), "cpu_offload_gb")


def test_plan_names_a_value_and_shows_its_split_and_speed(capsys):
    command = ["plan", write_shape("deepseek-v2-lite"), "--gpus=1", "--gpu-memory=24"]
    main(command)
    named = re.search(r"it fits with --cpu-offload-gb (\S+)\n", capsys.readouterr().out)[1]
    outputs = []
    for value in (named, "auto"):
        main([*command, "--cpu-offload-gb", value, "--bus-speed=50"])
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] and "does not fit" not in outputs[0] and "29.3 GiB of weights" in outputs[0]
    host, decode, prompt = (float(each.replace(",", "")) for each in outputs[0].splitlines()[-1].split()[:3])
    assert decode == pytest.approx(50e9 / (host * GIB * 6 / 64), rel=0.01)
    assert prompt == pytest.approx(8192 * 50e9 / (host * GIB), rel=0.01)
