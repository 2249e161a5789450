"""RoPE frequencies, and their scaling to a longer context."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.ops.rope.reference import Rope


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool = True

    def scaled_share(self, frequencies: Tensor, theta: float) -> Tensor:
        """Ramps from 0 for the pairs that turn `beta_fast` times in the original length, to 1 at `beta_slow`."""
        pairs = len(frequencies)
        low, high = (
            pairs * math.log(self.original_length / (turns * 2 * math.pi)) / math.log(theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return ((torch.arange(pairs) - low) / (high - low or 0.001)).clamp(0, 1)


@dataclass(frozen=True)
class Llama3:
    factor: float
    original_length: int
    low_turns: float
    high_turns: float

    def scaled_share(self, frequencies: Tensor, theta: float) -> Tensor:
        turns = self.original_length * frequencies / (2 * math.pi)
        return ((self.high_turns - turns) / (self.high_turns - self.low_turns)).clamp(0, 1)


@dataclass(frozen=True)
class RopeConfig:
    dim: int
    theta: float
    adjacent: bool  # interleaved pairs, as opposed to two halves
    scaling: Yarn | Llama3 | None = None
    magnitude: float = 1.0

    def build(self, device: torch.device) -> Rope:
        frequencies = 1.0 / self.theta ** (torch.arange(0, self.dim, 2).float() / self.dim)
        if self.scaling is not None:
            share = self.scaling.scaled_share(frequencies, self.theta)
            frequencies = frequencies / self.scaling.factor * share + frequencies * (1 - share)
        return Rope(frequencies.to(device), self.magnitude, self.adjacent)
