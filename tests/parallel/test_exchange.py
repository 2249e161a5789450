"""Tokens that travel to their experts come back as if the experts had been at home."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.ops.batch import Batch
from latentserve.ops.moe.reference import Experts, run_experts
from latentserve.ops.weight import Weight
from latentserve.parallel.group import Group
from latentserve.parallel.layout import Layout
from latentserve.parallel.place import find_place
from tests.support.ranks import Meetings

NUMBER, HIDDEN, WIDTH, CHOICES = 12, 8, 4, 3


def experts_of(gate_up, down, owned):
    stacked = (each[owned.start : owned.stop].flatten(0, 1) for each in (gate_up, down))
    return Experts(*(Weight(each, *each.shape) for each in stacked))


def routed_tokens(count, favourites):
    """With few favourites, some ranks receive nothing. Padding is NaN, and names no expert."""
    x, weights = torch.randn(count, HIDDEN), torch.rand(count, CHOICES)
    ids = torch.rand(count, favourites).topk(CHOICES).indices.int()
    padding = torch.rand(count) < 0.2
    x[padding], weights[padding], ids[padding] = torch.nan, torch.nan, -1
    return x, ids, weights


def batch_among(peer_tokens):
    return Batch(*[None] * 11, peer_tokens=peer_tokens)


def on_every_rank(layout, work):
    meetings = Meetings()
    with ThreadPoolExecutor(layout.ranks) as pool:
        return list(pool.map(lambda rank: work(meetings.place(layout, rank), rank), range(layout.ranks)))


@settings(max_examples=40)
@given(
    counts=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    shards=st.integers(1, 2),
    favourites=st.sampled_from([CHOICES, NUMBER]),
    as_in_a_graph=st.booleans(),
    chunk=st.sampled_from([4, 8192]),
)
def test_the_exchange_matches_experts_at_home(counts, shards, favourites, as_in_a_graph, chunk):
    torch.manual_seed(sum(counts))
    layout = Layout(tensor=shards, data=len(counts), expert=True)
    gate_up, down = torch.randn(NUMBER, 2 * WIDTH, HIDDEN), torch.randn(NUMBER, HIDDEN, WIDTH)
    steps = [routed_tokens(counts[0] if as_in_a_graph else count, favourites) for count in counts]

    def work(place, rank):
        x, ids, weights = steps[layout.position(rank).replica]
        own = experts_of(gate_up, down, place.experts.owned(NUMBER))
        residual, batch = None if place.tensor.rank else x, batch_among([] if as_in_a_graph else counts)
        return place.tensor.all_reduce(place.experts.run(x, ids, weights, own, residual, batch))

    with mock.patch("latentserve.parallel.experts.CHUNK_ROWS", chunk):
        results = on_every_rank(layout, work)
    for rank, result in enumerate(results):
        x, ids, weights = steps[layout.position(rank).replica]
        wanted = run_experts(x, ids, weights, experts_of(gate_up, down, range(NUMBER)), x)
        torch.testing.assert_close(result, wanted, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize(("counts", "chunks"), [([9, 1, 1], [8, 3]), ([7, 1, 1], [6, 3]), ([1, 1, 1], [3])])
def test_the_host_reads_no_tensor_and_no_chunk_is_smaller_than_start_up_compiled_for(counts, chunks, monkeypatch):
    """Tensors on the meta device have no values, so any wait for one would raise."""
    seen = []
    monkeypatch.setattr("latentserve.parallel.experts.CHUNK_ROWS", 8)
    monkeypatch.setattr("latentserve.parallel.experts.run_experts", lambda x, *_: seen.append(len(x)) or x)
    monkeypatch.setattr(Group, "all_to_all", lambda _, x, sent, received: x.new_empty(sum(received), x.shape[1]))
    with torch.device("meta"):
        own = experts_of(torch.empty(4, 2 * WIDTH, HIDDEN), torch.empty(4, HIDDEN, WIDTH), range(4))
        x, weights = torch.empty(counts[0], HIDDEN), torch.empty(counts[0], CHOICES)
    ranks = find_place(Layout(data=3, expert=True), 0).experts
    assert ranks.run(x, weights.int(), weights, own, None, batch_among(counts)).shape == x.shape
    assert seen == chunks
