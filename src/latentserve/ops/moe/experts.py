"""The experts' feed-forward networks."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.gemm.reference import product, swiglu
from latentserve.ops.runtime.dispatch import Operation
from latentserve.ops.weight import Weight


class Experts(NamedTuple):
    gate_up: Weight  # [number * 2 * width, hidden]: each expert's gate rows, then its up rows
    down: Weight  # [number * hidden, width]
    limit: float | None = None  # see `swiglu`
    shared: int = 0  # a hint for prefetching: each token's last choices are this many last experts

    @property
    def number(self) -> int:
        return self.down.rows // self.gate_up.columns


@Operation
def run_experts(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
    """residual + the weighted sum of each token's experts.

    x: [tokens, hidden]; ids and weights: [tokens, choices], contiguous. A token names an expert at most once, and the
    id -1 names none.
    """
    hidden, width = experts.gate_up.columns, experts.down.columns
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate_up = experts.gate_up.expand(x.dtype, slice(expert * 2 * width, (expert + 1) * 2 * width))
        down = experts.down.expand(x.dtype, slice(expert * hidden, (expert + 1) * hidden))
        out = product(swiglu(product(x[tokens], gate_up), experts.limit), down)
        total[tokens] += out * weights[tokens, choices, None]
    return (total if residual is None else total + residual).to(x.dtype)
