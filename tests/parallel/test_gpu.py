"""What one GPU can show: ranks that share it over Gloo, and NCCL's calls in graphs with a group of one."""

from functools import partial

import pytest
import torch
from torch import distributed as dist

from latentserve import LLM
from latentserve.cli import check
from latentserve.engine.executor import LocalExecutor
from latentserve.models import builtin
from latentserve.parallel.distributed import Processes
from latentserve.parallel.experts import ExpertRanks
from latentserve.parallel.place import Place
from tests.support.checkpoints import errors, generate, random_prompts, write_checkpoint
from tests.support.families import FAMILIES
from tests.support.ranks import DATA, EXPERT, PIPELINE, TENSOR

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
