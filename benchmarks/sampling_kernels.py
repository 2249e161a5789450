"""Time sampling beside greedy decoding, at Kimi's vocabulary: python -m benchmarks.sampling_kernels"""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.timing import Case, report
from latentserve.ops.sampling.reference import SETTINGS, SamplerState, find_cutoffs, sample_tokens

VOCAB = 163840
CASES = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "min-p 0.05": {"min_p": 0.05},
    "top-k 40": {"top_k": 40},
    "top-p 0.95": {"top_p": 0.95},
    "top-k 40, top-p 0.95": {"top_k": 40, "top_p": 0.95},
    "top-k 40, top-p 0.95, min-p 0.05": {"top_k": 40, "top_p": 0.95, "min_p": 0.05},
    "top-k 50,000, top-p 0.95": {"top_k": 50000, "top_p": 0.95},
}


def make_logits(shape: str, rows: int) -> Tensor:
    """Random weights give flat logits; trained ones follow a power law."""
    if shape == "flat":
        return torch.randn(rows, VOCAB)
    return -1.2 * (torch.rand(rows, VOCAB).argsort() + 1).log()


def make_state(rows: int, settings: dict[str, float]) -> SamplerState:
    settings = {"temperature": 0.7, "top_p": 1, "repetition_penalty": 1} | settings
    table = torch.tensor([float(settings.get(name, 0)) for name in SETTINGS]).repeat(rows, 1)
    return SamplerState(table, torch.arange(rows), torch.zeros(rows, VOCAB).int(), torch.zeros(rows).int())


def sample(logits: Tensor, slots: Tensor, state: SamplerState, truncated: bool) -> Tensor:
    cutoffs = find_cutoffs.kernel(logits, slots, state) if truncated else None
    return sample_tokens.kernel(logits, slots, slots, state, cutoffs)


def cases() -> Iterator[Case]:
    for rows, shape in itertools.product((1, 256), ("flat", "peaked")):
        logits, slots = make_logits(shape, rows), torch.arange(rows).int()
        for name, settings in CASES.items():
            truncated = bool(settings.keys() - {"temperature"})
            call = functools.partial(sample, logits, slots, make_state(rows, settings), truncated)
            yield Case(f"{rows} x {shape}: {name}", [call])


if __name__ == "__main__":
    torch.set_default_device("cuda")
    report(cases())
