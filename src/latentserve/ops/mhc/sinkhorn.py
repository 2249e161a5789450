"""Sinkhorn's algorithm on one token's 4 x 4 matrix, whose 39 steps in a row every block of a decode step waits for.

The matrix stays as it is, and a step updates the factors of its rows or of its columns. Every thread holds all of
these as scalars, so that no step needs an exchange between threads.
"""

import triton
import triton.language as tl

from latentserve.ops.mhc import reference
from latentserve.ops.runtime.policy import ON_GPU

SIZE = tl.constexpr(reference.STREAMS)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Within one unit in the last place. A division would also scale for divisors that these sums never reach."""
    if ON_GPU:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 1 / x
    return result


@triton.jit
def _normalise(
    matrix: tl.tuple, divisors: tl.tuple, others: tl.tuple, eps: float, ROWS: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The new divisors of the rows or the columns, and their reciprocals. `others` are the factors across them."""
    new: tl.tuple = ()
    factors: tl.tuple = ()
    for line in tl.static_range(SIZE):
        total = eps * divisors[line]
        for other in tl.static_range(SIZE):
            total += matrix[line * SIZE + other if ROWS else other * SIZE + line] * others[other]
        new += (total,)
        factors += (_reciprocal(total),)
    return new, factors


@triton.jit
def _vector(values: tl.tuple) -> tl.tensor:
    place = tl.arange(0, SIZE)
    return tl.where(place < 2, tl.where(place == 0, values[0], values[1]), tl.where(place == 2, values[2], values[3]))


@triton.jit
def sinkhorn(logits: tl.tensor, eps: float, ITERATIONS: tl.constexpr) -> tl.tensor:
    start = tl.exp(logits - tl.max(logits, 1)[:, None])
    start = start / tl.sum(start, 1)[:, None] + eps
    bits = tl.reshape(start, [SIZE * SIZE]).to(tl.int32, bitcast=True)  # a warp sums integers at once
    matrix: tl.tuple = ()
    for place in tl.static_range(SIZE * SIZE):
        matrix += (tl.sum(tl.where(tl.arange(0, SIZE * SIZE) == place, bits, 0)).to(tl.float32, bitcast=True),)
    one = tl.full([], 1.0, tl.float32)
    row_divisors, row_factors = (one, one, one, one), (one, one, one, one)
    column_divisors, column_factors = _normalise(matrix, row_divisors, row_factors, eps, False)
    for _ in range(ITERATIONS - 1):
        row_divisors, row_factors = _normalise(matrix, row_divisors, column_factors, eps, True)
        column_divisors, column_factors = _normalise(matrix, column_divisors, row_factors, eps, False)
    return start * _vector(row_factors)[:, None] * _vector(column_factors)[None, :]
