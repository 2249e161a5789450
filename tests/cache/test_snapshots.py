"""Snapshots that are taken within a step, for each kind of slot."""

import pytest

from latentserve import SamplingParams
from tests.support.checkpoints import random_prompts
from tests.support.tiny import assert_same, run, tiny_llm

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
pytestmark = [
    pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]),
    pytest.mark.parametrize(("kind", "page"), [("delta", 64), ("compressed", 256)]),
    pytest.mark.usefixtures("poisoned_memory"),
]


def recorded_plans(llm, monkeypatch):
    plans, forward = [], llm._core.executor.forward
    monkeypatch.setattr(llm._core.executor, "forward", lambda plan: plans.append(plan) or forward(plan))
    return plans


def assert_hits_match(llm, kind, device, prompts, cached):
    results = run(llm, prompts, GREEDY)
    assert [result.num_cached_tokens for result in results] == cached
    with tiny_llm(kind, device=device, enable_prefix_caching=False) as uncached:
        assert_same(results, run(uncached, prompts, GREEDY), 2e-5 if device == "cpu" else 0.05)


def test_prompts_take_one_step_and_leave_their_snapshots(monkeypatch, kind, page, device):
    prompts = random_prompts(page + 1, 3, 2 * page, 40)
    with tiny_llm(kind, device=device, max_num_batched_tokens=1024, snapshot_memory_gb=0.01) as llm:
        plans = recorded_plans(llm, monkeypatch)
        assert_hits_match(llm, kind, device, prompts, [0] * 4)
        assert [work.samples for work in plans[0].work] == [True] * 4
        assert_hits_match(llm, kind, device, prompts, [page, 0, page, 0])


def test_a_snapshot_just_after_a_chunks_start_keeps_the_earlier_rows(monkeypatch, kind, page, device):
    prompts = random_prompts(page + 20)
    with tiny_llm(kind, device=device, max_num_batched_tokens=page - 1) as llm:
        plans = recorded_plans(llm, monkeypatch)
        run(llm, prompts, GREEDY)
        assert (plans[1].work[0].start, plans[1].orders.cuts[0].length) == (page - 1, page)
        assert_hits_match(llm, kind, device, prompts, [page])
