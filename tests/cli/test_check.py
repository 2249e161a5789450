"""`latentserve check` on the CPU, where the references in bfloat16 stand in for the kernels."""

from types import SimpleNamespace

import pytest
import torch

from latentserve.cli import check
from latentserve.cli.main import main
from latentserve.models.assembly import META, assemble
from latentserve.models.source import ModelSource
from latentserve.ops.gqa.reference import gqa_attention
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.parallel.place import find_place


@pytest.fixture(autouse=True)
def _logging_left_alone(monkeypatch):
    monkeypatch.setattr("latentserve.cli.main.show_logs", lambda: None)
    monkeypatch.setattr(check, "logging", SimpleNamespace(getLogger=check.logging.Logger, WARNING=0))


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(check, "_use_all_gpus", dict)
    monkeypatch.setattr(check, "ENGINE", check.ENGINE | {"device": "cpu"})
    monkeypatch.setattr(check, "BATCHES", [(1, 40)])
    monkeypatch.setattr(check, "NEW_TOKENS", 12)


def test_without_a_gpu_nothing_passes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU, so nothing was checked"):
        main(["check"])


def test_rounding_passes(on_cpu, capsys):
    main(["check", "--only", "gqa"])
    *_, prefill, decode, _, verdict = capsys.readouterr().out.splitlines()
    assert prefill.split()[:3] == ["gqa", "prefill", "39"] and decode.split()[:3] == ["gqa", "decode", "24"]
    assert verdict.startswith("PASSED")


def test_attention_that_is_wrong_in_one_decode_step_fails(on_cpu, monkeypatch, capsys):
    attend = gqa_attention.reference

    def faulty(q, rows, batch, scale):
        out = attend(q, rows, batch, scale)
        return -out if q.dtype == torch.bfloat16 and len(q) == 2 and 45 in batch.positions else out

    monkeypatch.setattr(gqa_attention, "reference", faulty)
    with pytest.raises(SystemExit, match="FAILED: gqa"):
        main(["check", "--only", "gqa"])
    prefill, decode = capsys.readouterr().out.splitlines()[-2:]
    assert prefill.endswith("ok") and decode.endswith("FAILED")


def test_one_nan_fails():
    assert not check.report("", torch.tensor([0.0] * 1000 + [torch.nan]), check.DENSE)


@pytest.mark.parametrize(("gpus", "tensor"), [(1, 1), (3, 1), (6, 2), (8, 8), (16, 8)])
def test_every_model_splits_over_all_gpus(gpus, tensor, monkeypatch, tmp_path):
    card = SimpleNamespace(name="H100", major=9, minor=0, total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    layout = check._use_all_gpus()
    (tmp_path / "config.json").write_text("{}")
    for case in check.CASES.values():
        options = EngineOptions(str(tmp_path), load_format="dummy", hf_overrides=case.config, **case.options | layout)
        assert (options.ranks, options.tensor_parallel_size) == (gpus, tensor)
        assert assemble(ModelSource(options), META, torch.bfloat16, find_place(Layout.of(options), gpus - 1))
