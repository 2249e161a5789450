"""Attention over selected rows for Hopper, in Gluon, where the layouts are ours to choose.

A program has 64 heads of one token and two warp groups. Each group scores half of a tile's rows and accumulates half
of the output's columns; plain Triton would have both score all rows. The next tile is gathered meanwhile.
"""

import math
from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from latentserve.ops.kernels.launch import INTERPRETED, card, launch
from latentserve.ops.kernels.overlap import wait_for_inputs
from latentserve.ops.sparse_attention import Source

TILE = gl.constexpr(64)  # heads, rows of a tile, and the rotary width
WIDTH = gl.constexpr(512)
LOG2_E = gl.constexpr(math.log2(math.e))
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
# With fewer programs than this share of the multiprocessors, sharing out each token's rows is faster.
LEAST_OCCUPANCY = 0.5

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7


@gluon.jit
def _copy(buffer: gl.shared_memory_descriptor, starts: gl.tensor, real: gl.tensor) -> None:
    """Start copying a row from each of these addresses. The rows that are not real become zeros."""
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, COPIES))
    async_copy.async_copy_global_to_shared(buffer, starts[:, None] + columns[None, :], real[:, None], ".cg")


@gluon.jit
def _locate(tile: gl.tensor, first: gl.tuple, second: gl.tuple) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The tile's cache, its list of rows, and how many rows remain from there on. A source is (cache, list, count)."""
    first_tiles = gl.cdiv(first[2], TILE)
    early = tile < first_tiles
    done = gl.where(early, tile, tile - first_tiles) * TILE
    values, rows = gl.where(early, first[0], second[0]), gl.where(early, first[1], second[1])
    return values, rows + done, gl.where(early, first[2], second[2]) - done


@gluon.jit
def _list(tile: gl.tensor, first: gl.tuple, second: gl.tuple) -> gl.tensor:
    _, rows, remaining = _locate(tile, first, second)
    places = gl.arange(0, TILE, gl.SliceLayout(1, COPIES))
    return gl.load(rows + places, places < remaining, -1)


@gluon.jit
def _gather(
    tile: gl.tensor,
    first: gl.tuple,
    second: gl.tuple,
    rows: gl.tensor,
    keys: gl.shared_memory_descriptor,
    rotary: gl.shared_memory_descriptor,
    ROTARY: gl.constexpr,
) -> None:
    starts = _locate(tile, first, second)[0] + rows.to(gl.int64) * (WIDTH + ROTARY)
    _copy(keys.index(tile % 2), starts, rows >= 0)
    if ROTARY:
        _copy(rotary.index(tile % 2), starts + WIDTH, rows >= 0)
    async_copy.commit_group()


@gluon.jit(do_not_specialize_on_alignment=["rows", "ranges", "other_rows", "other_ranges"])
def _attend_hopper(
    q: gl.tensor,
    q_token_stride: gl.tensor,
    q_head_stride: gl.tensor,
    q_rotary: gl.tensor,
    rotary_token_stride: gl.tensor,
    rotary_head_stride: gl.tensor,
    values: gl.tensor,
    rows: gl.tensor,
    ranges: gl.tensor,
    other_values: gl.tensor,
    other_rows: gl.tensor,
    other_ranges: gl.tensor,
    scale: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    HEADS: gl.constexpr,
    ROTARY: gl.constexpr,
) -> None:
    wait_for_inputs()
    dtype: gl.constexpr = q.dtype.element_ty
    token, first_head = (gl.program_id(0) // (HEADS // TILE)).to(gl.int64), gl.program_id(0) % (HEADS // TILE) * TILE
    first = values, rows + gl.load(ranges + token * 2), gl.load(ranges + token * 2 + 1)
    if other_values is None:
        second = first[0], first[1], first[2] * 0
    else:
        second = other_values, other_rows + gl.load(other_ranges + token * 2), gl.load(other_ranges + token * 2 + 1)
    listed = _list(0, first, second)

    queries = gl.allocate_shared_memory(dtype, [TILE, WIDTH], SHARED)
    rotary_queries = gl.allocate_shared_memory(dtype, [TILE, TILE], SHARED)
    keys = gl.allocate_shared_memory(dtype, [2, TILE, WIDTH], SHARED)
    rotary_keys = gl.allocate_shared_memory(dtype, [2, TILE, TILE], SHARED)
    shared_weights = gl.allocate_shared_memory(dtype, [TILE, TILE], SHARED)
    heads = (first_head + gl.arange(0, TILE, gl.SliceLayout(1, COPIES))).to(gl.int64)
    _copy(queries, q + token * q_token_stride + heads * q_head_stride, heads >= 0)
    if ROTARY:
        _copy(rotary_queries, q_rotary + token * rotary_token_stride + heads * rotary_head_stride, heads >= 0)
    _gather(0, first, second, listed, keys, rotary_keys, ROTARY)
    listed = _list(1, first, second)

    top = gl.full([TILE], -1e30, gl.float32, gl.SliceLayout(1, LOGITS))
    # The denominator is summed across threads only at the end.
    totals, weighted = gl.zeros([TILE, TILE], gl.float32, LOGITS), gl.zeros([TILE, WIDTH], gl.float32, SUMS)
    places = gl.arange(0, TILE, gl.SliceLayout(0, LOGITS))
    for tile in range(gl.cdiv(first[2], TILE) + gl.cdiv(second[2], TILE)):
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()  # this tile has arrived, and nobody still reads the other buffer
        held = keys.index(tile % 2)
        logits = warpgroup_mma(queries, held.permute((1, 0)), gl.zeros_like(totals), use_acc=False, is_async=True)
        if ROTARY:
            logits = warpgroup_mma(rotary_queries, rotary_keys.index(tile % 2).permute((1, 0)), logits, is_async=True)
        _gather(tile + 1, first, second, listed, keys, rotary_keys, ROTARY)
        listed = _list(tile + 2, first, second)
        logits = warpgroup_mma_wait(0, deps=[logits])

        logits = gl.where((places < _locate(tile, first, second)[2])[None, :], logits * scale, float("-inf"))
        new_top = gl.maximum(top, gl.max(logits, 1))
        weights, decay = gl.exp2(logits - new_top[:, None]), gl.exp2(top - new_top)
        shared_weights.store(weights.to(dtype))
        top, totals = new_top, totals * decay[:, None] + weights
        weighted *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS), assert_trivial=True)[:, None]
        fence_async_shared()
        barrier()
        weighted = warpgroup_mma(shared_weights, held, weighted)
    async_copy.wait_group(0)
    barrier()  # the buffers' memory is reused below

    total = gl.sum(totals, 1)
    if sinks is not None:
        total += gl.exp2(gl.load(sinks + first_head + gl.arange(0, TILE, gl.SliceLayout(1, LOGITS))) * LOG2_E - top)
    weighted *= gl.convert_layout(1 / gl.maximum(total, 1.0), gl.SliceLayout(1, SUMS), assert_trivial=True)[:, None]
    out += (token * HEADS + heads)[:, None] * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, COPIES))[None, :]
    gl.store(out, gl.convert_layout(weighted.to(dtype), COPIES))


def suits(q: Tensor, q_rotary: Tensor | None, sources: Sequence[Source], decode_size: int | None) -> bool:
    _, heads, width = q.shape
    blocks, rest = divmod(heads, TILE.value)
    return (
        not INTERPRETED
        and card().capability == 90
        and (rest, width) == (0, WIDTH.value)
        and (q_rotary is None or q_rotary.shape[2] == TILE.value)
        and all(cache.scales is None for cache, _ in sources)
        and (decode_size is None or decode_size * blocks >= LEAST_OCCUPANCY * card().multiprocessors)
    )


def attend(
    q: Tensor, q_rotary: Tensor | None, sources: Sequence[Source], scale: float, sinks: Tensor | None, out: Tensor
) -> None:
    """`scale` gives logits to the base 2."""
    tokens, heads, _ = q.shape
    lists = [each for cache, selection in sources for each in (cache.values, *selection)]
    rotary = (None, 0, 0) if q_rotary is None else (q_rotary, *q_rotary.stride()[:2])
    launch(
        _attend_hopper,
        (tokens * heads // TILE.value,),
        *(q, *q.stride()[:2], *rotary, *lists, *[None] * (6 - len(lists)), scale, sinks, out),
        *(heads, 0 if q_rotary is None else TILE.value),
        early=True,
        num_warps=8,
    )
