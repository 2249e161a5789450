import pytest
import torch

from latentserve.ops.sparse import radix_kernels, top_k_kernels
from latentserve.ops.sparse.reference import Selection, top_k
from tests.support.batches import make_batch
from tests.support.kernels import DEVICE, ON_GPU
from tests.support.sparse import listed

SCORES = {
    "normal": torch.randn,
    "negative": lambda *shape: -torch.rand(*shape) * 1e30,
    "few values": lambda *shape: torch.randint(-2, 3, shape).float(),
    "zeros of both signs": lambda *shape: torch.randn(*shape) * 0,
    "rising": lambda *shape: torch.arange(shape[1]).float().repeat(shape[0], 1),
    "infinite": lambda *shape: torch.randn(*shape) / (torch.rand(*shape) > 0.004),
}


@pytest.fixture(params=["tournament", "radix"])
def either_search(request, monkeypatch):
    monkeypatch.setattr(top_k_kernels, "RADIX_TOKENS", 2**31 if request.param == "radix" else 0)
    monkeypatch.setattr(top_k_kernels, "RADIX_LEAST_K", 0)
    if not ON_GPU:  # the interpreter pays for each program
        monkeypatch.setattr(radix_kernels, "PROGRAMS", 4)
        monkeypatch.setattr(radix_kernels, "BLOCK", 1024)


def select(function, scores, batch, ratio, k, first=0):
    tokens = len(batch.positions)
    out = Selection(batch.positions.new_full((tokens * k,), -7), batch.positions.new_zeros(tokens, 2))
    function(scores[first:], batch, slice(first, tokens), ratio, k, out)
    return listed(out)


def unseen_as_nan(scores, batch, ratio=1):
    entries = torch.arange(scores.shape[1], device=DEVICE)
    return scores.to(DEVICE).masked_fill(entries >= (batch.positions[:, None] + 1) // ratio, torch.nan)


def test_reference_lists_the_best_by_position_and_gives_ties_to_the_earlier():
    batch = make_batch([(1, 1), (5, 1)], DEVICE, padding=1)
    scores = torch.tensor([[1.0, 0, 1, 9, 1, 5, 99]], device=DEVICE).repeat(3, 1)
    first, second = (batch.context_rows(span).tolist() for span in batch.host_spans())
    assert select(top_k.reference, scores, batch, 1, 4) == [first, [second[i] for i in (0, 2, 3, 5)], []]


@pytest.mark.parametrize("kind", SCORES)
def test_kernel_is_exact_at_every_level(kind, either_search, poisoned_memory):
    batch = make_batch([(0, 1), (98, 3), (1023, 2), (4096, 1), (17000, 1)], DEVICE, padding=1)
    scores = unseen_as_nan(SCORES[kind](9, 17008), batch)
    assert select(top_k.kernel, scores, batch, 1, 100) == select(top_k.reference, scores, batch, 1, 100)


@pytest.mark.parametrize(("k", "ratio", "context"), [(2048, 1, 163_839), (512, 4, 2**20 - 1)])
def test_published_sizes(k, ratio, context, either_search, poisoned_memory):
    spans = [(k * ratio, 4), (context, 1)] if ON_GPU else [(context // 4, 1)]
    batch = make_batch(spans, DEVICE, page_size=64 * ratio)
    scores = unseen_as_nan(torch.randn(len(batch.positions), batch.max_context // ratio), batch, ratio)
    assert select(top_k.kernel, scores, batch, ratio, k) == select(top_k.reference, scores, batch, ratio, k)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [512, 2048])
@pytest.mark.parametrize("kind", [*SCORES, "NaN"])
def test_every_length_of_a_prompt(k, kind, either_search, poisoned_memory):
    batch = make_batch([(0, 4 * k + 100)], DEVICE)
    scores = SCORES.get(kind, lambda *shape: torch.full(shape, torch.nan))(1, 4 * k + 112).to(DEVICE)
    tokens, results = batch.max_context, []
    for function in (top_k.kernel, top_k.reference):
        out = Selection(batch.positions.new_empty(tokens * k), batch.positions.new_empty(tokens, 2))
        function(scores.repeat(tokens, 1), batch, slice(0, tokens), 1, k, out)
        results.append(out.rows.view(-1, k).where(torch.arange(k, device=DEVICE) < out.ranges[:, 1:], -1))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "view", [lambda wide: wide[:, :1500], lambda wide: wide[:, 1:3001:2], lambda wide: wide[:, 3:]]
)
def test_views_and_a_part_of_the_batch(view, either_search):
    batch = make_batch([(1490, 3)], DEVICE)
    scores = view(torch.randn(3, 3008, device=DEVICE))
    got = select(top_k.kernel, scores, batch, 1, 100, first=1)
    assert got == select(top_k.reference, scores.contiguous(), batch, 1, 100, first=1)
    assert got[0] == []
