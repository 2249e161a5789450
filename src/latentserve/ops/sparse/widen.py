"""For a prefill, a copy of the context's eight-bit rows in the model's dtype.

Its tokens select each row many times. The copy converts a row once, and lets them use the kernels for plain rows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.batch import SCRATCH_BYTES, Batch, Span
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.runtime.dispatch import operation
from latentserve.ops.sparse.reference import Selection, Source


class Pages(NamedTuple):
    """Some pages of a cache. One may be named twice, and then either place serves."""

    ids: Tensor  # [n] int32
    places: Tensor  # [the cache's pages] int32: the inverse of `ids`

    @classmethod
    def of(cls, ids: Tensor, cache_pages: int) -> "Pages":
        in_order = torch.arange(len(ids), dtype=ids.dtype, device=ids.device)
        return cls(ids, ids.new_zeros(cache_pages).scatter_(0, ids.long(), in_order))


@operation(kernel="latentserve.ops.sparse.widen_kernels:widen_pages")
def widen_pages(source: Source, pages: Pages, per_page: int, widths: list[int], dtype: torch.dtype) -> Source:
    """The same selection from a copy of `pages`, which must hold all of its rows."""
    cache, (rows, ranges) = source
    copied = (pages.ids.long()[:, None] * per_page + torch.arange(per_page, device=rows.device)).flatten()
    rows = rows.clamp(0, len(cache.values) - 1)  # places outside the ranges hold anything
    moved = pages.places[rows // per_page] * per_page + rows % per_page
    return CacheRows(cache.read(copied, widths, dtype)), Selection(moved, ranges)


def prefill_sources(
    source: Source, spans: Sequence[Span], batch: Batch, ratio: int, widths: list[int], dtype: torch.dtype
) -> Iterator[tuple[slice, Source]]:
    """Runs of the tokens of these consecutive spans, each with what it attends to. `source` covers the batch."""
    cache, selection = source
    if cache.scales is None:
        tokens = slice(spans[0].row, spans[-1].rows.stop)
        yield tokens, (cache, selection.tokens(tokens))
        return
    per_page = batch.page_size // ratio
    most, cache_pages = SCRATCH_BYTES // (per_page * sum(widths) * dtype.itemsize), cache.values.shape[0] // per_page
    for tokens, pages in batch.once((_runs, most, *spans), lambda: _runs(spans, batch, most, cache_pages)):
        stored = cache, selection.tokens(tokens)
        yield tokens, widen_pages(stored, pages, per_page, widths, dtype) if pages.ids.shape[0] <= most else stored


def _runs(spans: Sequence[Span], batch: Batch, most: int, cache_pages: int) -> list[tuple[slice, Pages]]:
    """Tokens, and their contexts' pages: at most `most`, unless one span has more."""
    firsts: list[int] = []
    runs: list[list[Tensor]] = []
    room = 0
    for span in spans:
        count = -(-span.end // batch.page_size)
        if count > room:
            firsts.append(span.row)
            runs.append([])
            room = most
        runs[-1].append(batch.page_table[span.slot, :count])
        room -= count
    stops = [*firsts[1:], spans[-1].rows.stop]
    pages = (Pages.of(torch.cat(run), cache_pages) for run in runs)
    return list(zip(map(slice, firsts, stops), pages, strict=True))
