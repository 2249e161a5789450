"""Rotary position embedding, for kernels to fuse."""

import math
from typing import Any

import triton
import triton.language as tl

from latentserve.ops.rope.reference import Rope

_TURN = tl.constexpr(math.tau)


def rope_arguments(rope: Rope | None) -> dict[str, Any]:
    frequencies, magnitude, adjacent = rope or (None, 1.0, False)
    return {"frequencies": frequencies, "magnitude": magnitude, "ADJACENT": adjacent}


@triton.jit
def within_half_a_turn(angles: tl.tensor) -> tl.tensor:
    """The same angles, reduced in float64. Cosine and sine take a far slower path for angles past about 100,000."""
    turns = angles.to(tl.float64) * tl.full([], 1 / _TURN, tl.float64)
    return (turns - tl.floor(turns + 0.5)).to(tl.float32) * _TURN


@triton.jit
def cos_sin(
    position: tl.tensor,
    frequencies: tl.tensor,
    magnitude: tl.tensor,
    ADJACENT: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each column, [1, BLOCK]: the factor of its own value, and that of its partner's."""
    columns = tl.arange(0, BLOCK)[None, :]
    if ADJACENT:
        pair, leads = columns // 2, columns % 2 == 0
    else:
        pair, leads = columns % (ROPE_DIM // 2), columns < ROPE_DIM // 2
    angles = position.to(tl.float32) * tl.load(frequencies + pair, columns < ROPE_DIM, other=0.0)
    angles = within_half_a_turn(angles)
    sin = tl.sin(angles) * magnitude
    return tl.cos(angles) * magnitude, tl.where(leads, -sin, sin)


@triton.jit
def load_rotated(
    rows: tl.tensor, real: tl.tensor, cos: tl.tensor, sin: tl.tensor, ADJACENT: tl.constexpr, ROPE_DIM: tl.constexpr
) -> tl.tensor:
    """rows: [rows, 1] pointers, and `real` their mask. Returns [rows, BLOCK] float32."""
    columns = tl.arange(0, cos.shape[1])[None, :]
    inside = real & (columns < ROPE_DIM)
    x = tl.load(rows + columns, inside, other=0.0).to(tl.float32)
    if ADJACENT:
        first, second = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        partner = tl.reshape(tl.join(second, first), x.shape)
    else:
        partner = tl.load(rows + (columns + ROPE_DIM // 2) % ROPE_DIM, inside, other=0.0).to(tl.float32)
    return x * cos + partner * sin


@triton.jit
def rotate_in_place(
    rows: tl.tensor, real: tl.tensor, cos: tl.tensor, sin: tl.tensor, ADJACENT: tl.constexpr, ROPE_DIM: tl.constexpr
) -> None:
    columns = tl.arange(0, cos.shape[1])[None, :]
    rotated = load_rotated(rows, real, cos, sin, ADJACENT, ROPE_DIM)
    tl.debug_barrier()  # another warp may still have to read what this one is about to overwrite
    tl.store(rows + columns, rotated, real & (columns < ROPE_DIM))
