import pytest
import torch

from latentserve.ops.sampling import cutoffs
from latentserve.ops.sampling.reference import IN_PROMPT, SETTINGS, SamplerState, find_cutoffs, penalise, sample_tokens
from latentserve.protocol.request import Sampling
from tests.support.kernels import DEVICE, ON_GPU, padded, rand

VOCAB = 100_003 if ON_GPU else 2_500


def versions(operation):
    return pytest.mark.parametrize("version", [operation.reference, operation.kernel], ids=["reference", "kernel"])


def state_for(samplings, vocab=VOCAB):
    """Returns the state and each sampling's slot; the slots run backwards."""
    rows = len(samplings)
    state = SamplerState(
        settings=torch.tensor([[float(getattr(each, name)) for name in SETTINGS] for each in samplings[::-1]]).to(
            DEVICE
        ),
        seeds=torch.tensor([each.seed for each in samplings[::-1]], device=DEVICE),
        counts=torch.zeros(rows, vocab, dtype=torch.int32, device=DEVICE),
        last_tokens=torch.zeros(rows, dtype=torch.int32, device=DEVICE),
    )
    return state, torch.arange(rows - 1, -1, -1, dtype=torch.int32, device=DEVICE)


@versions(penalise)
def test_penalties(version):
    state, slots = state_for([Sampling(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2)], 5)
    state.counts[0] = torch.tensor([0, IN_PROMPT, IN_PROMPT, 2, IN_PROMPT + 1])
    logits = padded(torch.tensor([[1.0, 1.0, -1.0, 4.0, -4.0]], device=DEVICE))
    version(logits, slots, state)
    assert logits.tolist() == [[1.0, 0.5, -2.0, 1.0, -8.75]]


@versions(find_cutoffs)
@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, 5),
        ({"top_k": 1}, 1),
        ({"top_k": 3}, 3),
        ({"top_k": 5}, 5),
        ({"top_p": 0.6}, 2),
        ({"top_p": 1e-9}, 1),
        ({"top_p": 0.6, "top_k": 2}, 1),
        ({"top_p": 0.6, "temperature": 0.5}, 1),
        ({"min_p": 0.25}, 3),
        ({"min_p": 1.0}, 1),
        ({"min_p": 0.25, "top_p": 0.8}, 2),
    ],
)
def test_tokens_kept(version, settings, kept):
    logits = torch.tensor([[0.15, 0.5, 0.04, 0.25, 0.06]], device=DEVICE).log()
    state, slots = state_for([Sampling(**{"temperature": 1.0} | settings)], 5)
    assert (logits >= version(logits, slots, state)).sum() == kept


def test_cutoffs_of_a_large_view_with_banned_tokens():
    samplings = [Sampling(0.7, top_k=50), Sampling(1.0, top_p=0.5), Sampling(1.3, 0.9, 400, 0.001), Sampling(0, 0.5)]
    (state, slots), logits = state_for(samplings), padded(4 * rand(4, VOCAB, dtype=torch.float32))
    logits[:, ::3] = -torch.inf
    got, want = (each(logits, slots, state)[:, None] for each in (find_cutoffs.kernel, find_cutoffs.reference))
    assert torch.equal(logits >= got, logits >= want)


def shaped_logits(shape, vocab):
    noise = rand(vocab, dtype=torch.float32)
    tokens = torch.arange(vocab, device=DEVICE)
    ratio = -(-vocab // cutoffs.BLOCK)
    in_sample = tokens // 4 % ratio == 0
    return {
        "flat": noise,
        "peaked": 12 - 1.5 * (tokens[torch.randperm(vocab)] + 1).log(),
        "descending": 30 - (tokens + 1).log() + noise / 2,
        "mostly banned": noise.masked_fill(tokens % 97 != 5, -torch.inf),
        "one allowed": noise.masked_fill(tokens != 5, -torch.inf).masked_fill(tokens == 9, torch.finfo().min),
        "tied": noise.round(),
        "equal": noise * 0,
        "high in the sample": noise + 5 * in_sample,
        "low in the sample": noise - 5 * in_sample,
    }[shape]


@pytest.mark.parametrize(
    "shape",
    [
        "flat",
        "peaked",
        "descending",
        "mostly banned",
        "one allowed",
        "tied",
        "equal",
        "high in the sample",
        "low in the sample",
    ],
)
def test_cutoffs_are_exact_whatever_the_sample_predicts(shape, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(cutoffs, "BLOCK", 512)
    samplings = [
        Sampling(temperature, top_p, top_k, min_p)
        for temperature, top_p, top_k, min_p in [
            (0.7, 0.95, 40, 0),
            (1.0, 0.95, 0, 0),
            (3.0, 0.3, 0, 0),
            (1.0, 1.0, VOCAB // 2, 0),
            (1.5, 0.8, VOCAB // 3, 0),
            (1.0, 0.9, 0, 0.01),
            (1.0, 1.0, 300, 0.2),
            (1e-5, 0.5, 0, 0),
        ]
    ]
    state, slots = state_for(samplings)
    logits = padded(torch.stack([shaped_logits(shape, VOCAB) for _ in samplings]))

    def kept(version, nudge):
        """Sums in float32 may place top-p's goal this much off."""
        settings = state.settings.clone()
        settings[:, 2] *= torch.where(settings[:, 2] < 1, 1 + nudge, 1)
        cutoff = version(logits, slots, state._replace(settings=settings))
        return (logits >= cutoff[:, None].clamp(min=torch.finfo().min)).sum(1)

    got = kept(find_cutoffs.kernel, 0)
    assert (kept(find_cutoffs.reference, -1e-6) <= got).all() and (got <= kept(find_cutoffs.reference, 1e-6)).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_the_search_ends_on_logits_that_are_not_finite(value):
    state, slots = state_for([Sampling(1.0, 0.9, 40, 0.1), Sampling(1.0, 0.9), Sampling(1.0, 0.9)])
    logits = rand(3, VOCAB, dtype=torch.float32)
    logits[0, ::7] = logits[1] = value
    got, want = (each(logits, slots, state)[2] for each in (find_cutoffs.kernel, find_cutoffs.reference))
    assert abs(int((logits[2] >= got).sum() - (logits[2] >= want).sum())) <= 1


def test_sample_tokens():
    samplings = [Sampling(0), *(Sampling(1.5, seed=seed) for seed in (0, 1, 2**63 - 1, 77))]
    logits, positions = padded(rand(5, VOCAB, dtype=torch.float32)), torch.arange(5, dtype=torch.int32, device=DEVICE)
    logits[0, [2400, 7]] = 9.0
    lowest = torch.tensor([0, 0, -9, -9, 2.5], device=DEVICE)
    (got, slots), (want, _) = state_for(samplings), state_for(samplings)
    tokens = sample_tokens.kernel(logits, slots, positions, got, lowest)
    assert torch.equal(tokens, sample_tokens.reference(logits, slots, positions, want, lowest)) and tokens[0, 0] == 7
    assert not tokens[1].any()
    assert torch.equal(got.last_tokens, want.last_tokens) and torch.equal(got.counts, want.counts)


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(0.7), Sampling(1e30), Sampling(1.0, 0.9, 40, 0.1)])
def test_rows_that_are_not_finite_are_flagged_and_still_give_a_token(sampling):
    logits, (state, slots) = rand(7, VOCAB, dtype=torch.float32), state_for([sampling] * 7)
    logits[0, VOCAB - 1], logits[1, 2100], logits[2, 5] = torch.nan, -torch.nan, torch.inf
    logits[3], logits[4], logits[5, 1:] = torch.nan, -torch.inf, -torch.inf
    lowest = find_cutoffs.kernel(logits, slots, state) if sampling.top_k else None
    got, want = (each(logits, slots, slots, state, lowest) for each in (sample_tokens.kernel, sample_tokens.reference))
    assert got[1].tolist() == [1, 1, 1, 1, 1, 0, 0] and torch.equal(got, want)
    assert got[0, :6].tolist() == [VOCAB - 1, 2100, 5, 0, 0, 0]


@pytest.mark.parametrize("shape", ["flat", "peaked", "mostly banned", "one allowed", "equal"])
def test_the_bound_on_the_noise_never_changes_the_token(shape):
    rows = 512 if ON_GPU else 12
    samplings = [Sampling((1e-5, 0.7, 3.0)[row % 3], seed=row) for row in range(rows)]
    logits, positions = shaped_logits(shape, VOCAB).repeat(rows, 1), torch.arange(rows, device=DEVICE).int()
    state, slots = state_for(samplings)
    versions = sample_tokens.kernel, sample_tokens.reference
    assert torch.equal(*(each(logits, slots, positions, state, None, record=False) for each in versions))


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_distribution(varied):
    rows, odds = 20_000, torch.tensor([0.5, 0.3, 0.15, 0.045, 0.005], device=DEVICE)
    state, slots = state_for([Sampling(2.0, seed=row * (varied == "seed")) for row in range(rows)], 5)
    version = sample_tokens.kernel if ON_GPU else sample_tokens.reference
    tokens = version((2 * odds.log()).repeat(rows, 1), slots, slots * (varied == "position"), state, None)[0]
    chi_squared = ((tokens.bincount(minlength=5) - rows * odds) ** 2 / (rows * odds)).sum()
    assert chi_squared < 18.5  # exceeded once in a thousand, with four degrees of freedom
