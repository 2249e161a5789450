"""Which experts each token goes to, with what weights, and the experts' feed-forward networks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.gemm.reference import Limit, gemm, swiglu
from latentserve.ops.runtime.dispatch import operation
from latentserve.ops.weight import Weight

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class Routing:
    top_k: int
    scoring: Scoring
    normalise: bool  # make the chosen weights sum to one, before scaling
    scale: float
    groups: int = 1
    top_groups: int = 1
    group_score_experts: int = 1  # a group scores the sum of this many of its best experts: 1 or 2


@operation(kernel="latentserve.ops.moe.kernels:route")
def route(
    logits: Tensor,
    routing: Routing,
    token_slots: Tensor,
    *,
    bias: Tensor | None = None,
    chosen: Tensor | None = None,
    shared: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return expert ids (int32) and weights (float32), both [tokens, top_k + shared], for float32 logits.

    The bias only selects. `chosen`, [tokens, top_k], replaces the selection; where it repeats an expert, the first
    choice gets all of its weight and the others the id -1. Every token also goes to the `shared` experts that follow
    the routed ones, with weight 1. Padding tokens get the id -1, so that they read no weights.
    """
    tokens, experts = logits.shape
    if routing.scoring == "softmax":
        scores = logits.softmax(-1)
    else:
        scores = logits.sigmoid() if routing.scoring == "sigmoid" else functional.softplus(logits).sqrt()
    ids = _select(scores if bias is None else scores + bias, routing) if chosen is None else chosen.long()
    weights = scores.gather(1, ids)
    if routing.normalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if chosen is not None:
        same = ids[:, :, None] == ids[:, None, :]
        repeated = same.tril(-1).any(2)
        ids, weights = ids.masked_fill(repeated, -1), (same * weights[:, None, :]).sum(2).masked_fill(repeated, 0)
    ids = torch.cat([ids, torch.arange(experts, experts + shared, device=ids.device).expand(tokens, shared)], 1)
    weights = functional.pad(weights * routing.scale, (0, shared), value=1.0)
    return torch.where(token_slots[:, None] < 0, -1, ids).int(), weights


def _select(merit: Tensor, routing: Routing) -> Tensor:
    if routing.top_groups < routing.groups:
        grouped = merit.unflatten(1, (routing.groups, -1))
        winners = _best(grouped.topk(routing.group_score_experts).values.sum(-1), routing.top_groups)
        lost = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, winners, False)
        merit = grouped.masked_fill(lost[..., None], -torch.inf).flatten(1)
    return _best(merit, routing.top_k)


def _best(values: Tensor, count: int) -> Tensor:
    """Like `topk`, but a tie always goes to the lower index."""
    return values.argsort(dim=-1, descending=True, stable=True)[:, :count]


class Experts(NamedTuple):
    gate_up: Weight  # [number * 2 * intermediate, hidden]: each expert's gate rows, then its up rows
    down: Weight  # [number * hidden, intermediate]
    limit: Limit = None  # see `swiglu`
    shared: int = 0  # a hint for prefetching: each token's last choices are this many last experts
    ranks: int = 1  # a hint for the tiles: the choices spread over this many ranks, and those of the others are -1
    # If set, the weights' tensors are a pool of slots, each one expert's rows, and are longer or shorter than `rows`.
    # Given the ids, it brings those experts there, and returns every expert's slot: [number] int32.
    fetch: Callable[[Tensor], Tensor] | None = None

    @property
    def number(self) -> int:
        return self.down.rows // self.gate_up.columns


@operation(kernel="latentserve.ops.moe.kernels:run_experts")
def run_experts(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
    """residual + the weighted sum of each token's experts.

    x: [tokens, hidden]; ids and weights: [tokens, choices], contiguous. A token names an expert at most once, and the
    id -1 names none. The residual may come from the graph's branch, which the kernel rejoins.
    """
    hidden, intermediate = experts.gate_up.columns, experts.down.columns
    total = torch.zeros_like(x, dtype=torch.float32)
    slots = experts.fetch(ids).tolist() if experts.fetch else range(experts.number)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        slot = slots[expert]
        gate_up = experts.gate_up.expand(x.dtype, slice(slot * 2 * intermediate, (slot + 1) * 2 * intermediate))
        down = experts.down.expand(x.dtype, slice(slot * hidden, (slot + 1) * hidden))
        out = gemm(swiglu(gemm(x[tokens], gate_up), experts.limit), down)
        total[tokens] += out * weights[tokens, choices, None]
    return (total if residual is None else total + residual).to(x.dtype)
