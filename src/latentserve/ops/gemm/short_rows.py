"""The experts' down GEMM when a tensor-parallel rank has only a few hundred of its columns.

`matmul` would spend such a GEMM on starting its loop along K, and on reading the same inputs for every tile of the
weight. Here a block's inputs stay in shared memory, and the pipelined loop runs along the weight's rows.
"""

from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.gemm.assignment import Assignment, find_block
from latentserve.ops.gemm.float4 import UNIT, load_float4_tile
from latentserve.ops.gemm.tiles import Tile, matrix_tiles, pick
from latentserve.ops.gemm.weight_loads import row_scales_of, slot_of, weight_arguments
from latentserve.ops.quant.kernels import quantises_input
from latentserve.ops.quant.reference import QuantisedInput
from latentserve.ops.runtime.launch import launch
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.runtime.policy import policy
from latentserve.ops.weight import Quantised, Weight


@triton.jit
def _weight_only(
    inputs: tl.tuple,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    LOAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    acc = tl.zeros((rows.shape[0], inputs[0].shape[0]), tl.float32)
    for step in tl.static_range(len(inputs)):
        tile = LOAD(values, scales, rows, step * STEP, COLUMNS, SCALE_BLOCK, STEP).to(inputs[0].dtype)
        acc = tl.dot(tile, tl.trans(inputs[step]), acc)
    return acc


@triton.jit
def _float4(
    inputs: tl.tuple, values: tl.tensor, scales: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    words = values.to(tl.pointer_type(tl.int32)) + rows[:, None] * (COLUMNS // 8)
    exponents = scales + rows[:, None] * (COLUMNS // 32)
    acc = tl.dot(load_float4_tile(words, exponents, STEP), tl.trans(inputs[0]))
    for step in tl.static_range(1, len(inputs)):  # summed apart, as in `dot_float4`
        tile = load_float4_tile(words + step * (STEP // 8), exponents + step * (STEP // 32), STEP)
        acc += tl.dot(tile, tl.trans(inputs[step]))
    return acc


@triton.jit(do_not_specialize=["tokens"])
def _short_rows(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    tokens: int,
    ids: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    slots: tl.tensor,
    row_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    LOAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORED_COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    CHOICES: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
    SWAP: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A block of an expert's tokens against RUN tiles of its rows. Only FP8 weights can do without SWAP."""
    RUNS: tl.constexpr = OUTPUTS // (BLOCK_N * RUN)
    STEPS: tl.constexpr = COLUMNS // STEP
    FLOAT8: tl.constexpr = x_scales is not None and STORED_COLUMNS == COLUMNS
    pdl_wait_and_launch()
    run, index = tl.program_id(0) % RUNS, tl.program_id(0) // RUNS
    expert, pairs, real = find_block(index, ids, counts, members, tokens, EXPERTS, CHOICES, BLOCK_M)
    if expert >= EXPERTS:
        return
    first_row = slot_of(expert, slots) * OUTPUTS
    inputs: tl.tuple = ()
    of_inputs: tl.tuple = ()
    for step in tl.static_range(STEPS):
        inputs += (tl.load(x + pairs[:, None] * COLUMNS + step * STEP + tl.arange(0, STEP), real[:, None], 0.0),)
        if FLOAT8:
            of_inputs += (tl.load(x_scales + pairs * STEPS + step),)
    if x_scales is not None and not FLOAT8:
        of_input = tl.load(x_scales + pairs) * UNIT
    out += pairs[:, None] * OUTPUTS

    for block in tl.range(run * RUN, (run + 1) * RUN, num_stages=STAGES):
        outputs = block * BLOCK_N + tl.arange(0, BLOCK_N)
        rows = first_row + outputs
        if FLOAT8:
            of_tile = scales + (first_row + block * BLOCK_N) // SCALE_BLOCK[0] * STEPS
            result = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
            for step in tl.static_range(STEPS):
                tile = tl.load(values + rows[:, None] * COLUMNS + step * STEP + tl.arange(0, STEP))
                both = of_inputs[step] * tl.load(of_tile + step)
                if SWAP:
                    result += tl.dot(tile, tl.trans(inputs[step])) * both[None, :]
                else:
                    result += tl.dot(inputs[step], tl.trans(tile)) * both[:, None]
        else:
            if x_scales is None:
                result = _weight_only(inputs, values, scales, rows, LOAD, COLUMNS, SCALE_BLOCK, STEP)
            else:
                result = _float4(inputs, values, scales, rows, COLUMNS, STEP) * of_input[None, :]
            if row_scales is not None:
                result *= tl.load(row_scales + rows)[:, None]
        result = result.to(out.dtype.element_ty)
        tl.store(out + outputs, tl.trans(result) if SWAP else result, real[:, None])


def short_rows_tile(weight: Weight, outputs: int, load: float) -> Tile | None:
    """None if `matmul` is the faster, or the only one that takes this weight. `load` is an expert's tokens."""
    if not (policy().wgmma and isinstance(weight, Quantised)):
        return None
    eight_bit = quantises_input(weight)
    if not weight.is_packed and not (eight_bit and weight.block == (128, 128)):
        return None
    tile = pick(pick(matrix_tiles(weight, eight_bit).short_rows, weight.columns), load)
    if tile is None or outputs % tile.n or (step := gcd(tile.k, weight.columns)) < (128 if eight_bit else 64):
        return None
    return tile._replace(k=step)


def short_rows(x: Tensor | QuantisedInput, weight: Weight, out: Tensor, tile: Tile, assignment: Assignment) -> None:
    """Like `matmul`, for contiguous x, [tokens, choices, columns], and a `short_rows_tile`."""
    x, x_scales = x if isinstance(x, QuantisedInput) else (x, None)
    tokens, choices, outputs = out.shape
    blocks = outputs // tile.n
    run = tile.run_among(blocks)
    launch(
        _short_rows,
        (assignment.blocks(tokens, tile.m) * blocks // run,),
        *(x, x_scales, out, tokens, *assignment[1:], row_scales_of(weight)),
        **weight_arguments(weight),
        CHOICES=choices,
        EXPERTS=assignment.experts,
        OUTPUTS=outputs,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        STEP=tile.k,
        SWAP=tile.swap,
        RUN=run,
        STAGES=tile.stages,
        num_warps=tile.warps,
        pdl=True,
    )
