"""Files that are not what they seem: pointers, formats described elsewhere, and a branch that moves."""

import itertools
import json
import shutil
import time
from pathlib import Path

import pytest

from latentserve import LLM
from latentserve.checkpoint.files import pin_revisions
from latentserve.errors import ConfigError
from latentserve.frontend.inputs import ModelText, TextOptions
from latentserve.models.builtin import write_checkpoint
from latentserve.models.quantisation_dialects import read_scheme
from latentserve.models.raw_config import RawConfig
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from tests.server.harness import write_model

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_checkpoint(folder, json.loads((write_model(folder) / "config.json").read_text()))
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A hub whose main moves after every download. Its list holds the files fetched."""
    fetched, commits = [], (f"{number:040}" for number in itertools.count())

    def snapshot_download(name, revision, allow_patterns, **_):
        snapshot = tmp_path / "snapshots" / (revision if revision not in (None, "main") else next(commits))
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in {file for pattern in allow_patterns for file in folder.glob(pattern)}:
            fetched.append(Path(shutil.copy(file, snapshot)))
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return fetched


def declare(folder, quantization_config):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


@pytest.mark.parametrize(
    "name",
    [
        "chat_template.jinja",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text(LFS_POINTER)
    with pytest.raises(ConfigError, match=f"{name} is a Git LFS pointer"):
        _ = ModelText(EngineOptions(str(folder)), TextOptions()).chat, ModelSource(EngineOptions(str(folder)))


def test_all_files_come_from_one_commit(hub):
    for load in (lambda: ModelSource(EngineOptions("a/b")), lambda: LLM("a/b", device="cpu").close()):
        hub.clear()
        load()
        assert len({file.parent for file in hub}) == 1 and any(file.suffix == ".safetensors" for file in hub)
    options = pin_revisions(EngineOptions("a/b", tokenizer="a/c", speculative_config={"model": "a/d"}))
    assert {len(each) for each in (options.revision, options.tokenizer_revision, options.speculation.revision)} == {40}
    assert pin_revisions(options) == options


@pytest.mark.parametrize(
    ("declared", "name", "content", "words"),
    [
        (None, "hf_quant_config.json", {"quantization": {"quant_algo": "INT4_AWQ"}}, "hf_quant_config.json: .*AWQ"),
        (FP8, "hf_quant_config.json", {"quantization": {"quant_algo": "MIXED_PRECISION"}}, "MIXED_PRECISION"),
        (FP8, "hf_quant_config.json", {"quant_method": "fp8", "moe_quant_algo": "MXFP8"}, "MXFP8"),
        (FP8 | {"moe_quant_algo": "MXFP8"}, "other.json", {}, "moe_quant_algo is 'MXFP8'"),
        (None, "quantize_config.json", {"bits": 4, "group_size": 128}, "quantize_config.json"),
        (None, "quant_config.json", {"w_bit": 4}, "quant_config.json"),
    ],
)
def test_a_format_in_a_side_file_is_refused_before_the_download(folder, hub, declared, name, content, words):
    declare(folder, declared)
    (folder / name).write_text(json.dumps(content))
    with pytest.raises(ConfigError, match=words):
        ModelSource(EngineOptions("a/b"))
    assert hub and not any(file.suffix == ".safetensors" for file in hub)


def test_a_side_file_that_adds_no_weight_format_passes(folder):
    declare(folder, FP8)
    (folder / "quantization_config.json").write_text(json.dumps(FP8))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null}}')
    assert ModelSource(EngineOptions(str(folder))).scheme.rules


@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
def test_a_long_list_of_skipped_modules_costs_no_more_than_a_short_one(method):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}
    tensors = {"quant_method": method, "format": "int-quantized", "config_groups": {"all": group}}
    config, key = (FP8, "modules_to_not_convert") if method == "fp8" else (tensors, "ignore")

    def cpu_seconds(count):
        names = [f"model.layers.{layer}.mlp.gate" for layer in range(count)]
        scheme = read_scheme(RawConfig({"quantization_config": config | {key: names}}), None)
        assert scheme.declared("model.layers.1.mlp.gate") is None and scheme.declared("model.layers.1.mlp.gate_proj")
        began = time.thread_time()
        assert all(scheme.declared(f"model.layers.1.mlp.experts.{expert}.up_proj") for expert in range(5000))
        return time.thread_time() - began

    assert cpu_seconds(5000) < 5 * cpu_seconds(2) + 0.05
