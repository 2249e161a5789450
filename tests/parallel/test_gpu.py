"""What one GPU can show: ranks that share it over Gloo, and NCCL's calls in graphs with a group of one."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed as dist

from latentserve import LLM
from latentserve.cli import check
from latentserve.engine.executor import LocalExecutor
from latentserve.engine.workers import rank
from latentserve.models import builtin
from latentserve.parallel.distributed import Processes
from latentserve.parallel.experts import ExpertRanks
from latentserve.parallel.place import ALONE, Place
from latentserve.parallel.symmetric import Trial
from tests.support.checkpoints import errors, generate, random_prompts, write_checkpoint
from tests.support.families import FAMILIES
from tests.support.ranks import DATA, EXPERT, PIPELINE, TENSOR
from tests.support.symmetric import always_win

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "max_num_batched_tokens": 64}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), FAMILIES["glm-4.7-flash"])


@pytest.fixture(scope="module")
def nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield Processes(dist.new_subgroups_by_enumeration([[0]])[0])
    dist.destroy_process_group()


def assert_close_to_transformers(checkpoint, llm):
    for result in generate(llm, random_prompts(1, 17, 130), 20, prompt_logprobs=0):
        found = errors(result, checkpoint.logprobs([*result.prompt_token_ids, *result.outputs[0].token_ids]))
        assert found.isfinite().all() and found.median() < 0.05


def test_every_collective_is_captured_and_replayed(nccl):
    def chain(x):
        return nccl.all_to_all(nccl.broadcast(nccl.gather_columns(nccl.gather_rows(nccl.all_reduce(x + 1))) * 2)) + 3

    x, graph = torch.zeros(4, 256, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    chain(x)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        out = chain(x)
    for _ in range(3):
        x.copy_(torch.randint(50, x.shape))
        graph.replay()
        assert torch.equal(out, (x + 1) * 2 + 3)


def test_an_engine_decodes_in_graphs_that_hold_its_collectives(checkpoint, nccl, monkeypatch):
    from triton import knobs

    place = Place(tensor=nccl, experts=ExpertRanks(nccl, nccl))
    monkeypatch.setattr("latentserve.engine.core.LocalExecutor", partial(LocalExecutor, place=place))
    with checkpoint.llm(**ON_GPU) as llm:
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **hook: pytest.fail(hook["repr"]))
        monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: pytest.fail("a prompt ran outside the graphs"))
        llm._core._exchanges_tokens = True  # plans then carry the token counts, as they do with several replicas
        assert_close_to_transformers(checkpoint, llm)
        monkeypatch.setattr(dist, "all_to_all_single", lambda *_, **__: pytest.fail("a step ran outside the graphs"))
        (result,) = generate(llm, [[5, 6, 7]], 20)
        assert errors(result, checkpoint.logprobs([5, 6, 7, *result.outputs[0].token_ids])).median() < 0.05


def test_a_prompt_replays_graphs_that_hold_its_all_reduces(checkpoint, nccl, monkeypatch):
    place = Place(tensor=nccl, experts=ExpertRanks(nccl, None))
    monkeypatch.setattr("latentserve.engine.core.LocalExecutor", partial(LocalExecutor, place=place))
    with checkpoint.llm(**ON_GPU) as llm:
        monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: pytest.fail("a step ran outside the graphs"))
        assert_close_to_transformers(checkpoint, llm)


def test_an_engine_replays_graphs_that_hold_the_one_shot_all_reduce(checkpoint, nccl, monkeypatch):
    from triton import knobs

    monkeypatch.setattr(Trial, "_largest_win", always_win)
    group = Processes(nccl._handle)
    group.try_symmetric_memory(ALONE.gather, can_capture=True, on_one_machine=True)
    assert group.symmetric_bytes
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: pytest.fail("a small all-reduce went to NCCL"))
    monkeypatch.setattr("latentserve.engine.core.LocalExecutor", partial(LocalExecutor, place=Place(tensor=group)))
    with checkpoint.llm(**ON_GPU) as llm:
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **hook: pytest.fail(hook["repr"]))
        assert_close_to_transformers(checkpoint, llm)


def test_two_ranks_add_over_symmetric_memory(checkpoint, monkeypatch):
    """On one card they take turns, which loses the trial, so it is rigged."""
    monkeypatch.setenv("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    spawn = rank.spawn
    monkeypatch.setattr(rank, "spawn", lambda _, *args, **popen: spawn(always_win.__module__, *args, **popen))
    with checkpoint.llm(**ON_GPU | TENSOR) as llm:
        assert llm._core.executor.spec.symmetric_bytes
        assert_close_to_transformers(checkpoint, llm)


def test_two_ranks_on_one_card_drop_symmetric_memory(checkpoint, monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    with checkpoint.llm(**ON_GPU | TENSOR) as llm:
        assert not llm._core.executor.spec.symmetric_bytes
        assert_close_to_transformers(checkpoint, llm)
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "will not use symmetric memory" in line]
    assert "overlapping devices" in line


@pytest.mark.parametrize("layout", [TENSOR, PIPELINE, DATA | EXPERT], ids=["tensor", "pipeline", "data+expert"])
def test_two_ranks(checkpoint, layout):
    """Over NCCL if there are two GPUs."""
    with checkpoint.llm(**ON_GPU | layout) as llm:
        assert_close_to_transformers(checkpoint, llm)


@pytest.mark.parametrize("name", ["mla", "compressed"])
def test_two_ranks_keep_every_token_near_float32(name, tmp_path):
    case = check.CASES[name]
    folder = builtin.write_checkpoint(tmp_path, case.config)
    with LLM(folder, **check.ENGINE | TENSOR) as llm:
        results = check.generate(llm, builtin.VOCAB, check.BATCHES, 16)
    prefill, decode = check.errors_from_float32(folder, {}, results)
    assert check.report(f"{name} prefill", prefill, case.limits) & check.report(f"{name} decode", decode, case.limits)
