"""Accepting drafts on the device, and starting the next step from there before the host knows the outcome."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import operation


class Frontier(NamedTuple):
    """Where each slot's sequence stands."""

    tokens: Tensor  # [slots, 1 + most drafts] int32: the last token sampled, then the drafts for those after it
    positions: Tensor  # [slots] int32, of the last token sampled


@operation(kernel="latentserve.ops.sampling.acceptance_kernels:resume")
def resume(token_ids: Tensor, positions: Tensor, spans: Tensor, frontier: Frontier, lookahead: int) -> None:
    """Fill in, in place, the decode spans that begin with a negative id.

    The id `-1 - n` stands for the slot's n-th frontier token. The span moves to `lookahead` before its first token's
    place in the sequence.
    """
    for index, (slot, _, length, row) in enumerate(spans.tolist()):
        ids = token_ids[row : row + length]
        if length and ids[0] < 0:
            spans[index, 1] = start = frontier.positions[slot] - 1 - ids[0] - lookahead
            positions[row : row + length] = start + torch.arange(length, device=ids.device)
            ids.copy_(torch.where(ids < 0, frontier.tokens[slot, (-1 - ids).clamp(min=0)], ids))


@operation(kernel="latentserve.ops.sampling.acceptance_kernels:accept")
def accept(
    sampled: Tensor, token_ids: Tensor, positions: Tensor, runs: Tensor, frontier: Frontier, counts: Tensor
) -> Tensor:
    """Keep each sequence's tokens up to the first that differs from its draft, count them, and move its frontier.

    runs: [sequences, 4] int32, the slot, the first index in `sampled` and the count there, and the first batch row.
    Returns the batch's row from which each sequence's last kept token was sampled: [sequences] int32.
    """
    last_rows = []
    for slot, first, length, row in runs.tolist():
        tokens = sampled[first : first + length]
        accepted = int((tokens[:-1] == token_ids[row + 1 : row + length]).cumprod(0).sum())
        counts[slot].index_add_(0, tokens[: accepted + 1], counts.new_ones(accepted + 1))
        frontier.tokens[slot, 0] = tokens[accepted]
        frontier.positions[slot] = positions[row + accepted] + 1
        last_rows.append(row + accepted)
    return runs.new_tensor(last_rows)
