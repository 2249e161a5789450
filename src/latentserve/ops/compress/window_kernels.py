"""Kernels around window attention. They take a rope that pairs adjacent values and leaves magnitudes alone."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.norm.reference import Norm
from latentserve.ops.rope.kernels import within_half_a_turn
from latentserve.ops.rope.reference import Rope
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.sparse.reference import Selection

# Heads to a program. Few tokens need more programs to fill the GPU; many are better off sharing their angles.
FEW_TOKENS = 64
HEAD_TILES = {"few": 4, "many": 16}


def rope_dim_of(rope: Rope) -> int:
    assert rope.adjacent and rope.magnitude == 1
    return 2 * len(rope.frequencies)


@triton.jit
def end_angles(position: tl.tensor, frequencies: tl.tensor, HEAD_DIM: tl.constexpr, ROPE_DIM: tl.constexpr) -> tuple:
    """cos and sin for each pair of a row, [1, HEAD_DIM / 2]. Before the last ROPE_DIM values the angle is zero."""
    pair = tl.arange(0, HEAD_DIM // 2)[None, :] - (HEAD_DIM - ROPE_DIM) // 2
    angles = within_half_a_turn(position.to(tl.float32) * tl.load(frequencies + pair, pair >= 0, 0.0))
    return tl.cos(angles), tl.sin(angles)


@triton.jit
def rotate_pairs(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    first, second = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    return tl.reshape(tl.join(first * cos - second * sin, second * cos + first * sin), x.shape)


@triton.jit
def normalise_rows(x: tl.tensor, eps: float) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / x.shape[1] + eps)


@triton.jit(do_not_specialize=["capacity"])
def _prepare_heads(
    q: tl.tensor,
    kv: tl.tensor,
    keys: tl.tensor,
    ring: tl.tensor,
    weight: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    decode_slots: tl.tensor,
    q_stride: int,
    head_stride: int,
    kv_stride: int,
    capacity: int,
    eps: float,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_NORM: tl.constexpr,
) -> None:
    """The program after a token's last heads takes its key."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    position, column = tl.load(positions + token), tl.arange(0, HEAD_DIM)[None, :]
    if first < HEADS:
        cos, sin = end_angles(position, frequencies, HEAD_DIM, ROPE_DIM)
        head = first + tl.arange(0, BLOCK)[:, None]
        places = q + token * q_stride + head * head_stride + column
        pdl_wait_and_launch()
        heads = tl.load(places, head < HEADS, 0.0).to(tl.float32)
        if HEAD_NORM:
            heads = normalise_rows(heads, eps)
        tl.store(places, rotate_pairs(heads, cos, sin), head < HEADS)
    else:
        cos, sin = end_angles(position, frequencies, HEAD_DIM, ROPE_DIM)
        gains = tl.load(weight + column).to(tl.float32)
        pdl_wait_and_launch()
        slot = tl.load(decode_slots + token).to(tl.int64)
        key = normalise_rows(tl.load(kv + token * kv_stride + column).to(tl.float32), eps) * gains
        key = rotate_pairs(key, cos, sin)
        tl.store(keys + token * HEAD_DIM + column, key)
        in_ring = ring + (slot * capacity + position % capacity) * HEAD_DIM + column
        tl.store(in_ring, key, slot >= 0)


@triton.jit
def _rotate_back(
    rope_part: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[:, None]
    cos, sin = end_angles(tl.load(positions + token), frequencies, ROPE_DIM, ROPE_DIM)
    places = rope_part + token * stride + head * head_stride + tl.arange(0, ROPE_DIM)[None, :]
    pdl_wait_and_launch()
    tl.store(places, rotate_pairs(tl.load(places, head < HEADS).to(tl.float32), cos, -sin), head < HEADS)


@triton.jit(do_not_specialize=["capacity"])
def _select_ring_rows(
    rows: tl.tensor,
    ranges: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    capacity: int,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, place = tl.program_id(0), tl.arange(0, BLOCK)
    slot, length = tl.load(slots + token), tl.load(positions + token) + 1
    count = tl.where(slot < 0, 0, tl.minimum(length, WINDOW))
    pdl_wait_and_launch()
    seen = tl.maximum(slot, 0) * capacity + (length - count + place) % capacity
    tl.store(rows + token * WINDOW + place, seen, place < WINDOW)
    tl.store(ranges + 2 * token, token * WINDOW)
    tl.store(ranges + 2 * token + 1, count)


@triton.jit
def _copy_to_ring(
    rows: tl.tensor,
    stride: int,
    sources: tl.tensor,
    ring: tl.tensor,
    targets: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    source, target = tl.load(sources + tl.program_id(0)), tl.load(targets + tl.program_id(0))
    column = tl.arange(0, BLOCK)
    tl.store(ring + target * WIDTH + column, tl.load(rows + source * stride + column, column < WIDTH), column < WIDTH)


def copy_to_ring(rows: Tensor, sources: Tensor, ring: Tensor, targets: Tensor) -> None:
    """One launch in place of PyTorch's two operations: a short prompt waits for the host."""
    width = ring.shape[2]
    launch(_copy_to_ring, (sources.shape[0],), rows, rows.stride(0), sources, ring, targets, width, power_of_two(width))


def prepare_heads(
    q: Tensor, kv: Tensor, norm: Norm, rope: Rope, ring: Tensor, batch: Batch, head_norm: bool = True
) -> Tensor:
    (tokens, heads, head_dim), keys = q.shape, kv.new_empty(kv.shape)
    block = min(HEAD_TILES["few" if tokens <= FEW_TOKENS else "many"], power_of_two(heads))
    launch(
        _prepare_heads,
        (tokens, cdiv(heads, block) + 1),
        *(q, kv, keys, ring, norm.weight, rope.frequencies, batch.positions, batch.decode_slots()),
        *(q.stride(0), q.stride(1), kv.stride(0), ring.shape[1], norm.eps),
        *(heads, head_dim, rope_dim_of(rope), block, head_norm),
        pdl=True,
    )
    return keys


def rotate_back(attended: Tensor, positions: Tensor, rope: Rope) -> None:
    (tokens, heads, _), rope_dim = attended.shape, rope_dim_of(rope)
    launch(
        _rotate_back,
        (tokens,),
        *(attended[..., -rope_dim:], rope.frequencies, positions, attended.stride(0), attended.stride(1)),
        *(heads, rope_dim, power_of_two(heads)),
        pdl=True,
    )


def select_ring_rows(batch: Batch, window: int, capacity: int) -> Selection:
    decode_tokens, positions = batch.num_decode_tokens, batch.positions
    selection = Selection(positions.new_empty(decode_tokens * window), positions.new_empty(decode_tokens, 2))
    arguments = *selection, positions, batch.token_slots, capacity, window, power_of_two(window)
    launch(_select_ring_rows, (decode_tokens,), *arguments, pdl=True)
    return selection
