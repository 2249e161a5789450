"""The inner loop of absorbed attention on Hopper, in Gluon, where warps can be given different jobs.

A program has 64 heads of one token. Four warps score a tile of 64 rows. Meanwhile eight others add up the tile before
it, half of the columns to each warp group, and then gather the tile after it into the buffer that this frees.

A source of rows is (cache, list, count). The list names each row or, with PAGED, each page of 64 rows.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from latentserve.ops.batch import Batch
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.runtime.launch import launch
from latentserve.ops.runtime.pdl import pdl_wait_and_launch

WARPS = 8  # to launch with: those that add up
TILE = gl.constexpr(64)  # heads, rows of a tile, and the rotary width
WIDTH = gl.constexpr(512)
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))
LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
BY_HEAD = gl.constexpr(gl.SliceLayout(1, SUMS.value))
MATRIX = gl.constexpr(gl.NVMMASharedLayout(128, 16))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Signals 0 and 1 say that a buffer's tile has arrived; these, that a tile's weights are written, and used up.
WRITTEN, USED = gl.constexpr(2), gl.constexpr(3)

# Gluon's names differ among the Triton releases that we support.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def head_range(layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, TILE, layout).to(gl.int64)


@gluon.jit
def _copy(buffer: gl.shared_memory_descriptor, starts: gl.tensor, real: gl.tensor) -> None:
    """Start copying a row from each of these addresses. The rows that are not real become zeros."""
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, COPIES))
    _async_load(buffer, starts[:, None] + columns[None, :], real[:, None], ".cg")


@gluon.jit
def _locate(tile: gl.tensor, first_count: gl.tensor, second_count: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Whether the tile is of the first source, its index there, and how many rows remain from its start on."""
    early = tile < gl.cdiv(first_count, TILE)
    index = gl.where(early, tile, tile - gl.cdiv(first_count, TILE))
    return early, index, gl.where(early, first_count, second_count) - index * TILE


@gluon.jit
def _list(tile: gl.tensor, first: gl.tuple, second: gl.tuple, PAGED: gl.constexpr) -> gl.tensor:
    """The list's entry for each row of the tile, or -1."""
    early, index, remaining = _locate(tile, first[2], second[2])
    places = gl.arange(0, TILE, gl.SliceLayout(1, COPIES))
    entries = (index * TILE + places) // (TILE if PAGED else 1)
    return gl.load(gl.where(early, first[1], second[1]) + entries, places < remaining, -1)


@gluon.jit
def _gather(
    tile: gl.tensor,
    first: gl.tuple,
    second: gl.tuple,
    listed: gl.tensor,
    buffers: gl.tuple,
    ROTARY: gl.constexpr,
    PAGED: gl.constexpr,
) -> None:
    keys, rotary_keys, signals = buffers
    rows = listed.to(gl.int64)
    if PAGED:
        rows = rows * TILE + gl.arange(0, TILE, gl.SliceLayout(1, COPIES))
    starts = gl.where(_locate(tile, first[2], second[2])[0], first[0], second[0]) + rows * (WIDTH + ROTARY)
    _copy(keys.index(tile % 2), starts, listed >= 0)
    if ROTARY:
        _copy(rotary_keys.index(tile % 2), starts + WIDTH, listed >= 0)
    async_copy.mbarrier_arrive(signals.index(tile % 2), increment_count=False)


@gluon.jit
def _score(
    queries: gl.tuple, buffers: gl.tuple, handed: gl.tuple, counts: gl.tuple, scale: gl.tensor, ROTARY: gl.constexpr
) -> None:
    keys, rotary_keys, signals = buffers
    shared_weights, shared_decay, shared_top, shared_total = handed
    top = gl.full([TILE], -1e30, gl.float32, gl.SliceLayout(1, LOGITS))  # finite, so that differences are not NaN
    total, places = gl.zeros_like(top), gl.arange(0, TILE, gl.SliceLayout(0, LOGITS))
    for tile in range(gl.cdiv(counts[0], TILE) + gl.cdiv(counts[1], TILE)):
        mbarrier.wait(signals.index(tile % 2), tile // 2 % 2)
        fence_async_shared()
        logits = gl.zeros([TILE, TILE], gl.float32, LOGITS)
        logits = warpgroup_mma(queries[0], keys.index(tile % 2).permute((1, 0)), logits, use_acc=False, is_async=True)
        if ROTARY:
            logits = warpgroup_mma(queries[1], rotary_keys.index(tile % 2).permute((1, 0)), logits, is_async=True)
        logits = warpgroup_mma_wait(0, deps=[logits])
        remaining = _locate(tile, counts[0], counts[1])[2]
        if remaining < TILE:
            logits = gl.where((places < remaining)[None, :], logits, float("-inf"))
        new_top = gl.maximum(top, gl.max(logits, 1) * scale)
        weights, decay = gl.exp2(logits * scale - new_top[:, None]), gl.exp2(top - new_top)
        mbarrier.wait(signals.index(USED), (tile + 1) % 2)
        shared_weights.store(weights.to(shared_weights.dtype))
        shared_decay.store(decay)
        fence_async_shared()
        barrier()
        mbarrier.arrive(signals.index(WRITTEN))
        top, total = new_top, total * decay + gl.sum(weights, 1)
    shared_top.store(top)
    shared_total.store(total)


@gluon.jit
def _add_up(
    first: gl.tuple, second: gl.tuple, buffers: gl.tuple, handed: gl.tuple, ROTARY: gl.constexpr, PAGED: gl.constexpr
) -> tuple[gl.tensor]:
    keys, _, signals = buffers
    tiles, weighted = gl.cdiv(first[2], TILE) + gl.cdiv(second[2], TILE), gl.zeros([TILE, WIDTH], gl.float32, SUMS)
    for tile in range(tiles):
        listed = _list(tile + 2, first, second, PAGED)
        mbarrier.wait(signals.index(WRITTEN), tile % 2)
        weighted = warpgroup_mma(handed[0], keys.index(tile % 2), weighted * handed[1].load(BY_HEAD)[:, None])
        barrier()
        mbarrier.arrive(signals.index(USED))
        if tile + 2 < tiles:
            _gather(tile + 2, first, second, listed, buffers, ROTARY, PAGED)
    return (weighted,)


@gluon.jit
def attend_tiles(
    q: gl.tuple,
    q_rotary: gl.tuple,
    first: gl.tuple,
    second: gl.tuple,
    scale: gl.tensor,
    ROTARY: gl.constexpr,
    PAGED: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The softmax's weighted sum of rows, its top logit, and its denominator, both sums relative to that top.

    Queries are (first head's address, head stride). `scale` is positive, and gives logits to the base 2.
    """
    dtype: gl.constexpr = q[0].dtype.element_ty
    listed = _list(0, first, second, PAGED), _list(1, first, second, PAGED)
    queries = (
        gl.allocate_shared_memory(dtype, [TILE, WIDTH], MATRIX),
        gl.allocate_shared_memory(dtype, [TILE, TILE], MATRIX),
    )
    signals = gl.allocate_shared_memory(gl.int64, [4, 1], mbarrier.MBarrierLayout())
    buffers = (
        gl.allocate_shared_memory(dtype, [2, TILE, WIDTH], MATRIX),
        gl.allocate_shared_memory(dtype, [2, TILE, TILE], MATRIX),
        signals,
    )
    handed = (
        gl.allocate_shared_memory(dtype, [TILE, TILE], MATRIX),
        gl.allocate_shared_memory(gl.float32, [TILE], VECTOR),
        gl.allocate_shared_memory(gl.float32, [TILE], VECTOR),
        gl.allocate_shared_memory(gl.float32, [TILE], VECTOR),
    )
    for signal in gl.static_range(4):
        mbarrier.init(signals.index(signal), 32 * gl.num_warps() if signal < WRITTEN else 1)
    barrier()

    heads = head_range(gl.SliceLayout(1, COPIES))
    _copy(queries[0], q[0] + heads * q[1], heads >= 0)
    if ROTARY:
        _copy(queries[1], q_rotary[0] + heads * q_rotary[1], heads >= 0)
    for tile in gl.static_range(2):
        _gather(gl.to_tensor(tile), first, second, listed[tile], buffers, ROTARY, PAGED)
    async_copy.commit_group()
    (weighted,) = gl.warp_specialize(
        [
            (_add_up, (first, second, buffers, handed, ROTARY, PAGED)),
            (_score, (queries, buffers, handed, (first[2], second[2]), scale, ROTARY)),
        ],
        [4],
        [120],
    )
    # With fewer than two tiles, nobody has waited for the first copies, nor for their signals' arrival.
    async_copy.wait_group(0)
    for tile in gl.static_range(2):
        mbarrier.wait(signals.index(tile), 0, pred=gl.cdiv(first[2], TILE) + gl.cdiv(second[2], TILE) <= tile)
    top, total = handed[2].load(BY_HEAD), handed[3].load(BY_HEAD)
    barrier()
    for signal in gl.static_range(4):
        mbarrier.invalidate(signals.index(signal))
    return weighted, top, total


@gluon.jit
def store_means(out: gl.tensor, weighted: gl.tensor, total: gl.tensor) -> None:
    """out: the first of 64 contiguous rows. Any row or sink makes `total` about 1 or more; without one it is 0."""
    means = (weighted * (1 / gl.maximum(total, 0.5))[:, None]).to(out.dtype.element_ty)
    out += head_range(gl.SliceLayout(1, COPIES))[:, None] * WIDTH
    gl.store(out + gl.arange(0, WIDTH, gl.SliceLayout(0, COPIES))[None, :], gl.convert_layout(means, COPIES))


@gluon.jit(do_not_specialize=["table_stride"])
def _attend_pieces(
    q_latent: gl.tensor,
    q_rotary: gl.tensor,
    rotary_stride: gl.tensor,
    rotary_head_stride: gl.tensor,
    cache: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    pieces: gl.tensor,
    partial: gl.tensor,
    log_sums: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    piece, first_head = (gl.program_id(0) // (HEADS // TILE)).to(gl.int64), gl.program_id(0) % (HEADS // TILE) * TILE
    token = gl.load(pieces + 4 * piece).to(gl.int64)
    if token >= 0:  # the others need not wait, since the first piece is always used and does
        start, end = gl.load(pieces + 4 * piece + 2), gl.load(pieces + 4 * piece + 3)
        pages = page_table + gl.load(pieces + 4 * piece + 1).to(gl.int64) * table_stride + start // TILE
        queries = q_latent + (token * HEADS + first_head) * WIDTH, WIDTH
        rotary = q_rotary + token * rotary_stride + first_head * rotary_head_stride, rotary_head_stride
        rows, no_rows = (cache, pages, end - start), (cache, pages, start * 0)
        pdl_wait_and_launch()
        weighted, top, total = attend_tiles(queries, rotary, rows, no_rows, scale, TILE, True)
        gl.store(log_sums + piece * HEADS + first_head + head_range(BY_HEAD), top + gl.log2(total))
        store_means(partial + (piece * HEADS + first_head) * WIDTH, weighted, total)


def attend(
    q_latent: Tensor,
    q_rotary: Tensor,
    cache: CacheRows,
    batch: Batch,
    pieces: Tensor,
    partial: Tensor,
    log_sums: Tensor,
    scale: float,
) -> None:
    """Pieces start at multiples of 64, and `scale` gives logits to the base 2."""
    most, heads = log_sums.shape
    launch(
        _attend_pieces,
        (most * heads // TILE.value,),
        *(q_latent, q_rotary, *q_rotary.stride()[:2], cache.values, batch.page_table, batch.page_table.stride(0)),
        *(pieces, partial, log_sums, scale, heads),
        pdl=True,
        num_warps=WARPS,
    )
