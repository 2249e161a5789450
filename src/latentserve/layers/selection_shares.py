"""With tensor parallelism, each rank selects for a share of the prefill tokens, and the ranks exchange the lists.

Every rank holds all of an indexer and its keys, so any of them would select the same rows for a token.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from latentserve.ops.batch import SCRATCH_BYTES, Batch, Span
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.sparse.candidates import Candidates, select_and_nominate
from latentserve.ops.sparse.reference import IndexQueries, Selection, select_rows, visible_entries
from latentserve.parallel.group import Group

# Costs in femtoseconds. As integers, they give every rank the same decision.
SCORE_COST = 3  # for each value of a token's queries and each entry that it sees, top-k included: measured on an H200
BYTE_COST = 10_000  # of an all-gather's output: 100 GB/s, which is assumed, and well below NVLink's
GATHER_COST = 50 * 10**9  # 50 us, also assumed

_allowed = ContextVar("selection in shares", default=True)


@contextmanager
def without_shares() -> Iterator[None]:
    """For the warm-up, which must reach the kernels for a whole step. A share takes those of a smaller one."""
    token = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(token)


def plan_shares(spans: Sequence[Span], ranks: int, query_values: int, k: int, ratio: int, width: int) -> list[slice]:
    """A run of the prefill spans' rows for each rank, all of about one cost; or none, if that would save no time.

    `width` is the int32 values that are exchanged for a token.
    """
    visible = np.concatenate([np.arange(span.start + 1, span.end + 1, dtype=np.int64) // ratio for span in spans])
    scoring = np.where(visible > k, visible, 0) * (query_values * SCORE_COST)
    # With its bytes in a token's cost, cheap tokens do not make one long share, to which the others would be padded.
    before = np.append(0, (scoring + 4 * width * BYTE_COST).cumsum())
    bounds = before.searchsorted(before[-1] * np.arange(ranks + 1) // ranks)
    slowest = np.diff(np.append(0, scoring.cumsum())[bounds]).max()
    gathered = ranks * np.diff(bounds).max() * 4 * width
    if gathered > SCRATCH_BYTES or slowest + gathered * BYTE_COST + GATHER_COST >= scoring.sum():
        return []
    return [slice(*each) for each in pairwise((bounds + spans[0].row).tolist())]


class Selector:
    """Gives what the operations of the same names give. All ranks of the group must call it, within `Batch.by_span`."""

    def __init__(self, group: Group, k: int, ratio: int) -> None:
        self.group, self.k, self.ratio = group, k, ratio

    def select_rows(self, queries: IndexQueries, keys: CacheRows, batch: Batch) -> Selection:
        shares = self._shares(queries, batch, self.k)
        selection = select_rows(queries, keys, batch, self.k, self.ratio, shares[self.group.rank] if shares else None)
        return self._complete(selection, shares, batch) if shares else selection

    def select_and_nominate(
        self, queries: IndexQueries, keys: CacheRows, batch: Batch, candidates: Candidates
    ) -> tuple[Selection, Tensor]:
        shares = self._shares(queries, batch, self.k + candidates.blocks)
        own = shares[self.group.rank] if shares else None
        selection, nominated = select_and_nominate(queries, keys, batch, self.k, self.ratio, candidates, own)
        if shares:
            selection = self._complete(selection, shares, batch)
            self._exchange(nominated, shares)
        return selection, nominated

    def _shares(self, queries: IndexQueries, batch: Batch, width: int) -> list[slice]:
        if self.group.size == 1 or not batch.prefill_spans or not _allowed.get():
            return []
        sizes = self.group.size, queries.values.shape[1:].numel(), self.k, self.ratio, width
        return batch.once((plan_shares, sizes), lambda: plan_shares(batch.prefill_spans, *sizes))

    def _complete(self, selection: Selection, shares: list[slice], batch: Batch) -> Selection:
        def ranges() -> Tensor:  # they follow from the positions
            counts = visible_entries(batch, slice(None), self.ratio).clamp(max=self.k)
            return torch.stack(
                [torch.arange(len(counts), dtype=counts.dtype, device=counts.device) * self.k, counts], 1
            )

        self._exchange(selection.rows.view(-1, self.k), shares)
        return Selection(selection.rows, batch.once(("selection ranges", self.k, self.ratio), ranges))

    def _exchange(self, lists: Tensor, shares: list[slice]) -> None:
        """Fill the other ranks' rows of `lists`, [tokens, width]. Each sends as many rows, among them its share."""
        count = max(share.stop - share.start for share in shares)
        firsts = [min(share.start, len(lists) - count) for share in shares]
        gathered = self.group.gather_rows(lists.narrow(0, firsts[self.group.rank], count))
        parts = [
            gathered.narrow(0, rank * count + share.start - first, share.stop - share.start)
            for rank, (share, first) in enumerate(zip(shares, firsts, strict=True))
        ]
        torch.cat(parts, out=lists[shares[0].start : shares[-1].stop])
