"""Copying pages of an eight-bit cache in a wider type, and pointing a selection at the copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.kv.kernels import as_bytes, load_unscaled
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.runtime.launch import cdiv, launch
from latentserve.ops.sparse.reference import Selection, Source

ROWS, LISTED = 16, 1024


@triton.jit
def _widen_pages(
    values: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    PER_PAGE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    place, within = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    page, real = tl.load(pages + place), within < PER_PAGE
    tl.store(places + page, place)  # if two programs copy one page, either copy serves
    rows, copies = page.to(tl.int64) * PER_PAGE + within, place.to(tl.int64) * PER_PAGE + within
    ROW_DIM: tl.constexpr = HEAD_DIM + ROPE_DIM
    PARTS: tl.constexpr = 2 if ROPE_DIM else 1
    for part in tl.static_range(PARTS):
        columns = part * HEAD_DIM + tl.arange(0, ROPE_DIM if part else HEAD_DIM)[None, :]
        x = load_unscaled(values + rows * ROW_DIM + columns, real, tl.float32)
        tl.store(out + copies * ROW_DIM + columns, x * tl.load(scales + rows * PARTS + part, real), real)


@triton.jit(do_not_specialize_on_alignment=["rows", "ranges"])
def _move_lists(
    rows: tl.tensor, ranges: tl.tensor, places: tl.tensor, out: tl.tensor, PER_PAGE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first, count = tl.load(ranges + 2 * tl.program_id(0)), tl.load(ranges + 2 * tl.program_id(0) + 1)
    for start in range(0, count, BLOCK):
        listed = start + tl.arange(0, BLOCK)
        row = tl.load(rows + first + listed, listed < count, other=0)
        place = tl.load(places + row // PER_PAGE, listed < count)
        tl.store(out + first + listed, place * PER_PAGE + row % PER_PAGE, listed < count)


def widen_pages(source: Source, pages: Tensor, per_page: int, widths: list[int], dtype: torch.dtype) -> Source:
    (values, scales, _), (rows, ranges) = source
    copy, moved = values.new_empty(len(pages) * per_page, sum(widths), dtype=dtype), torch.empty_like(rows)
    places = rows.new_empty(len(values) // per_page)
    arguments = as_bytes(values), scales, pages, places, copy, per_page, widths[0], sum(widths[1:]), ROWS
    launch(_widen_pages, (len(pages), cdiv(per_page, ROWS)), *arguments)
    launch(_move_lists, (len(ranges),), rows, ranges, places, moved, per_page, LISTED)
    return CacheRows(copy), Selection(moved, ranges)
