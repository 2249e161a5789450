import pytest
import torch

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


def test_draw():
    samplings = [Sampling(0), *(Sampling(1.5, seed=seed) for seed in (0, 1, 2**63 - 1, 77))]
    logits, positions = padded(rand(5, VOCAB, dtype=torch.float32)), torch.arange(5, dtype=torch.int32, device=DEVICE)
    logits[0, [2400, 7]] = 9.0
    cutoffs = torch.tensor([0, 0, -9, -9, 2.5], device=DEVICE)
    (got, slots), (want, _) = state_for(samplings), state_for(samplings)
    tokens = sample_tokens.kernel(logits, slots, positions, got, cutoffs)
    assert torch.equal(tokens, sample_tokens.reference(logits, slots, positions, want, cutoffs)) and tokens[0] == 7
    assert torch.equal(got.last_tokens, want.last_tokens) and torch.equal(got.counts, want.counts)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(varied):
    rows, odds = 20_000, torch.tensor([0.5, 0.3, 0.15, 0.045, 0.005], device=DEVICE)
    state, slots = state_for([Sampling(2.0, seed=row * (varied == "seed")) for row in range(rows)], 5)
    version = sample_tokens.kernel if ON_GPU else sample_tokens.reference
    tokens = version((2 * odds.log()).repeat(rows, 1), slots, slots * (varied == "position"), state, None)
    chi_squared = ((tokens.bincount(minlength=5) - rows * odds) ** 2 / (rows * odds)).sum()
    assert chi_squared < 18.5  # exceeded once in a thousand, with four degrees of freedom
