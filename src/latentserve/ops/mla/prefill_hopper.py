"""One pass of MLA prefill on Hopper, warp-specialised in Gluon.

One warp feeds keys and values to shared memory by TMA. Two warp groups take half of the queries each,
and each runs its softmax while the tensor cores multiply its previous tile's values.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from latentserve.ops.mla.decode_hopper import barrier, tma_load
from latentserve.ops.mla.tiles import AttentionTile
from latentserve.ops.runtime.launch import launch

ROWS = gl.constexpr(64)  # queries of a warp group
CHUNK = gl.constexpr(64)  # queries and keys are held in chunks of this many columns; any RoPE part is the last
_SWIZZLED = gl.NVMMASharedLayout(128, 16)
SHARED = gl.constexpr(_SWIZZLED)
COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
BY_COLUMN = gl.constexpr(gl.SliceLayout(0, COPIES.value))
# A score, or minus infinity if its bit is clear. Written as `where`, the predicates get packed, which costs more.
_HIDE = gl.constexpr(
    "{ .reg .pred p; .reg .b32 t; and.b32 t, $2, $3; setp.ne.b32 p, t, 0; selp.b32 $0, $1, 0xFF800000, p; }"
)


@gluon.jit
def _feed(sources: gl.tuple, keys: gl.tuple, values: gl.tuple, block: gl.tensor, NOPE: gl.constexpr) -> None:
    """`keys` and `values` are queues: buffers, and for each stage a "filled" and an "emptied" barrier."""
    nope_source, rope_source, value_source = sources
    KEYS: gl.constexpr = value_source.block_type.shape[0]
    V_DIM: gl.constexpr = value_source.block_type.shape[1]
    STAGES: gl.constexpr = values[0].shape[0]
    CHUNKS: gl.constexpr = keys[0].shape[0] // STAGES
    column, first_row = gl.program_id(1) * (NOPE + V_DIM), gl.load(block + 3)
    for tile in range(gl.cdiv(gl.load(block + 5), KEYS)):
        stage, phase, row = tile % STAGES, tile // STAGES & 1 ^ 1, first_row + tile * KEYS
        mbarrier.wait(keys[2].index(stage), phase)
        filled = keys[1].index(stage)
        mbarrier.expect(filled, CHUNKS * nope_source.block_type.nbytes)
        for chunk in gl.static_range(NOPE // CHUNK):
            target = keys[0].index(stage * CHUNKS + chunk)
            tma_load(nope_source, [row, column + chunk * CHUNK], filled, target)
        if CHUNKS > NOPE // CHUNK:
            tma_load(rope_source, [row, 0], filled, keys[0].index((stage + 1) * CHUNKS - 1))
        mbarrier.wait(values[2].index(stage), phase)
        filled = values[1].index(stage)
        mbarrier.expect(filled, value_source.block_type.nbytes)
        tma_load(value_source, [row, column + NOPE], filled, values[0].index(stage))


@gluon.jit
def _await(queue: gl.tuple, tile: gl.tensor) -> None:
    STAGES: gl.constexpr = queue[1].shape[0]
    mbarrier.wait(queue[1].index(tile % STAGES), tile // STAGES & 1)


@gluon.jit
def _start_scores(queries: gl.tensor, keys: gl.tuple, tile: gl.tensor, SCORES: gl.constexpr) -> gl.tensor:
    CHUNKS: gl.constexpr = queries.shape[0]
    STAGES: gl.constexpr = keys[1].shape[0]
    KEYS: gl.constexpr = keys[0].shape[1]
    _await(keys, tile)
    scores = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    for chunk in gl.static_range(CHUNKS):
        held = keys[0].index(tile % STAGES * CHUNKS + chunk).permute((1, 0))
        scores = warpgroup_mma(queries.index(chunk), held, scores, use_acc=chunk > 0, is_async=True)
    return scores


@gluon.jit
def _start_values(probs: gl.tensor, values: gl.tuple, tile: gl.tensor, acc: gl.tensor) -> gl.tensor:
    STAGES: gl.constexpr = values[1].shape[0]
    _await(values, tile)
    return warpgroup_mma(probs, values[0].index(tile % STAGES), acc, is_async=True)


@gluon.jit
def _release(queue: gl.tuple, tile: gl.tensor) -> None:
    mbarrier.arrive(queue[2].index(tile % queue[2].shape[0]))


@gluon.jit
def _mask_words(mask: gl.tensor, real: gl.tensor, tile: gl.tensor, WORDS: gl.constexpr) -> gl.tuple:
    return [gl.load(mask + tile * WORDS + word, real, 0) for word in (0, 1, 2, 3)[:WORDS]]


@gluon.jit
def _softmax(
    scores: gl.tensor,
    row_max: gl.tensor,
    total: gl.tensor,
    words: gl.tuple,
    position: gl.tensor,
    scale: gl.tensor,
    CAUSAL: gl.constexpr,
) -> gl.tuple:
    """`position` is each query's own, counted from the tile's first key. `words`, if any, have a bit for each key."""
    keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    if len(words) > 0:
        # The compiler knows which word a register's key is in, so these choices cost no instruction.
        bits = words[0][:, None] + gl.zeros_like(keys)
        for word in gl.static_range(1, len(words)):
            bits = gl.where(keys // 32 == word, words[word][:, None], bits)
        scores = gl.inline_asm_elementwise(_HIDE, "=r,r,r,r", [scores, bits, 1 << keys % 32], gl.float32, True, 1)
    elif CAUSAL:
        scores = gl.where(keys <= position[:, None], scores, float("-inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    probs, decay = gl.exp2(scores * scale - new_max[:, None]), gl.exp2(row_max - new_max)
    return probs, decay, new_max, total * decay + gl.sum(probs, 1)


@gluon.jit
def _consume(
    HALF: gl.constexpr,
    tensors: gl.tuple,
    queries: gl.tensor,
    keys: gl.tuple,
    values: gl.tuple,
    turns: gl.tensor,
    block: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
    Q_STRIDE: gl.constexpr,
    PING_PONG: gl.constexpr,
    WORDS: gl.constexpr,
) -> None:
    q, out, lse, mask, mask_stride = tensors
    KEYS: gl.constexpr = values[0].shape[1]
    V_DIM: gl.constexpr = values[0].shape[2]
    CHUNKS: gl.constexpr = queries.shape[0]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V_DIM, 16])
    PROBS: gl.constexpr = gl.DotOperandLayout(0, ACC, 2)
    BY_SCORE: gl.constexpr = gl.SliceLayout(1, SCORES)
    BY_ACC: gl.constexpr = gl.SliceLayout(1, ACC)
    head, first_row, count = gl.program_id(1), gl.load(block).to(gl.int64), gl.load(block + 2)
    key_start, key_count = gl.load(block + 4), gl.load(block + 5)
    offset = gl.load(block + 1) - key_start

    lane = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COPIES))[:, None]
    q += (first_row + lane) * Q_STRIDE + head * (CHUNKS * CHUNK) + gl.arange(0, CHUNK, BY_COLUMN)[None, :]
    chunks = [gl.load(q + chunk * CHUNK, lane < count, 0.0) for chunk in (0, 1, 2, 3)[:CHUNKS]]
    for chunk in gl.static_range(CHUNKS):
        queries.index(chunk).store(chunks[chunk])
    fence_async_shared()
    barrier()

    lanes, wide = HALF * ROWS + gl.arange(0, ROWS, BY_SCORE), HALF * ROWS + gl.arange(0, ROWS, BY_ACC)[:, None]
    out_row, splits = gl.load(block + 6).to(gl.int64), gl.load(block + 7)
    lse += (out_row + lanes * splits) * HEADS + head
    out += head * V_DIM
    columns = gl.arange(0, V_DIM, gl.SliceLayout(0, ACC))[None, :]
    resumes = (key_start > 0) & (splits == 1)
    resumed = (lanes < count) & resumes
    row_max, total = gl.load(lse, resumed, -1e30), resumed.to(gl.float32)
    earlier = out + (out_row + wide) * (HEADS * V_DIM) + columns
    acc = gl.load(earlier, (wide < count) & resumes, 0.0).to(gl.float32)

    mask += (first_row + lanes) * mask_stride + key_start // 32

    zero = key_start * 0
    words = _mask_words(mask, lanes < count, zero, WORDS)
    scores = warpgroup_mma_wait(0, deps=[_start_scores(queries, keys, zero, SCORES)])
    _release(keys, zero)
    exact, decay, row_max, total = _softmax(scores, row_max, total, words, offset + lanes, scale, True)
    tiles = gl.cdiv(key_count, KEYS)
    clear = gl.maximum(gl.minimum(offset + HALF * ROWS + 1, key_count) // KEYS, 1)  # tiles before every query
    probs = gl.convert_layout(exact.to(values[0].dtype), PROBS)
    if WORDS:
        clear = 1
    for causal in gl.static_range(1 if WORDS else 0, 2):
        for tile in range(clear if causal else 1, tiles if causal else clear):
            words = _mask_words(mask, lanes < count, tile, WORDS)
            if PING_PONG:
                mbarrier.wait(turns.index(HALF), (tile ^ HALF) & 1)
            pending = _start_scores(queries, keys, tile, SCORES)
            acc *= gl.convert_layout(decay, BY_ACC, assert_trivial=True)[:, None]
            pending_acc = _start_values(probs, values, tile - 1, acc)
            if PING_PONG:
                mbarrier.arrive(turns.index(1 - HALF))
            scores = warpgroup_mma_wait(1, deps=[pending])
            _release(keys, tile)
            position = offset + lanes - tile * KEYS
            exact, decay, row_max, total = _softmax(scores, row_max, total, words, position, scale, causal)
            # This has long arrived. The wait is a branch, which keeps the assembler from moving the next one up.
            _await(values, tile - 1)
            acc, probs = warpgroup_mma_wait(0, deps=[pending_acc, probs])
            _release(values, tile - 1)
            probs = gl.convert_layout(exact.to(values[0].dtype), PROBS)
    acc *= gl.convert_layout(decay, BY_ACC, assert_trivial=True)[:, None]
    acc, probs = warpgroup_mma_wait(0, deps=[_start_values(probs, values, tiles - 1, acc), probs])
    # Worked out afresh: Triton 3.9 would keep the first load's addresses in registers through the loop, and spill.
    out += (gl.load(block + 6, volatile=True).to(gl.int64) + wide * splits) * (HEADS * V_DIM) + columns
    total = gl.where(total == 0, 1.0, total)  # a token may see none of these keys
    gl.store(out, acc * gl.convert_layout(1 / total, BY_ACC, assert_trivial=True)[:, None], wide < count)
    gl.store(lse, row_max + gl.log2(total), lanes < count)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["mask_stride"])
def _mla_prefill_hopper(
    q: gl.tensor,
    nope_source: gl.tensor,
    rope_source: gl.tensor,
    value_source: gl.tensor,
    query_blocks: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    mask: gl.tensor,
    mask_stride: int,
    scale: float,
    HEADS: gl.constexpr,
    Q_STRIDE: gl.constexpr,
    NOPE: gl.constexpr,
    CHUNKS: gl.constexpr,
    STAGES: gl.constexpr,
    PING_PONG: gl.constexpr,
    WORDS: gl.constexpr,
) -> None:
    """A tile of keys has `WORDS` words of the mask. With none, attention is causal."""
    DTYPE: gl.constexpr = q.dtype.element_ty
    KEYS: gl.constexpr = value_source.block_type.shape[0]
    upper = gl.allocate_shared_memory(DTYPE, [CHUNKS, ROWS, CHUNK], SHARED)
    lower = gl.allocate_shared_memory(DTYPE, [CHUNKS, ROWS, CHUNK], SHARED)
    key_buffers = gl.allocate_shared_memory(DTYPE, [STAGES * CHUNKS, KEYS, CHUNK], SHARED)
    value_buffers = gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, value_source.block_type.shape[1]], SHARED)
    keys = key_buffers, _barriers(STAGES, 1), _barriers(STAGES, 2)
    values = value_buffers, _barriers(STAGES, 1), _barriers(STAGES, 2)
    turns, block, tensors = _barriers(2, 1), query_blocks + 8 * gl.program_id(0), (q, out, lse, mask, mask_stride)
    fence_async_shared()
    gl.warp_specialize(
        [
            (
                _consume,
                (gl.constexpr(0), tensors, upper, keys, values, turns, block, scale, HEADS, Q_STRIDE, PING_PONG, WORDS),
            ),
            (
                _consume,
                (gl.constexpr(1), tensors, lower, keys, values, turns, block, scale, HEADS, Q_STRIDE, PING_PONG, WORDS),
            ),
            (_feed, ((nope_source, rope_source, value_source), keys, values, block, NOPE)),
        ],
        [4, 1],
        [240, 24],
    )


def attend_pass(
    q: Tensor,
    expanded: Tensor,
    latents: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    query_blocks: Tensor,
    tile: AttentionTile,
) -> None:
    """`scale` gives scores to the base 2."""
    (_, heads, value), chunk = out.shape, CHUNK.value
    sources = (expanded, chunk), (latents[:, -chunk:], chunk), (expanded, value)
    bits, words = (query_blocks, 0) if mask is None else (mask, tile.keys // 32)  # a partition takes no None
    launch(
        _mla_prefill_hopper,
        (query_blocks.shape[0], heads),
        *(q, *(TensorDescriptor.from_tensor(source, [tile.keys, dim], _SWIZZLED) for source, dim in sources)),
        *(query_blocks, out, lse, bits, bits.stride(0), scale, heads, q.stride(0)),
        *(expanded.shape[1] // heads - value, q.shape[2] // chunk, tile.stages, tile.ping_pong, words),
        num_warps=4,
        maxnreg=168,
    )
