"""MLA decode on Hopper, warp-specialised in Gluon. Sparse attention shares its loop.

A program has 64 heads of one token. Four warps score a tile of 64 rows. Meanwhile eight others accumulate the tile
before it, half of the columns to each warp group, and then gather the tile after it into the buffer that this frees.

A source of rows is (cache, list, count). The list names each row or, with PAGED, each page of 64 rows.
With `scales`, the first source has eight bits and the second is empty. Its rows then come through registers.

With SHARING, the 64 heads are instead those of that many tokens, each of which sees its own part of both lists.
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

WARPS = 8  # to launch with: those that accumulate
TILE = gl.constexpr(64)  # heads, rows of a tile, and the RoPE dimensions
RANK = gl.constexpr(512)
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))
LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
BY_ROW = gl.constexpr(gl.SliceLayout(1, COPIES.value))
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
    in_first = tile < gl.cdiv(first_count, TILE)
    index = gl.where(in_first, tile, tile - gl.cdiv(first_count, TILE))
    return in_first, index, gl.where(in_first, first_count, second_count) - index * TILE


@gluon.jit
def _list(tile: gl.tensor, first: gl.tuple, second: gl.tuple, PAGED: gl.constexpr) -> gl.tensor:
    """The list's entry for each row of the tile, or -1."""
    in_first, index, remaining = _locate(tile, first[2], second[2])
    places = gl.arange(0, TILE, BY_ROW)
    entries = (index * TILE + places) // (TILE if PAGED else 1)
    return gl.load(gl.where(in_first, first[1], second[1]) + entries, places < remaining, -1)


@gluon.jit
def _rows(listed: gl.tensor, PAGED: gl.constexpr) -> gl.tensor:
    rows = listed.to(gl.int64)
    if PAGED:
        rows = rows * TILE + gl.arange(0, TILE, BY_ROW)
    return rows


@gluon.jit
def _load_eight_bit(
    cache: gl.tensor, scales: gl.tensor, listed: gl.tensor, ROPE_DIM: gl.constexpr, PAGED: gl.constexpr
) -> gl.tuple:
    """For each part of the rows: its values, and their scales."""
    PARTS: gl.constexpr = 2 if ROPE_DIM else 1
    rows, real, parts = _rows(listed, PAGED)[:, None], (listed >= 0)[:, None], ()
    for part in gl.static_range(PARTS):
        columns = part * RANK + gl.arange(0, ROPE_DIM if part else RANK, gl.SliceLayout(0, COPIES))
        values = gl.load(cache + rows * (RANK + ROPE_DIM) + columns[None, :], real, 0.0)
        parts += ((values, gl.load(scales + rows * PARTS + part, real, 0.0)),)  # type: ignore[assignment]
    return parts


@gluon.jit
def _store_widened(tile: gl.tensor, parts: gl.tuple, buffers: gl.tuple) -> None:
    for part in gl.static_range(len(parts)):
        widened = parts[part][0].to(gl.float16).to(gl.float32) * parts[part][1]
        buffers[part].index(tile % 2).store(widened.to(buffers[part].dtype))
    fence_async_shared()
    barrier()
    async_copy.mbarrier_arrive(buffers[2].index(tile % 2), increment_count=False)  # also when the queries are there


@gluon.jit
def _gather(
    tile: gl.tensor,
    first: gl.tuple,
    second: gl.tuple,
    listed: gl.tensor,
    buffers: gl.tuple,
    ROPE_DIM: gl.constexpr,
    PAGED: gl.constexpr,
) -> None:
    keys, rope_keys, signals = buffers
    rows = _rows(listed, PAGED)
    starts = gl.where(_locate(tile, first[2], second[2])[0], first[0], second[0]) + rows * (RANK + ROPE_DIM)
    _copy(keys.index(tile % 2), starts, listed >= 0)
    if ROPE_DIM:
        _copy(rope_keys.index(tile % 2), starts + RANK, listed >= 0)
    async_copy.mbarrier_arrive(signals.index(tile % 2), increment_count=False)


@gluon.jit
def _own_part(ranges: gl.tensor, tokens: gl.tensor, SHARING: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Where each head's part of a list begins and ends, counted from the first token's."""
    token = gl.minimum(gl.arange(0, TILE, gl.SliceLayout(1, LOGITS)) // (TILE // SHARING), tokens - 1)
    begin = gl.load(ranges + 2 * token) - gl.load(ranges)
    return begin, begin + gl.load(ranges + 2 * token + 1)


@gluon.jit
def _score(
    queries: gl.tuple,
    buffers: gl.tuple,
    handed: gl.tuple,
    counts: gl.tuple,
    parts: gl.tuple,
    scale: gl.tensor,
    ROPE_DIM: gl.constexpr,
    SHARING: gl.constexpr,
) -> None:
    keys, rope_keys, signals = buffers
    shared_weights, shared_decay, shared_max, shared_total = handed
    row_max = gl.full([TILE], -1e30, gl.float32, gl.SliceLayout(1, LOGITS))  # finite, so that differences are not NaN
    total, places = gl.zeros_like(row_max), gl.arange(0, TILE, gl.SliceLayout(0, LOGITS))
    if SHARING:
        first, second = _own_part(parts[0], parts[2], SHARING), _own_part(parts[1], parts[2], SHARING)
    for tile in range(gl.cdiv(counts[0], TILE) + gl.cdiv(counts[1], TILE)):
        mbarrier.wait(signals.index(tile % 2), tile // 2 % 2)
        fence_async_shared()
        logits = gl.zeros([TILE, TILE], gl.float32, LOGITS)
        logits = warpgroup_mma(queries[0], keys.index(tile % 2).permute((1, 0)), logits, use_acc=False, is_async=True)
        if ROPE_DIM:
            logits = warpgroup_mma(queries[1], rope_keys.index(tile % 2).permute((1, 0)), logits, is_async=True)
        logits = warpgroup_mma_wait(0, deps=[logits])
        in_first, index, remaining = _locate(tile, counts[0], counts[1])
        if SHARING:
            begin = gl.where(in_first, first[0], second[0]) - index * TILE
            end = gl.where(in_first, first[1], second[1]) - index * TILE
            seen = (places[None, :] >= begin[:, None]) & (places[None, :] < end[:, None])
            logits = gl.where(seen, logits, float("-inf"))
        elif remaining < TILE:
            logits = gl.where((places < remaining)[None, :], logits, float("-inf"))
        new_max = gl.maximum(row_max, gl.max(logits, 1) * scale)
        weights, decay = gl.exp2(logits * scale - new_max[:, None]), gl.exp2(row_max - new_max)
        mbarrier.wait(signals.index(USED), (tile + 1) % 2)
        shared_weights.store(weights.to(shared_weights.dtype))
        shared_decay.store(decay)
        fence_async_shared()
        barrier()
        mbarrier.arrive(signals.index(WRITTEN))
        row_max, total = new_max, total * decay + gl.sum(weights, 1)
    shared_max.store(row_max)
    shared_total.store(total)


@gluon.jit
def _accumulate(
    first: gl.tuple,
    second: gl.tuple,
    scales: gl.tensor,
    buffers: gl.tuple,
    handed: gl.tuple,
    ROPE_DIM: gl.constexpr,
    PAGED: gl.constexpr,
) -> tuple[gl.tensor]:
    keys, _, signals = buffers
    tiles, acc = gl.cdiv(first[2], TILE) + gl.cdiv(second[2], TILE), gl.zeros([TILE, RANK], gl.float32, SUMS)
    if scales is not None:
        listed = _list(2, first, second, PAGED)
    for tile in range(tiles):
        if scales is None:
            listed = _list(tile + 2, first, second, PAGED)
        else:
            parts = _load_eight_bit(first[0], scales, listed, ROPE_DIM, PAGED)
            listed = _list(tile + 3, first, second, PAGED)
        mbarrier.wait(signals.index(WRITTEN), tile % 2)
        acc = warpgroup_mma(handed[0], keys.index(tile % 2), acc * handed[1].load(BY_HEAD)[:, None])
        barrier()
        mbarrier.arrive(signals.index(USED))
        if tile + 2 < tiles:
            if scales is None:
                _gather(tile + 2, first, second, listed, buffers, ROPE_DIM, PAGED)
            else:
                _store_widened(tile + 2, parts, buffers)
    return (acc,)


@gluon.jit
def attend_tiles(
    q: gl.tensor,
    q_rope: gl.tensor,
    first: gl.tuple,
    second: gl.tuple,
    scales: gl.tensor,
    scale: gl.tensor,
    ROPE_DIM: gl.constexpr,
    PAGED: gl.constexpr,
    parts: gl.tuple = None,
    SHARING: gl.constexpr = 0,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The softmax's weighted sum of rows, its largest logit, and its denominator, both sums relative to that logit.

    Queries are each head's address, laid out as `BY_ROW`. `scale` is positive, and gives logits to the base 2.
    With SHARING, `parts` are the addresses of the first token's range in each source, and the number of tokens.
    """
    dtype: gl.constexpr = q.dtype.element_ty
    listed = _list(0, first, second, PAGED), _list(1, first, second, PAGED)
    queries = (
        gl.allocate_shared_memory(dtype, [TILE, RANK], MATRIX),
        gl.allocate_shared_memory(dtype, [TILE, TILE], MATRIX),
    )
    signals = gl.allocate_shared_memory(gl.int64, [4, 1], mbarrier.MBarrierLayout())
    buffers = (
        gl.allocate_shared_memory(dtype, [2, TILE, RANK], MATRIX),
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

    every = head_range(BY_ROW) >= 0
    _copy(queries[0], q, every)
    if ROPE_DIM:
        _copy(queries[1], q_rope, every)
    if scales is not None:
        loaded = (
            _load_eight_bit(first[0], scales, listed[0], ROPE_DIM, PAGED),
            _load_eight_bit(first[0], scales, listed[1], ROPE_DIM, PAGED),
        )
    for tile in gl.static_range(2):
        if scales is None:
            _gather(gl.to_tensor(tile), first, second, listed[tile], buffers, ROPE_DIM, PAGED)
        else:
            _store_widened(gl.to_tensor(tile), loaded[tile], buffers)
    async_copy.commit_group()
    (acc,) = gl.warp_specialize(
        [
            (_accumulate, (first, second, scales, buffers, handed, ROPE_DIM, PAGED)),
            (_score, (queries, buffers, handed, (first[2], second[2]), parts, scale, ROPE_DIM, SHARING)),
        ],
        [4],
        [120],
    )
    # With fewer than two tiles, nobody has waited for the first copies, nor for their signals' arrival.
    async_copy.wait_group(0)
    for tile in gl.static_range(2):
        mbarrier.wait(signals.index(tile), 0, pred=gl.cdiv(first[2], TILE) + gl.cdiv(second[2], TILE) <= tile)
    row_max, total = handed[2].load(BY_HEAD), handed[3].load(BY_HEAD)
    barrier()
    for signal in gl.static_range(4):
        mbarrier.invalidate(signals.index(signal))
    return acc, row_max, total


@gluon.jit
def store_output(out: gl.tensor, acc: gl.tensor, total: gl.tensor, rows: gl.tensor = TILE) -> None:
    """out: the first of these contiguous rows. Any row or sink makes `total` about 1 or more; without one it is 0."""
    means = (acc * (1 / gl.maximum(total, 0.5))[:, None]).to(out.dtype.element_ty)
    row, columns = head_range(BY_ROW)[:, None], gl.arange(0, RANK, gl.SliceLayout(0, COPIES))[None, :]
    gl.store(out + row * RANK + columns, gl.convert_layout(means, COPIES), row < rows)


@gluon.jit(do_not_specialize=["table_stride"])
def _mla_decode_hopper(
    q_latent: gl.tensor,
    q_rope: gl.tensor,
    rope_stride: gl.tensor,
    rope_head_stride: gl.tensor,
    cache: gl.tensor,
    scales: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    splits: gl.tensor,
    partial: gl.tensor,
    lse: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
    ROPE_DIM: gl.constexpr,
) -> None:
    split, first_head = (gl.program_id(0) // (HEADS // TILE)).to(gl.int64), gl.program_id(0) % (HEADS // TILE) * TILE
    token = gl.load(splits + 4 * split).to(gl.int64)
    if token >= 0:  # the others need not wait, since the first split is always used and does
        start, end = gl.load(splits + 4 * split + 2), gl.load(splits + 4 * split + 3)
        pages = page_table + gl.load(splits + 4 * split + 1).to(gl.int64) * table_stride + start // TILE
        heads = first_head + head_range(BY_ROW)
        queries = q_latent + (token * HEADS + heads) * RANK
        rope = q_rope + token * rope_stride + heads * rope_head_stride
        rows, no_rows = (cache, pages, end - start), (cache, pages, start * 0)
        pdl_wait_and_launch()
        acc, row_max, total = attend_tiles(queries, rope, rows, no_rows, scales, scale, ROPE_DIM, True)
        gl.store(lse + split * HEADS + first_head + head_range(BY_HEAD), row_max + gl.log2(total))
        store_output(partial + (split * HEADS + first_head) * RANK, acc, total)


def attend(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: CacheRows,
    batch: Batch,
    splits: Tensor,
    partial: Tensor,
    lse: Tensor,
    scale: float,
) -> None:
    """Splits start at multiples of 64, and `scale` gives logits to the base 2."""
    most, heads = lse.shape
    launch(
        _mla_decode_hopper,
        (most * heads // TILE.value,),
        *(
            q_latent,
            q_rope,
            *q_rope.stride()[:2],
            cache.values,
            cache.scales,
            batch.page_table,
            batch.page_table.stride(0),
        ),
        *(splits, partial, lse, scale, heads, q_rope.shape[2]),
        pdl=True,
        num_warps=WARPS,
    )
