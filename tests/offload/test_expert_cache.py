"""The cache's operations, and a pool of them under the experts' kernels."""

from itertools import accumulate

import pytest
import torch

from latentserve.layers import expert_pool
from latentserve.layers.expert_pool import ExpertPool, ExpertShape, PoolPlan
from latentserve.ops.expert_cache.reference import Misses, Regions, copy_misses, find_misses
from latentserve.ops.moe.reference import Experts, run_experts
from latentserve.ops.runtime.dispatch import use_kernels
from tests.support.kernels import DEVICE, ON_GPU, rand, random_weight
from tests.support.offline import assert_compiles
from tests.support.quantised import FORMATS, random_quantised

ROUTED, AWAY, LAYERS = 6, 4, 3


def new_state(routed, away, device=DEVICE):
    """The arguments of `find_misses` after the ids, for a layer with one shared expert."""
    slots = torch.tensor([*range(away, 2 * away), *range(3 * away, 2 * away + routed + 1)], dtype=torch.int32)
    misses = torch.zeros(1, dtype=torch.int32), torch.zeros(away, 2, dtype=torch.int32), torch.zeros(2).long()
    return slots.to(device), torch.zeros(routed, device=device), Misses(*(each.to(device) for each in misses))


def draw_ids(shares, tokens, top_k):
    return torch.multinomial(shares.expand(tokens, -1), top_k).int()


@pytest.mark.parametrize(("routed", "away"), [(5, 5), (12, 7), (160, 100)])
def test_the_kernel_finds_the_misses_and_swaps_of_the_reference(routed, away):
    got, want, shares = new_state(routed, away), new_state(routed, away), torch.rand(routed) ** 8
    first_slots = got[0].clone()
    for tokens in (1, 1, 2, 70, 1, 3, 1, 2):
        ids = torch.cat([draw_ids(shares, tokens, 2), torch.full((tokens, 1), routed)], 1).int().to(DEVICE)
        ids[1::3] = -1
        find_misses.kernel(ids, *got)
        find_misses.reference(ids, *want)
        assert torch.equal(got[0], want[0]) and all(map(torch.equal, got[2], want[2]))
        torch.testing.assert_close(got[1], want[1])
    assert torch.equal(got[0], first_slots) == (away == routed)
    assert torch.equal(got[0].sort().values, first_slots)


@pytest.mark.parametrize("version", [find_misses.reference, find_misses.kernel], ids=["reference", "kernel"])
def test_padding_misses_nothing(version):
    slots, scores, misses = new_state(8, 4)
    misses.number.fill_(3)
    version(torch.full((4, 3), -1, dtype=torch.int32, device=DEVICE), slots, scores.fill_(2), misses)
    assert misses.number.item() == 0 and not misses.totals.any() and (scores == 2).all()


@pytest.mark.parametrize("exponent", [0, 1])
def test_the_hit_rate_nears_that_of_the_most_used_experts_and_swaps_become_rare(exponent):
    routed, away, steps = 256, 156, 500
    shares = (1 + torch.randperm(routed).float()) ** -exponent
    (slots, scores, misses), steps_ids, swaps = new_state(routed, away, "cpu"), draw_ids(shares, 2 * steps, 6), 0
    for step, ids in enumerate(steps_ids):
        if step == steps:
            misses.totals.zero_()
        before = slots.clone()
        find_misses.reference(ids[None], slots, scores, misses)
        swaps += step >= steps and not torch.equal(before, slots)
    queries, hits = misses.totals.tolist()
    best = torch.isin(steps_ids[steps:], shares.topk(routed - away).indices).float().mean()
    assert queries == 6 * steps and hits / queries > best - 0.05
    assert swaps < 0.1 * (queries - hits)


def test_the_kernel_copies_and_evicts_like_the_reference():
    """Runs that end within a chunk, that are shorter than a vector, and that are not aligned."""
    regions = Regions((40000, 4, 16384, 1001), (0, 400000, 400512, 600000), (0, 120320, 120832, 170496))
    host, pool = (torch.randint(256, (size,), dtype=torch.uint8) for size in (180000, 620000))
    moves = torch.tensor([[0, 3], [2, 8], [1, 4]], dtype=torch.int32, device=DEVICE)
    misses, results = Misses(moves.new_tensor([2]), moves, None), []
    for version in (copy_misses.kernel, copy_misses.reference):
        memories = host.pin_memory() if ON_GPU else host.clone(), pool.to(DEVICE, copy=True)
        version(*memories, regions, misses)
        results.append((memories[1].cpu(), memories[0]))
    assert all(map(torch.equal, *results)) and not torch.equal(results[0][1], host)


def random_experts(name):
    hidden, width, number = (512, 256, ROUTED + 1) if ON_GPU else (128, 128, ROUTED + 1)
    shapes = (number * 2 * width, hidden), (number * hidden, width)
    if name == "plain":
        return Experts(*(random_weight(*shape) for shape in shapes), shared=1)
    return Experts(*(random_quantised(name, *shape, DEVICE) for shape in shapes), shared=1)


def pooled_layers(name):
    """For each layer, its experts as a whole and in a pool."""
    wholes = [random_experts(name) for _ in range(LAYERS)]
    pool = ExpertPool(PoolPlan(ExpertShape.of(wholes[0]), "abc", AWAY), DEVICE)
    pool.memory.fill_(0xFF)  # NaN, in the formats that have one
    pool.prepare()

    def housed(layer, weight):
        pooled, pieces = layer.house(weight)
        for key, tensor in weight.stacked().items():
            targets = [piece.stacked()[key] for piece in pieces]
            for target, rows in zip(targets, tensor.split([len(target) for target in targets]), strict=True):
                target.copy_(rows)
        return pooled

    return pool, [
        (whole, whole._replace(gate_up=housed(layer, whole.gate_up), down=housed(layer, whole.down), fetch=layer))
        for whole, layer in zip(wholes, pool.layers, strict=True)
    ]


def step_inputs(tokens, hidden):
    """The first experts, which start in host memory, are the most used."""
    ids = torch.cat([draw_ids(0.4 ** torch.arange(ROUTED), tokens, 2), torch.full((tokens, 1), ROUTED)], 1).int()
    ids[-1, 1] = -1
    return rand(tokens, hidden), ids.to(DEVICE), rand(tokens, 3, dtype=torch.float32)


def assert_no_bit_changes(name, steps):
    pool, layers = pooled_layers(name)
    first_slots = pool.layers[0].slots.clone()
    for tokens in steps:
        inputs = step_inputs(tokens, layers[0][0].gate_up.columns)
        for got, (whole, _) in zip([run_experts(*inputs, pooled) for _, pooled in layers], layers, strict=True):
            assert torch.equal(got, run_experts(*inputs, whole))
    assert not torch.equal(pool.layers[0].slots, first_slots), "no expert has moved"


@pytest.fixture
def short_long_steps(monkeypatch):
    monkeypatch.setattr(expert_pool, "ON_DEMAND_TOKENS", 6)


@pytest.mark.usefixtures("short_long_steps")
@pytest.mark.parametrize("name", ["plain", *FORMATS])
def test_no_bit_changes_with_the_references(name):
    assert_no_bit_changes(name, [1, 8, 1, 5, 1, 8, 1])


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the next test does more")
@pytest.mark.usefixtures("short_long_steps")
@pytest.mark.parametrize("name", ["plain", "nvfp4"])
def test_no_bit_changes_in_the_interpreter(name):
    with use_kernels():
        assert_no_bit_changes(name, [1, 8, 1])


@pytest.fixture(scope="module")
def compiled():
    """All at once, on all cores."""
    from latentserve.ops.runtime.launch import compiling

    pairs = [pooled_layers(name)[1][0] for name in ("plain", *FORMATS)]
    with compiling() as launches, launches.diverted(), use_kernels():
        for experts in (experts for pair in pairs for experts in pair):
            for tokens in (1, 5):
                run_experts(*step_inputs(tokens, experts.gate_up.columns), experts)


@pytest.mark.gpu
@pytest.mark.usefixtures("short_long_steps", "compiled")
@pytest.mark.parametrize("name", ["plain", *FORMATS])
def test_no_bit_changes_on_the_gpu(name):
    with use_kernels():
        assert_no_bit_changes(name, [1, 8, 1, 5, 1, 8, 8, 1] * 5)


@pytest.mark.usefixtures("short_long_steps")
def test_a_long_step_brings_each_layer_once_and_one_layer_ahead_even_in_chunks(monkeypatch):
    (pool, layers), events, bring = pooled_layers("plain"), [], ExpertPool._bring
    monkeypatch.setattr(ExpertPool, "_bring", lambda pool, layer: events.append(layer.index) or bring(pool, layer))
    for name, (whole, pooled) in zip("abc", layers, strict=True):
        for tokens in (8, 2):
            inputs = step_inputs(tokens, whole.gate_up.columns)
            assert torch.equal(run_experts(*inputs, pooled), run_experts(*inputs, whole))
        events.append(name)
    assert events == [0, 1, "a", 2, "b", "c"] and pool._arriving is None


def large_pool():
    """DeepSeek-V4-Flash's on an H100, whose regions lie beyond 32 bits."""
    widths, memory = (8388608, 524288, 4194304, 262144), torch.empty(16, dtype=torch.uint8)
    slots, scores, misses = new_state(256, 156, "meta")
    find_misses(torch.empty(1, 6, dtype=torch.int32), slots, scores, misses)
    starts = ((0, *accumulate(experts * width for width in widths[:-1])) for experts in (4612, 156))
    copy_misses(memory, memory, Regions(widths, *starts), misses)


def experts_through_a_table():
    slots = torch.empty(ROUTED + 1, dtype=torch.int32)
    for name in ("fp8", "fp4"):
        with torch.device("cpu"):
            experts = random_experts(name)._replace(fetch=lambda ids: slots)
            for tokens in (1, 5, 300):
                x, ids, weights = step_inputs(tokens, experts.gate_up.columns)
                run_experts(x.bfloat16(), ids, weights, experts)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="there the kernels run")
def test_the_experts_kernels_compile_with_a_table():
    assert_compiles(experts_through_a_table, 90)


@pytest.mark.parametrize("capability", [90, *(pytest.param(card, marks=pytest.mark.slow) for card in (80, 89, 120))])
def test_compiles(capability):
    assert_compiles(large_pool, capability)
