"""Attention in which each token reads its own list of cache rows. All heads share a row as key and as value."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.runtime.dispatch import Operation

# Values that the reference gathers at once.
_GATHERED = 1 << 24


class Selection(NamedTuple):
    """Token `t` reads the cache rows `rows[first : first + count]`. Tokens may share parts of the list."""

    rows: Tensor  # [n] int32
    ranges: Tensor  # [tokens, 2] int32, contiguous: first, count

    def tokens(self, which: slice) -> "Selection":
        return Selection(self.rows, self.ranges[which])


Source = tuple[CacheRows, Selection]


@Operation
def sparse_attention(
    q: Tensor,
    q_rotary: Tensor | None,
    sources: Sequence[Source],
    scale: float,
    sinks: Tensor | None = None,
    decode: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """One softmax over the rows of one or two sources: [tokens, heads, width], and zeros for a token without rows.

    A row is `width` values, which meet q, [tokens, heads, width], and are averaged; then a part that only meets
    q_rotary, [tokens, heads, rotary]. `sinks`, [heads] float32, are logits that only enlarge the denominator.
    With `decode` the tokens may be few, so the kernel also shares out each token's rows.
    """
    parts = [q] if q_rotary is None else [q, q_rotary]
    widths, queries = [part.shape[-1] for part in parts], torch.cat(parts, -1).float()
    out = q.new_empty(q.shape) if out is None else out
    most = sum(int(selection.ranges[:, 1].max()) for _, selection in sources)
    step = max(1, _GATHERED // (max(most, 1) * sum(widths)))
    for block in (slice(first, first + step) for first in range(0, len(q), step)):
        gathered = [_gather(cache, selection.tokens(block), widths) for cache, selection in sources]
        rows, real = (torch.cat(each, 1) for each in zip(*gathered, strict=True))
        logits = (queries[block] @ rows.mT * scale).masked_fill(~real[:, None], -torch.inf)
        # Without a sink, this one takes no weight unless the token has no rows.
        sink = logits.new_full((), torch.finfo(torch.float32).min) if sinks is None else sinks[:, None]
        weights = torch.cat([logits, sink.expand(*logits.shape[:2], 1)], -1).softmax(-1)[..., :-1]
        out[block] = weights @ rows[..., : widths[0]]
    return out


def _gather(cache: CacheRows, selection: Selection, widths: list[int]) -> tuple[Tensor, Tensor]:
    """Each token's rows, padded with zeros to [tokens, most, row width], and which of them are real."""
    first, count = selection.ranges.long().unbind(1)
    places = torch.arange(int(count.max()), device=count.device)
    real = places < count[:, None]
    rows = torch.zeros(*real.shape, sum(widths), device=count.device)
    rows[real] = cache.read(selection.rows[(first[:, None] + places)[real]].long(), widths, torch.float32)
    return rows, real
