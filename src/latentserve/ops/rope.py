"""Rotary position embedding. It is always fused into another operation."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    frequencies: Tensor  # [width / 2] float32. Angles are computed as needed, so no table grows with the context.
    magnitude: float  # multiplies cos and sin
    adjacent: bool  # pairs (0, 1), (2, 3), ... if set, else i with i + width / 2


def rotate(x: Tensor, positions: Tensor, rope: Rope | None) -> Tensor:
    """x: [tokens, ..., width]."""
    if rope is None:
        return x
    angles = (positions[:, None] * rope.frequencies).view(len(x), *[1] * (x.dim() - 2), -1)
    cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
    first, second = (x[..., 0::2], x[..., 1::2]) if rope.adjacent else x.chunk(2, -1)
    pair = first * cos - second * sin, second * cos + first * sin
    return (torch.stack(pair, -1).flatten(-2) if rope.adjacent else torch.cat(pair, -1)).to(x.dtype)
