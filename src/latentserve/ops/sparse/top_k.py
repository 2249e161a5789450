"""Exact selection of each token's best entries."""

import torch
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.runtime.dispatch import Operation
from latentserve.ops.sparse.attention import Selection

# The kernel holds four times as many scores in one program's registers.
MOST_SELECTED = 4096


def visible_entries(batch: Batch, tokens: slice, ratio: int) -> Tensor:
    """Reference. An entry stands for `ratio` tokens, and is visible from the last of them on."""
    return torch.where(batch.token_slots[tokens] < 0, 0, (batch.positions[tokens] + 1) // ratio)


@Operation
def top_k(scores: Tensor, batch: Batch, tokens: slice, ratio: int, k: int, out: Selection) -> None:
    """Select the cache rows of these tokens' `k` best visible entries, by position. Ties go to the earlier entry.

    scores: [these tokens, entries] float32; those of a token that sees at most `k` entries do not matter.
    `out` covers the batch, with `k` places in its list for every token.
    """
    visible = visible_entries(batch, tokens, ratio)[:, None]
    entries = torch.arange(scores.shape[1], device=scores.device)
    ranked = scores.masked_fill(visible <= k, 0).masked_fill(entries >= visible, -torch.inf)
    best = ranked.sort(descending=True, stable=True).indices[:, :k].sort().values
    best = best.masked_fill(best >= visible, 0)
    per_page = batch.page_size // ratio
    pages = batch.page_table[batch.token_slots[tokens, None].long(), best // per_page]
    out.rows.view(-1, k)[tokens, : best.shape[1]] = pages * per_page + best % per_page
    out.ranges[tokens, 0] = torch.arange(tokens.start, tokens.stop, device=scores.device) * k
    out.ranges[tokens, 1] = visible[:, 0].clamp(max=k)
