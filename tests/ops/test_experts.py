from dataclasses import replace

import pytest
import torch

from latentserve.ops.moe.reference import Experts, Routing, route, run_experts
from tests.support.kernels import DEVICE, ON_GPU, assert_close, padded, rand, random_weight

pytestmark = pytest.mark.usefixtures("poisoned_memory")
BOTH = pytest.mark.parametrize("version", [route.reference, route.kernel], ids=["reference", "kernel"])


def slots(tokens):
    return torch.zeros(tokens, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (64, Routing(6, "softmax", False, 1.0)),
        (60, Routing(6, "softmax", False, 16.0, 6, 3)),
        (256, Routing(8, "sigmoid", True, 2.5, 8, 4, 2)),
        (384, Routing(8, "sigmoid", True, 2.827, 1, 1, 2)),
        (896, Routing(16, "sigmoid", True, 1.0, 1, 1, 2)),
        (24, Routing(3, "sqrtsoftplus", True, 1.5)),
    ],
)
def test_route(experts, routing):
    logits, token_slots = padded(3 * rand(6, experts, dtype=torch.float32)), slots(6)
    token_slots[-1] = -1
    bias = None if routing.scoring == "softmax" else 0.3 * rand(experts, dtype=torch.float32) - 1
    ids, weights = route.kernel(logits, routing, token_slots, bias=bias, shared=2)
    expected_ids, expected_weights = route.reference(logits, routing, token_slots, bias=bias, shared=2)
    assert torch.equal(ids, expected_ids) and (ids[-1] == -1).all()
    assert_close(weights, expected_weights, 1e-5)


def test_route_takes_given_experts():
    logits, chosen = rand(4, 16, dtype=torch.float32), torch.rand(4, 16, device=DEVICE).topk(3).indices
    routing = Routing(3, "sqrtsoftplus", True, 1.5)
    ids, weights = route.kernel(logits, routing, slots(4), chosen=chosen)
    assert torch.equal(ids, chosen.int())
    assert_close(weights, route.reference(logits, routing, slots(4), chosen=chosen)[1], 1e-5)


@BOTH
def test_an_expert_that_is_given_twice_runs_once_with_both_weights(version):
    scores, chosen = torch.tensor([[0.1, 0.2, 0.4]] * 2, device=DEVICE), torch.tensor([[2, 0, 2], [1, 1, 1]])
    ids, weights = version(
        scores.logit(), Routing(3, "sigmoid", True, 0.9), slots(2), chosen=chosen.to(DEVICE), shared=1
    )
    assert ids.tolist() == [[2, 0, -1, 3], [1, -1, -1, 3]]
    assert weights.flatten().tolist() == pytest.approx([0.8, 0.1, 0, 1, 0.9, 0, 0, 1], rel=1e-4)


@BOTH
def test_a_large_bias_only_selects_and_the_shared_expert_is_not_scaled(version):
    scores = torch.tensor([[1e-8, 3e-8, 2e-8, 5e-8]], device=DEVICE)
    bias = torch.tensor([12.1, 12.2, 11.0, 11.5], device=DEVICE)
    ids, weights = version(scores.logit(), Routing(2, "sigmoid", True, 2.5), slots(1), bias=bias, shared=1)
    assert ids.tolist() == [[1, 0, 4]]
    assert weights[0].tolist() == pytest.approx([2.5 * 0.75, 2.5 * 0.25, 1.0], rel=1e-4)


@BOTH
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_ties_and_nan_give_distinct_experts_in_range(version, value):
    logits = torch.full((1, 12), value, device=DEVICE)
    assert version(logits, Routing(4, "sigmoid", True, 1.0, 4, 2, 2), slots(1))[0].tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("tokens", [1, 2, 7, 16, 17, 700 if ON_GPU else 140])
def test_run_experts(tokens):
    number, hidden, width = (9, 2304, 1408) if ON_GPU else (5, 48, 24)
    experts = Experts(random_weight(number * 2 * width, hidden), random_weight(number * hidden, width), 1.5, shared=1)
    ids = torch.rand(tokens, number - 1, device=DEVICE).topk(3).indices.int()
    ids[:, -1], ids[-1, 0] = number - 1, -1
    x, weights, residual = padded(rand(tokens, hidden)), rand(tokens, 3, dtype=torch.float32), rand(tokens, hidden) / 4
    got = run_experts.kernel(x, ids, weights, experts, residual)
    assert_close(got, run_experts.reference(x, ids, weights, experts, residual))
    assert torch.equal(got, run_experts.kernel(x, ids, weights, experts, residual)), "a run repeats bit for bit"


@pytest.mark.parametrize("version", [run_experts.reference, run_experts.kernel], ids=["reference", "kernel"])
@pytest.mark.parametrize("tokens", [1, 7])
def test_experts_in_the_slots_of_a_pool_change_no_bit(version, tokens):
    experts = Experts(random_weight(3 * 64, 64), random_weight(3 * 64, 32), shared=1)
    places = torch.tensor([4, 0, 2], dtype=torch.int32, device=DEVICE)

    def pooled(weight):
        pool = weight.values.new_full((5, 64, weight.columns), torch.nan)
        pool[places] = weight.values.unflatten(0, (3, 64))
        return replace(weight, values=pool.flatten(0, 1))

    scattered = Experts(pooled(experts.gate_up), pooled(experts.down), shared=1, fetch=lambda ids: places)
    ids = torch.tensor([[token % 2, 2] for token in range(tokens)], dtype=torch.int32, device=DEVICE)
    inputs = rand(tokens, 64), ids, rand(tokens, 2, dtype=torch.float32)
    assert torch.equal(version(*inputs, scattered), version(*inputs, experts))


def test_a_rank_takes_the_tiles_of_its_share_of_the_choices(monkeypatch):
    def tiles(tokens, ranks):
        seen, ids = [], torch.full((tokens, 2), -1, dtype=torch.int32, device=DEVICE)
        monkeypatch.setattr("latentserve.ops.moe.kernels.matmul", lambda x, w, out, tile, **_: seen.append(tile))
        experts = Experts(random_weight(4 * 32, 16), random_weight(4 * 16, 16), ranks=ranks)
        run_experts.kernel(rand(tokens, 16), ids, rand(tokens, 2, dtype=torch.float32), experts)
        return seen

    assert tiles(32, ranks=8) == tiles(4, ranks=1) != tiles(32, ranks=1)
