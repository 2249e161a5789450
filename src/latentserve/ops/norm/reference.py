"""RMS normalisation."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import operation


class Norm(NamedTuple):
    weight: Tensor  # [width]
    eps: float


@operation(kernel="latentserve.ops.norm.kernels:rms_norm")
def rms_norm(x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
    """x: [tokens, width]."""
    normed = torch.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps).to(x.dtype)
    return normed if out is None else out.copy_(normed)
