"""Tokens that travel to their experts come back as if the experts had been at home."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.ops.moe.reference import Experts, run_experts
from latentserve.ops.weight import Weight
from latentserve.parallel.layout import Layout
from tests.support.ranks import Meetings, Threads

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


def on_every_rank(layout, work):
    meetings = Meetings()
    with ThreadPoolExecutor(layout.ranks) as pool:
        return list(pool.map(lambda rank: work(meetings.place(layout, rank), rank), range(layout.ranks)))


@settings(max_examples=40)
@given(
    counts=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    shards=st.integers(1, 2),
    favourites=st.sampled_from([CHOICES, NUMBER]),
    fixed_sizes=st.booleans(),
    chunk=st.sampled_from([4, 8192]),
)
def test_the_exchange_matches_experts_at_home(counts, shards, favourites, fixed_sizes, chunk):
    torch.manual_seed(sum(counts))
    layout = Layout(tensor=shards, data=len(counts), expert=True)
    gate_up, down = torch.randn(NUMBER, 2 * WIDTH, HIDDEN), torch.randn(NUMBER, HIDDEN, WIDTH)
    steps = [routed_tokens(counts[0] if fixed_sizes else count, favourites) for count in counts]

    def work(place, rank):
        x, ids, weights = steps[layout.position(rank).replica]
        place.experts.fixed_sizes = fixed_sizes
        own = experts_of(gate_up, down, place.experts.owned(NUMBER))
        return place.tensor.all_reduce(place.experts.run(x, ids, weights, own, None if place.tensor.rank else x))

    with mock.patch("latentserve.parallel.experts.CHUNK_ROWS", chunk):
        results = on_every_rank(layout, work)
    for rank, result in enumerate(results):
        x, ids, weights = steps[layout.position(rank).replica]
        wanted = run_experts(x, ids, weights, experts_of(gate_up, down, range(NUMBER)), x)
        torch.testing.assert_close(result, wanted, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_outside_a_graph_a_token_goes_once_to_each_owner_and_to_no_other():
    ids = torch.tensor([[0, 1, 2], [0, 4, 5], [-1, -1, -1]], dtype=torch.int32)
    own = experts_of(torch.randn(4, 2 * WIDTH, HIDDEN), torch.randn(4, HIDDEN, WIDTH), range(4))

    def work(place, rank):
        place.experts.fixed_sizes = False
        place.experts.run(torch.randn(3, HIDDEN), ids, torch.rand(3, CHOICES), own, None)

    with mock.patch.object(Threads, "all_to_all", autospec=True, side_effect=Threads.all_to_all) as calls:
        on_every_rank(Layout(data=3, expert=True), work)
    dispatches = [call.args[2] for call in calls.call_args_list if call.args[1].dtype == torch.uint8]
    assert dispatches == [[2, 1, 0]] * 3
