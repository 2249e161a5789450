"""Ranks that each select for a share of the prefill tokens end with the selection of one rank, bit for bit."""

import os
import random
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from latentserve import LLM
from latentserve.cli import check
from latentserve.engine.workers import rank
from latentserve.layers.selection_shares import plan_shares
from latentserve.models import builtin
from latentserve.ops.batch import SCRATCH_BYTES, Span
from latentserve.runner.startup import warmup
from latentserve.runner.startup.start import _Startup
from tests.parallel.test_layouts import assert_like_one_device, expected, replay_piecewise
from tests.support.ranks import PIPELINE, TENSOR
from tests.support.shares import CHECKED, always_share

V32 = {"query_values": 64 * 128, "k": 2048, "ratio": 1, "width": 2048}


@pytest.fixture
def shared(monkeypatch):
    """The batches whose selection was made in shares."""
    always_share(monkeypatch.setattr, (batches := []).append)
    return batches


@pytest.mark.parametrize(
    ("start", "length", "pays"),
    [
        (24000, 8192, True),
        (24000, 300, True),
        (24000, 17, False),
        (0, 2048, False),
        (0, 8192, False),
        (3000, 300, False),
    ],
)
def test_only_long_contexts_are_worth_an_exchange(start, length, pays):
    assert bool(plan_shares([Span(0, start, length, 0)], 8, **V32)) == pays


def test_shares_cover_the_prefill_tokens_at_about_one_cost():
    rng, split = random.Random(0), 0
    for _ in range(200):
        ranks, spans, visible = rng.choice([2, 3, 8, 16]), [], [0] * rng.randrange(5)
        for slot in range(rng.randint(1, 4)):
            spans.append(
                span := Span(slot, rng.randrange(10 ** rng.randint(3, 6)), rng.randint(17, 3000), len(visible))
            )
            visible += range(span.start + 1, span.end + 1)
        if shares := plan_shares(spans, ranks, **V32):
            split += 1
            assert (len(shares), shares[0].start, shares[-1].stop) == (ranks, spans[0].row, len(visible))
            assert all(left.start <= left.stop == right.start for left, right in pairwise(shares))
            assert ranks * max(len(visible[share]) for share in shares) * 4 * 2048 <= SCRATCH_BYTES
            costs = [(count if count > 2048 else 0) + 3333 for count in visible]  # exchanging a list, in entries
            totals = [sum(costs[share]) for share in shares]
            assert max(totals) - min(totals) <= 2 * max(costs) + len(costs)
    assert 50 < split < 200


@pytest.mark.parametrize("kind", ["sparse", "pooled", "depth", "compressed"])
def test_every_indexer_selects_in_shares_beside_decodes_and_across_stages(kind, shared):
    assert_like_one_device(kind, **TENSOR | PIPELINE)
    assert any(batch.num_decode_tokens for batch in shared)


def test_shares_in_the_gaps_of_piecewise_graphs_with_masks_and_a_drafter(shared, monkeypatch):
    def new_runner(startup, capacity, length):
        trial, runner = real(startup, capacity, 128), real(startup, capacity, length)
        warmup.warm_up(trial, warmup.heaviest(trial, 100))
        assert not shared, "the warm-up must reach the kernels of a whole step"
        runner.piecewise_graphs[128] = SimpleNamespace(replay=partial(replay_piecewise, runner, 128, replayed))
        return runner

    expected("sparse")  # before anything is patched
    real, replayed = _Startup._new_runner, []
    monkeypatch.setattr(_Startup, "_new_runner", new_runner)
    monkeypatch.setattr("latentserve.layers.sparse_attention.SparseMLA._masks", lambda _, span: span.length > 50)
    assert_like_one_device("sparse", speculative_config={"method": "mtp", "num_speculative_tokens": 2}, **TENSOR)
    assert replayed and any(batch.selection_mask is not None for batch in shared)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sparse", "compressed"])
def test_two_ranks_on_the_kernels(name, tmp_path, monkeypatch, capfd):
    """Over NCCL if there are two GPUs. The ranks compare their selections, and refuse to compile."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    spawn, case = rank.spawn, check.CASES[name]
    monkeypatch.setattr(rank, "spawn", lambda _, *args, **popen: spawn(always_share.__module__, *args, **popen))
    folder = builtin.write_checkpoint(tmp_path, case.config)
    with LLM(folder, **check.ENGINE | TENSOR) as llm:
        results = check.generate(llm, builtin.VOCAB, check.BATCHES, 16)
    assert CHECKED in capfd.readouterr().err
    prefill, decode = check.errors_from_float32(folder, {}, results)
    assert check.report(f"{name} prefill", prefill, case.limits) & check.report(f"{name} decode", decode, case.limits)
