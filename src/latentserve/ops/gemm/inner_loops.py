"""The inner loops of `matmul`: on a weight's dequantised tiles, or with both operands in eight bits.

x, [tokens, 1], and w, [rows, 1], point to the rows' first values. A loop takes the steps from `first` to `stop`, each
of `BLOCK_K` columns. Results are [tokens, rows] float32.
"""

import triton
import triton.language as tl

from latentserve.ops.runtime.policy import ON_GPU


@triton.jit
def dot_weight_only(
    x: tl.tensor,
    real: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    LOAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    if SWAP:
        acc = tl.zeros((rows.shape[0], x.shape[0]), tl.float32)
    else:
        acc = tl.zeros((x.shape[0], rows.shape[0]), tl.float32)
    for step in range(first, stop):
        columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        if COLUMNS % BLOCK_K == 0:
            inputs = tl.load(x + columns, real[:, None], other=0.0)
        else:
            inputs = tl.load(x + columns, real[:, None] & (columns < COLUMNS), other=0.0)
        tile = LOAD(values, scales, rows, step * BLOCK_K, COLUMNS, SCALE_BLOCK, BLOCK_K).to(inputs.dtype)
        if SWAP:
            acc = tl.dot(tile, tl.trans(inputs), acc)
            if ON_GPU and scales is not None:
                # wgmma reads a dequantised tile from registers while the program runs on, and Triton lets the next
                # step overwrite them. A use of the sum makes it wait for the MMA here.
                acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, True, 1)
        else:
            acc = tl.dot(inputs, tl.trans(tile), acc)
    if SWAP:
        acc = tl.trans(acc)
    return acc


@triton.jit
def _operands(
    x: tl.tensor,
    real: tl.tensor,
    w: tl.tensor,
    start: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
    SWAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    columns = start + tl.arange(0, BLOCK_K)[None, :]
    if RAGGED:
        inputs = tl.load(x + columns, real[:, None] & (columns < COLUMNS), other=0.0)
        tile = tl.load(w + columns, columns < COLUMNS, other=0.0)
    else:
        inputs, tile = tl.load(x + columns, real[:, None], other=0.0), tl.load(w + columns)
    if SWAP:
        inputs, tile = tile, inputs
    return inputs, tl.trans(tile)


@triton.jit
def dot_int8(
    x: tl.tensor,
    x_scales: tl.tensor,
    real: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """Each row has one scale, so the whole sum is exact."""
    acc = tl.zeros((w.shape[0], x.shape[0]) if SWAP else (x.shape[0], w.shape[0]), tl.int32)
    for step in range(first, stop):
        left, right = _operands(x, real, w, step * BLOCK_K, COLUMNS, BLOCK_K, COLUMNS % BLOCK_K != 0, SWAP)
        acc = tl.dot(left, right, acc, out_dtype=tl.int32)
    if SWAP:
        acc = tl.trans(acc)
    return acc.to(tl.float32) * tl.load(x_scales)[:, None] * tl.load(w_scales)[None, :]


@triton.jit
def _group_scales(
    x_scales: tl.tensor, w_scales: tl.tensor, group: tl.tensor, UP_SCALES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    of_input, of_weight = tl.load(x_scales + group), tl.load(w_scales + group)
    of_up = of_weight
    if UP_SCALES:
        of_up = tl.load(w_scales + UP_SCALES + group)
    return of_input, of_weight, of_up


@triton.jit
def dot_float8(
    x: tl.tensor,
    x_scales: tl.tensor,
    real: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    UP_SCALES: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """Each group of columns is summed apart, then scaled and added in float32: the tensor cores keep fewer bits.

    w_scales points to each row's scales. If the rows share them it is one pointer, which halves the work between two
    MMAs; the odd rows' scales then lie `UP_SCALES` further on. A small tile's MMA is too short to hide the
    load of its scales, which are then loaded one group `AHEAD`.
    """
    AHEAD: tl.constexpr = x.shape[0] * w.shape[0] <= 64 * 64
    LAST: tl.constexpr = (COLUMNS - 1) // GROUP
    acc = tl.zeros((w.shape[0], x.shape[0]) if SWAP else (x.shape[0], w.shape[0]), tl.float32)
    if AHEAD:
        next_input, next_weight, next_up = _group_scales(x_scales, w_scales, first * (BLOCK_K // GROUP), UP_SCALES)
    for step in range(first, stop):
        for within in tl.static_range(BLOCK_K // GROUP):
            group = step * (BLOCK_K // GROUP) + within
            left, right = _operands(x, real, w, group * GROUP, COLUMNS, GROUP, COLUMNS % BLOCK_K != 0, SWAP)
            if AHEAD:
                of_input, of_weight, of_up = next_input, next_weight, next_up
                next_input, next_weight, next_up = _group_scales(
                    x_scales, w_scales, tl.minimum(group + 1, LAST), UP_SCALES
                )
            else:
                of_input, of_weight, of_up = _group_scales(x_scales, w_scales, tl.minimum(group, LAST), UP_SCALES)
            if SWAP:
                scales = of_weight[:, None] * of_input[None, :]
            elif UP_SCALES is None:
                scales = of_input[:, None] * of_weight[None, :]
            elif UP_SCALES == 0:
                scales = (of_input * of_weight)[:, None]
            else:
                is_up = tl.arange(0, w.shape[0])[None, :] % 2 == 1
                scales = tl.where(is_up, (of_input * of_up)[:, None], (of_input * of_weight)[:, None])
            acc += tl.dot(left, right) * scales
    if SWAP:
        acc = tl.trans(acc)
    return acc
