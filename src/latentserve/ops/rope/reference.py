"""Rotary position embedding. It is always fused into another operation."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    frequencies: Tensor  # [rope_dim / 2] float32. Angles are computed as needed, so no table grows with the context.
    magnitude: float  # multiplies cos and sin
    adjacent: bool  # pairs (0, 1), (2, 3), ... if set, else i with i + rope_dim / 2


def rotate(x: Tensor, positions: Tensor, rope: Rope | None) -> Tensor:
    """x: [tokens, ..., rope_dim]."""
    if rope is None:
        return x
    angles, exact = positions.view(-1, *[1] * (x.dim() - 1)) * rope.frequencies, x.float()
    pairs = torch.complex(*((exact[..., 0::2], exact[..., 1::2]) if rope.adjacent else exact.chunk(2, -1)))
    rotated = torch.view_as_real(pairs * torch.polar(angles.new_full((), rope.magnitude), angles))
    return (rotated if rope.adjacent else rotated.mT).flatten(-2).to(x.dtype)
