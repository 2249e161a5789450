"""mHC in three kernels: the logits in parts, then the block's input beside the shares, then the mix.

With few tokens, one kernel makes the mix and the next block's logits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.mhc import reference
from latentserve.ops.mhc.reference import StreamMixer
from latentserve.ops.mhc.sinkhorn import sinkhorn
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch

STREAMS, SHARES, TAIL = tl.constexpr(reference.STREAMS), tl.constexpr(reference.SHARES), tl.constexpr(reference.TAIL)
# A part of a token's logits is a row of this width, and ends with that part of the streams' sum of squares.
PART = tl.constexpr(32)


class Tile(NamedTuple):
    tokens: int
    columns: int  # multiplied at once
    span: int  # columns in one part
    warps: int


# Few tokens are cut into many parts, so that all multiprocessors share the reading of the projection.
FEW_TOKENS, SOME_TOKENS = 256, 1024
TILES = {"few": Tile(16, 256, 256, 4), "some": Tile(64, 64, 512, 4), "many": Tile(128, 64, 1024, 4)}
FUSED_TOKENS, FUSED_WARPS = 64, 8  # the fused kernel reads the old streams once for each new one
READ_COLUMNS, WIDE_READ_COLUMNS, WRITE_COLUMNS = 512, 2048, 1024


@triton.jit
def _load_projection(
    projection: tl.tensor, inside: tl.tensor, dtype: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """A float32 row is two rows in the streams' type: its rounded value, and what the rounding took off."""
    half = tl.arange(0, 2 * PART)[:, None]
    exact = tl.load(projection + half // 2 * COLUMNS, (half < 2 * ROWS) & inside, 0.0)
    rounded = exact.to(dtype)
    return tl.where(half % 2 == 0, rounded, (exact - rounded).to(dtype))


@triton.jit
def _squares(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(x.to(tl.float32) * x, [x.shape[0], x.shape[1] // 8, 8]), 2)


@triton.jit
def _store_part(
    parts: tl.tensor, total: tl.tensor, squares: tl.tensor, token: tl.tensor, tokens: tl.tensor, ROWS: tl.constexpr
) -> None:
    row = tl.arange(0, PART)[:, None]
    parts += (token * tl.num_programs(0) + tl.program_id(0)) * PART
    logits = tl.sum(tl.reshape(total, [PART, 2, token.shape[0]]), 1)
    tl.store(parts[None, :] + row, logits, (row < ROWS) & (token < tokens))
    tl.store(parts + PART - 1, tl.sum(squares, 1), token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _project_streams(
    streams: tl.tensor,
    projection: tl.tensor,
    parts: tl.tensor,
    tokens: int,
    stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    token = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    streams += token[:, None] * stride
    total, squares = tl.zeros([2 * PART, TOKENS], tl.float32), tl.zeros([TOKENS, BLOCK // 8], tl.float32)
    if SPAN > BLOCK:
        pdl_wait_and_launch()
    for done in range(0, SPAN, BLOCK):
        column = tl.program_id(0) * SPAN + done + tl.arange(0, BLOCK)[None, :]
        weights = _load_projection(projection + column, column < COLUMNS, streams.dtype.element_ty, ROWS, COLUMNS)
        if SPAN == BLOCK:
            pdl_wait_and_launch()
        x = tl.load(streams + column, (token < tokens)[:, None] & (column < COLUMNS), 0.0)
        total = tl.dot(weights, tl.trans(x), total)
        squares += _squares(x)
    _store_part(parts, total, squares, token, tokens, ROWS)


@triton.jit
def _sum_parts(parts: tl.tensor, rows: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    part = tl.arange(0, PADDED)[:, None]
    return tl.sum(tl.load(parts + part * PART + rows[None, :], part < COUNT, 0.0), 0)


@triton.jit
def _read_late(streams: tl.tensor, x: tl.tensor, first: tl.tensor, HIDDEN: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Some columns of one token, whose rows the pointers give."""
    stream, column = tl.arange(0, STREAMS)[:, None], first + tl.arange(0, BLOCK)
    tail = streams + STREAMS * HIDDEN + stream
    pdl_wait_and_launch()
    old = tl.load(streams + stream * HIDDEN + column, (column < HIDDEN)[None, :], 0.0)
    reading = tl.load(tail).to(tl.float32) + tl.load(tail + STREAMS).to(tl.float32)
    tl.store(x + column, tl.sum(reading * old.to(tl.float32), 0), column < HIDDEN)


@triton.jit
def _only_read_late(streams: tl.tensor, x: tl.tensor, stride: int, HIDDEN: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    _read_late(streams + token * stride, x + token * HIDDEN, tl.program_id(1) * BLOCK, HIDDEN, BLOCK)


@triton.jit
def _read_streams(
    streams: tl.tensor,
    parts: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    x: tl.tensor,
    shares: tl.tensor,
    stride: int,
    norm_eps: float,
    eps: float,
    HIDDEN: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    ITERATIONS: tl.constexpr,
    BLOCK: tl.constexpr,
    PROGRAMS: tl.constexpr,
    LATE: tl.constexpr,
) -> None:
    """One warp, so that Sinkhorn's sums need no barrier. The program after a token's last columns finds its shares."""
    token, first = (tl.program_id(0) // PROGRAMS).to(tl.int64), tl.program_id(0) % PROGRAMS * BLOCK
    parts += token * COUNT * PART
    stream, part = tl.arange(0, STREAMS), tl.arange(0, PADDED)
    if first < HIDDEN:
        if LATE:
            _read_late(streams + token * stride, x + token * HIDDEN, first, HIDDEN, BLOCK)
        else:
            gain, offset = tl.load(scale), tl.load(base + stream)
            pdl_wait_and_launch()
            column = first + tl.arange(0, BLOCK)
            old = tl.load(streams + token * stride + stream[:, None] * HIDDEN + column, (column < HIDDEN)[None, :], 0.0)
            squares = tl.load(parts + part * PART + PART - 1, part < COUNT, 0.0)
            logits = _sum_parts(parts, stream, COUNT, PADDED)
            logits *= tl.rsqrt(tl.sum(squares) / (STREAMS * HIDDEN) + norm_eps)
            reading = tl.sigmoid(logits * gain + offset) + eps
            tl.store(x + token * HIDDEN + column, tl.sum(reading[:, None] * old.to(tl.float32), 0), column < HIDDEN)
    else:
        pair = tl.arange(0, STREAMS * STREAMS)
        placed_gain, placed_offset = tl.load(scale + 1), tl.load(base + STREAMS + stream)
        carried_gain, carried_offset = tl.load(scale + 2), tl.load(base + 2 * STREAMS + pair)
        pdl_wait_and_launch()
        squares = tl.load(parts + part * PART + PART - 1, part < COUNT, 0.0)
        placed = _sum_parts(parts, stream + STREAMS, COUNT, PADDED)
        carried = _sum_parts(parts, pair + 2 * STREAMS, COUNT, PADDED)
        inverse = tl.rsqrt(tl.sum(squares) / (STREAMS * HIDDEN) + norm_eps)
        matrix = tl.reshape(carried * inverse * carried_gain + carried_offset, [STREAMS, STREAMS])
        shares += token * (SHARES + STREAMS * LATE)
        if LATE:
            logits = _sum_parts(parts, stream, COUNT, PADDED) * inverse
            tl.store(shares + SHARES + stream, tl.sigmoid(logits * tl.load(scale) + tl.load(base + stream)) + eps)
        tl.store(shares + stream, 2 * tl.sigmoid(placed * inverse * placed_gain + placed_offset))
        tl.store(shares + STREAMS + stream[:, None] * STREAMS + stream, sinkhorn(matrix, eps, ITERATIONS))


@triton.jit
def _write_tail(shares: tl.tensor, tail: tl.tensor, wanted: tl.tensor) -> None:
    place = tl.arange(0, TAIL)
    reading = tl.load(shares + SHARES + place % STREAMS, wanted & (place < 2 * STREAMS), 0.0)
    rounded = reading.to(tail.dtype.element_ty).to(tl.float32)
    tl.store(tail + place, tl.where(place < STREAMS, rounded, reading - rounded), wanted)


@triton.jit
def _write_streams(
    streams: tl.tensor,
    output: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    stride: int,
    output_stride: int,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    LATE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    shares += token * (SHARES + STREAMS * LATE)
    out += token * (STREAMS * HIDDEN + TAIL * LATE)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    streams += token * stride + column
    pdl_wait_and_launch()
    terms: tl.tuple = (tl.load(output + token * output_stride + column, column < HIDDEN),)
    for old in tl.static_range(STREAMS):
        terms += (tl.load(streams + old * HIDDEN, column < HIDDEN),)
    totals: tl.tuple = ()
    for new in tl.static_range(STREAMS):
        total = tl.zeros([BLOCK], tl.float32)
        for term in tl.static_range(STREAMS + 1):
            total += tl.load(shares + term * STREAMS + new) * terms[term].to(tl.float32)
        totals += (total,)
    if LATE:
        _write_tail(shares, out + STREAMS * HIDDEN, tl.program_id(1) == 0)
    # No load may be moved above a store, so the stores come last.
    for new in tl.static_range(STREAMS):
        tl.store(out + new * HIDDEN + column, totals[new], column < HIDDEN)


@triton.jit(do_not_specialize=["tokens"])
def _write_and_project(
    streams: tl.tensor,
    output: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    projection: tl.tensor,
    parts: tl.tensor,
    tokens: int,
    stride: int,
    output_stride: int,
    ROWS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    LATE: tl.constexpr,
) -> None:
    """A program makes some columns of one new stream, and their part of the logits."""
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    new, column = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    token = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row, real = token[:, None], (token < tokens)[:, None]
    inside = real & (column < HIDDEN)
    DTYPE: tl.constexpr = out.dtype.element_ty
    weights = _load_projection(projection + new * HIDDEN + column, column < HIDDEN, DTYPE, ROWS, STREAMS * HIDDEN)
    shares += row * (SHARES + STREAMS * LATE)
    out += row * (STREAMS * HIDDEN + TAIL * LATE)
    pdl_wait_and_launch()
    mixed = tl.load(shares + new, real, 0.0) * tl.load(output + row * output_stride + column, inside, 0.0)
    for old in tl.static_range(STREAMS):
        term = tl.load(streams + row * stride + old * HIDDEN + column, inside, 0.0)
        mixed += tl.load(shares + (old + 1) * STREAMS + new, real, 0.0) * term
    x = mixed.to(DTYPE)
    tl.store(out + new * HIDDEN + column, x, inside)
    _store_part(parts, tl.dot(weights, tl.trans(x)), _squares(x), token, tokens, ROWS)
    if LATE:
        _write_tail(shares, out + STREAMS * HIDDEN, real & (tl.program_id(0) == 0))


def read_streams(streams: Tensor, mixer: StreamMixer) -> tuple[Tensor, Tensor]:
    tokens, columns = len(streams), mixer.projection.shape[1]
    tile = TILES["few" if tokens <= FEW_TOKENS else "some" if tokens <= SOME_TOKENS else "many"]
    count = cdiv(columns, tile.span)
    parts = streams.new_empty(tokens, count, PART.value, dtype=torch.float32)
    launch(
        _project_streams,
        (count, cdiv(tokens, tile.tokens)),
        *(streams, mixer.projection, parts, tokens, streams.stride(0)),
        *(len(mixer.base), columns, tile.tokens, tile.columns, tile.span),
        num_warps=tile.warps,
        pdl=True,
    )
    return _read_by_parts(streams, parts, mixer)


def write_and_read_streams(
    streams: Tensor, output: Tensor, shares: Tensor, mixer: StreamMixer
) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, hidden), tile = output.shape, TILES["few"]
    if tokens > FUSED_TOKENS:
        out = write_streams(streams, output, shares)
        return out, *read_streams(out, mixer)
    out, count = streams.new_empty(streams.shape), reference.STREAMS * cdiv(hidden, tile.columns)
    parts = streams.new_empty(tokens, count, PART.value, dtype=torch.float32)
    launch(
        _write_and_project,
        (count, cdiv(tokens, tile.tokens)),
        *(streams, output, shares, out, mixer.projection, parts, tokens, streams.stride(0), output.stride(0)),
        *(len(mixer.base), hidden, tile.tokens, tile.columns, shares.shape[1] > reference.SHARES),
        num_warps=FUSED_WARPS,
        pdl=True,
    )
    return out, *_read_by_parts(out, parts, mixer)


def _read_by_parts(streams: Tensor, parts: Tensor, mixer: StreamMixer) -> tuple[Tensor, Tensor]:
    (tokens, count, _), hidden = parts.shape, mixer.projection.shape[1] // reference.STREAMS
    x = streams.new_empty(tokens, hidden)
    shares = parts.new_empty(tokens, reference.SHARES * mixer.writes + reference.STREAMS * mixer.late)
    columns = READ_COLUMNS if tokens <= FUSED_TOKENS else WIDE_READ_COLUMNS  # each program sums all the parts
    programs = cdiv(hidden, columns) + mixer.writes
    launch(
        _read_streams,
        (tokens * programs,),
        *(streams, parts, mixer.base, mixer.scale, x, shares, streams.stride(0), mixer.norm_eps, mixer.eps),
        *(hidden, count, power_of_two(count), mixer.iterations, columns, programs, mixer.late),
        num_warps=1,
        pdl=True,
    )
    return x, shares


def read_late(streams: Tensor) -> Tensor:
    tokens, hidden = len(streams), (streams.shape[1] - reference.TAIL) // reference.STREAMS
    x, grid = streams.new_empty(tokens, hidden), (tokens, cdiv(hidden, READ_COLUMNS))
    launch(_only_read_late, grid, streams, x, streams.stride(0), hidden, READ_COLUMNS, num_warps=1, pdl=True)
    return x


def write_streams(streams: Tensor, output: Tensor, shares: Tensor) -> Tensor:
    (tokens, hidden), out = output.shape, streams.new_empty(streams.shape)
    launch(
        _write_streams,
        (tokens, cdiv(hidden, WRITE_COLUMNS)),
        *(streams, output, shares, out, streams.stride(0), output.stride(0), hidden, WRITE_COLUMNS),
        shares.shape[1] > reference.SHARES,
        pdl=True,
    )
    return out
