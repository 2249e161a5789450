"""The one-shot all-reduce on ordinary memory. Its ranks are processes in the interpreter, and streams on a GPU."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.support.kernels import DEVICE, DTYPE, ON_GPU, rand
from tests.support.offline import all_cards, assert_compiles
from tests.support.symmetric import in_forks, ordered_sum, plain_ranks


def random_calls(ranks, sizes):
    """Each rank's values, a residual for most, and the result."""
    calls = [(rand(ranks, size), rand(size) * 30 if index % 3 else None) for index, size in enumerate(sizes)]
    return [(parts, residual, ordered_sum(parts, residual)) for parts, residual in calls]


def load_kernels(ranks, capacity):
    """Loading one may wait for the device, where a kernel of this same process would be waiting for it."""
    alone = plain_ranks(ranks, capacity, DTYPE, DEVICE)
    alone[0].patience = 0
    alone[0](alone[0](rand(16)), rand(16))
    assert alone[0].gave_up()


@pytest.mark.skipif(ON_GPU, reason="needs the interpreter")
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_that_drift_apart_get_the_same_bits(ranks, monkeypatch):
    monkeypatch.setattr("latentserve.ops.all_reduce.kernels.PROGRAMS", 2)
    ends = plain_ranks(ranks, 5120, DTYPE, DEVICE)
    calls = random_calls(ranks, [16, 5120, 1040, 1024, 16, 3088, 48, 2048][: 32 // ranks])

    def run(rank):
        pauses = random.Random(rank)
        for parts, residual, expected in calls:
            time.sleep(pauses.choice([0, 0, 0.03]))
            assert torch.equal(ends[rank](parts[rank].clone(), residual), expected)
        assert not ends[rank].gave_up()

    in_forks(ranks, run)


def test_a_peer_that_is_a_call_ahead_overwrites_nothing():
    """The first rank is made to read call 1 only after the second has sent call 2."""
    first, second = plain_ranks(2, 2048, DTYPE, DEVICE)
    first.patience = second.patience = 20
    (one, _, expected), (two, _, _) = random_calls(2, [2048, 2048])
    first(one[0].clone())  # sends, and gives up
    first._calls.zero_()
    assert torch.equal(second(one[1].clone()), expected)
    second(two[1].clone())
    assert torch.equal(first(one[0].clone()), expected)


def test_a_rank_that_gives_up_returns_nan_and_sends_no_more():
    early, late = plain_ranks(2, 2048, DTYPE, DEVICE)
    if not ON_GPU:  # where the trial's own limit would take minutes
        early.patience = late.patience = 20
    calls = random_calls(2, [2048] * 3)
    assert all(early(parts[0].clone()).isnan().all() for parts, _, _ in calls) and early.gave_up()
    assert torch.equal(late(calls[0][0][1].clone()), calls[0][2]) and not late.gave_up()
    assert late(calls[1][0][1].clone()).isnan().all() and late.gave_up()


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 5, 8])
def test_streams_get_the_same_bits(ranks):
    load_kernels(ranks, 2**19)
    ends, streams = plain_ranks(ranks, 2**19, DTYPE, DEVICE), [torch.cuda.Stream() for _ in range(ranks)]
    for parts, residual, expected in random_calls(ranks, [7168, 2**19, 16, 73 * 7168, 65552, 7168 * 8, 1040] * 2):
        torch.cuda.synchronize()
        for end, stream, x in zip(ends, streams, parts, strict=True):
            with torch.cuda.stream(stream):
                end(x, residual)
        torch.cuda.synchronize()
        assert not any(end.gave_up() for end in ends)
        assert all(torch.equal(x, expected) for x in parts)


@pytest.mark.gpu
def test_graphs_that_drift_apart_get_the_same_bits():
    load_kernels(2, 2**19)
    ends, pauses = plain_ranks(2, 2**19, DTYPE, DEVICE), random.Random(0)
    calls = random_calls(2, pauses.choices([16, 7168, 8 * 7168, 2**19], k=61))  # odd, so replays swap the halves
    graphs, streams = [torch.cuda.CUDAGraph() for _ in ends], [torch.cuda.Stream() for _ in ends]
    results = [[], []]
    for rank, graph in enumerate(graphs):
        with torch.cuda.graph(graph):
            for parts, residual, _ in calls:
                torch.cuda._sleep(pauses.choice([1, 1, 50_000]))
                results[rank].append(ends[rank](parts[rank] * 1, residual))
    for _ in range(20):
        for parts, _, _ in calls:
            parts.normal_()
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert not any(end.gave_up() for end in ends)
        for (parts, residual, _), *found in zip(calls, *results, strict=True):
            assert all(torch.equal(each, ordered_sum(parts, residual)) for each in found)


@pytest.mark.gpu
def test_while_serving_a_lost_peer_ends_the_process():
    program = """
import torch
from tests.support.symmetric import plain_ranks
end, _ = plain_ranks(2, 1024, torch.bfloat16, "cuda")
end.serve()
end.patience = 1000
end(torch.zeros(1024, dtype=torch.bfloat16, device="cuda"))
print("launched", flush=True)
torch.cuda.synchronize()
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode and "launched" in run.stdout and "CUDA error" in run.stderr


def every_size_of_group():
    from latentserve.ops.all_reduce.kernels import OneShot, buffer_bytes

    for ranks in (1, 5, 8):
        buffer = torch.empty(buffer_bytes(ranks, 2**19, torch.bfloat16), dtype=torch.uint8)
        end, x = OneShot(buffer, [0] * ranks, 1, 2**19, torch.bfloat16), torch.empty(3, 7168, dtype=torch.bfloat16)
        end(end(x), x)


def test_it_compiles_for_hopper():
    assert_compiles(every_size_of_group, 90)


@pytest.mark.slow
@all_cards
def test_it_compiles(capability):
    assert_compiles(every_size_of_group, capability)
