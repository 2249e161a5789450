"""Copying pages of an eight-bit cache in a wider type, and pointing a selection at the copy."""

import torch
import triton
import triton.language as tl

from latentserve.ops.kv.kernels import as_bytes, load_unscaled
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.runtime.launch import cdiv, launch
from latentserve.ops.sparse.reference import Selection, Source
from latentserve.ops.sparse.widen import Pages

ROWS, LISTED = tl.constexpr(16), tl.constexpr(1024)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows", "ranges"])
def _widen_pages(
    values: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    ranges: tl.tensor,
    copy: tl.tensor,
    moved: tl.tensor,
    tokens: int,
    PER_PAGE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
) -> None:
    """The first programs move a token's list each. The others copy ROWS of a page."""
    program = tl.program_id(0)
    if program < tokens:
        first, count = tl.load(ranges + 2 * program), tl.load(ranges + 2 * program + 1)
        for start in range(0, count, LISTED):
            listed = start + tl.arange(0, LISTED)
            row = tl.load(rows + first + listed, listed < count, other=0)
            new_page = tl.load(places + row // PER_PAGE, listed < count)
            tl.store(moved + first + listed, new_page * PER_PAGE + row % PER_PAGE, listed < count)
    else:
        BLOCKS: tl.constexpr = (PER_PAGE + ROWS - 1) // ROWS
        ROW_DIM: tl.constexpr = HEAD_DIM + ROPE_DIM
        PARTS: tl.constexpr = 2 if ROPE_DIM else 1
        place, within = (program - tokens) // BLOCKS, (program - tokens) % BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
        sources = tl.load(pages + place).to(tl.int64) * PER_PAGE + within
        targets, real = place.to(tl.int64) * PER_PAGE + within, within < PER_PAGE
        for part in tl.static_range(PARTS):
            columns = part * HEAD_DIM + tl.arange(0, ROPE_DIM if part else HEAD_DIM)[None, :]
            x = load_unscaled(values + sources * ROW_DIM + columns, real, tl.float32)
            tl.store(copy + targets * ROW_DIM + columns, x * tl.load(scales + sources * PARTS + part, real), real)


def widen_pages(source: Source, pages: Pages, per_page: int, widths: list[int], dtype: torch.dtype) -> Source:
    """One launch for both jobs, since a short prompt waits for the host."""
    (values, scales, _), (rows, ranges) = source
    count, tokens = pages.ids.shape[0], ranges.shape[0]
    copy, moved = values.new_empty(count * per_page, sum(widths), dtype=dtype), torch.empty_like(rows)
    launch(
        _widen_pages,
        (tokens + count * cdiv(per_page, ROWS.value),),
        *(as_bytes(values), scales, *pages, rows, ranges, copy, moved, tokens, per_page, widths[0], sum(widths[1:])),
    )
    return CacheRows(copy), Selection(moved, ranges)
