"""GEMVs: for a token or two, where the time goes into reading the weight."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.gemm.reference import Limit
from latentserve.ops.gemm.tiles import VectorTile
from latentserve.ops.gemm.weight_loads import output_rows, prefetch_rows, slot_of, swiglu, weight_arguments
from latentserve.ops.norm.kernels import normalise
from latentserve.ops.norm.reference import Norm
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_launch_dependents, pdl_wait, pdl_wait_and_launch
from latentserve.ops.weight import Weight


@triton.jit
def _thread_sums(products: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    """Add up the columns that one thread holds, leaving the costly sum across threads for the end."""
    return tl.sum(tl.reshape(products, (products.shape[0], products.shape[1] // VEC, VEC)), 2)


@triton.jit
def _load_vectors(x: tl.tensor, firsts: tl.tensor, end: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    """[threads, VEC], eight at a time: one load would lay them out unlike the weight's columns."""
    if VEC == 8:
        columns = firsts[:, None] + tl.arange(0, 8)[None, :]
        vectors = tl.load(x + columns, columns < end, other=0.0)
    else:
        halves = tl.join(_load_vectors(x, firsts, end, VEC // 2), _load_vectors(x, firsts + VEC // 2, end, VEC // 2))
        vectors = tl.reshape(tl.permute(halves, (0, 2, 1)), (firsts.shape[0], VEC))
    return vectors


@triton.jit
def _load_row(x: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK_K: tl.constexpr, VEC: tl.constexpr) -> tl.tensor:
    """[1, BLOCK_K] float32, zero from `end` on."""
    if VEC == 8:
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        row = tl.load(x + columns, columns < end, other=0.0)
    else:
        row = tl.reshape(_load_vectors(x, start + tl.arange(0, BLOCK_K // VEC) * VEC, end, VEC), (1, BLOCK_K))
    return row.to(tl.float32)


def _spread(tile: VectorTile, weight: Weight) -> dict[str, int]:
    """How a row's columns are dealt to threads, each of which loads VEC of them, 16 bytes, at a time."""
    vec = max(16 * weight.columns // (weight.values.shape[1] * weight.values.element_size()), 8)
    block_k = max(min(tile.k, power_of_two(weight.columns)), 32)
    # With more threads than 16-byte loads, quantised tiles would cross shared memory to meet their inputs.
    warps = max(min(tile.warps, (tile.n if vec == 8 else 1) * block_k // vec // 32), 1)
    return {"BLOCK_K": block_k, "VEC": vec, "num_warps": warps}


@triton.jit(do_not_specialize=["tokens"])
def _matvec(
    x: tl.tensor,
    x_stride: int,
    x_group_stride: int,
    out: tl.tensor,
    tokens: int,
    ids: tl.tensor,
    slots: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    normed: tl.tensor,
    residual: tl.tensor,
    residual_stride: int,
    values: tl.tensor,
    scales: tl.tensor,
    LOAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORED_COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    GROUPS: tl.constexpr,
    MATRICES: tl.constexpr,
    MATRIX_ROWS: tl.constexpr,
    SHARED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    VEC: tl.constexpr,
    PREFETCH: tl.constexpr,
    WHOLE_ROW: tl.constexpr,
) -> None:
    # Programs that read the same weights are neighbours, and those of the shared experts come first.
    token, block, group = tl.program_id(0) % tokens, tl.program_id(0) // tokens, GROUPS - 1 - tl.program_id(1)
    x += token * x_stride + group * x_group_stride
    if normed is not None:
        if block == tl.cdiv(OUTPUTS, BLOCK_N):  # one more program, which only writes the normalised input
            pdl_wait_and_launch()
            whole = tl.arange(0, WHOLE_ROW)
            row = normalise(x, norm_weight, eps, COLUMNS, WHOLE_ROW)
            tl.store(normed + token * COLUMNS + whole, row, whole < COLUMNS)
            return

    rows = output_rows(block, OUTPUTS, BLOCK_N, GATED) + (MATRIX_ROWS - OUTPUTS * (1 + GATED))
    if ids is None:
        rows += group.to(tl.int64) * MATRIX_ROWS
        tile = LOAD(values, scales, rows, 0, COLUMNS, SCALE_BLOCK, BLOCK_K)
        if PREFETCH and COLUMNS > BLOCK_K:
            prefetch_rows(values, rows, STORED_COLUMNS)
        pdl_wait_and_launch()
    else:
        if PREFETCH and SHARED:
            if group >= GROUPS - SHARED:
                prefetch_rows(values, rows + slot_of(MATRICES - GROUPS + group, slots) * MATRIX_ROWS, STORED_COLUMNS)
        pdl_wait()
        pdl_launch_dependents()  # only now, because `_sum_experts` reads the ids without waiting
        expert = tl.load(ids + token * GROUPS + group)
        if expert < 0:
            return
        rows += slot_of(expert, slots) * MATRIX_ROWS
        tile = LOAD(values, scales, rows, 0, COLUMNS, SCALE_BLOCK, BLOCK_K)

    sums, squares = tl.zeros((BLOCK_N, BLOCK_K // VEC), tl.float32), tl.zeros((1, BLOCK_K // VEC), tl.float32)
    for start in tl.static_range(0, COLUMNS, BLOCK_K):
        if start > 0:
            tile = LOAD(values, scales, rows, start, COLUMNS, SCALE_BLOCK, BLOCK_K)
        inputs = _load_row(x, start, COLUMNS, BLOCK_K, VEC)
        if norm_weight is not None:
            squares += _thread_sums(inputs * inputs, VEC)
            inputs *= _load_row(norm_weight, start, COLUMNS, BLOCK_K, VEC)
        sums += _thread_sums(tile.to(tl.float32) * inputs, VEC)
    result = tl.sum(sums, 1)
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(squares) / COLUMNS + eps)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (BLOCK_N // 2, 2)))
        result = swiglu(gate, up, LIMIT)
    outputs = block * result.shape[0] + tl.arange(0, result.shape[0])
    if residual is not None:
        result += tl.load(residual + token * residual_stride + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(out + (token * GROUPS + group) * OUTPUTS + outputs, result, outputs < OUTPUTS)


def matvec(
    x: Tensor,
    weight: Weight,
    out: Tensor,
    tile: VectorTile,
    *,
    norm: Norm | None = None,
    normed: Tensor | None = None,
    residual: Tensor | None = None,
    gated: bool = False,
    limit: Limit = None,
    ids: Tensor | None = None,
    slots: Tensor | None = None,
    experts: int = 0,
    shared: int = 0,
) -> Tensor:
    """Fill out, [tokens, outputs] or [tokens, groups, outputs], which is contiguous, as `normed` is.

    The weight stacks a matrix for each group, or for each of the `experts` that `ids` names, and the outputs come
    from the last rows of that. x has a row for each token, or one for each token and group.
    """
    tokens, outputs = out.shape[0], out.shape[-1]
    groups = out.shape[1] if out.dim() == 3 else 1
    matrices, rows, whole_row = experts or groups, max(tile.n, 1 + gated), power_of_two(weight.columns)
    blocks = cdiv(outputs * (1 + gated), rows) + (normed is not None)
    launch(
        _matvec,
        (blocks * tokens, groups),
        *(x, x.stride(0), x.stride(1) if x.dim() == 3 else 0, out, tokens, ids, slots),
        *(norm or (None, 0.0)),
        *(normed, residual, 0 if residual is None else residual.stride(0)),
        **weight_arguments(weight),
        GROUPS=groups,
        MATRICES=matrices,
        MATRIX_ROWS=weight.rows // matrices,
        SHARED=shared,
        OUTPUTS=outputs,
        GATED=gated,
        LIMIT=limit,
        BLOCK_N=rows,
        **_spread(tile, weight),
        PREFETCH=tile.prefetch,
        WHOLE_ROW=whole_row,
        pdl=True,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _sum_experts(
    x: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    residual_stride: int,
    out: tl.tensor,
    tokens: int,
    values: tl.tensor,
    scales: tl.tensor,
    LOAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORED_COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    CHOICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    VEC: tl.constexpr,
    PREFETCH: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    token, block = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    rows = output_rows(block, OUTPUTS, BLOCK_N, False)
    for early in tl.static_range(PREFETCH):
        # A volatile read, since this kernel has not waited. The one before it has, and was not the writer.
        ahead = tl.maximum(tl.load(ids + token * CHOICES + early, volatile=True), 0)
        prefetch_rows(values, rows + slot_of(ahead, slots) * OUTPUTS, STORED_COLUMNS)
    pdl_wait_and_launch()
    sums = tl.zeros((BLOCK_N, BLOCK_K // VEC), tl.float32)
    for choice in tl.range(CHOICES, loop_unroll_factor=UNROLL):
        pair = token * CHOICES + choice
        expert, share = tl.load(ids + pair), tl.load(weights + pair)
        expert_rows = rows + slot_of(tl.maximum(expert, 0), slots) * OUTPUTS
        for start in tl.static_range(0, COLUMNS, BLOCK_K):
            tile = LOAD(values, scales, expert_rows, start, COLUMNS, SCALE_BLOCK, BLOCK_K)
            inputs = _load_row(x + pair * COLUMNS, start, (expert >= 0) * COLUMNS, BLOCK_K, VEC)
            sums += _thread_sums(tile.to(tl.float32) * inputs, VEC) * tl.where(expert >= 0, share, 0.0)
    result, outputs = tl.sum(sums, 1), block * BLOCK_N + tl.arange(0, BLOCK_N)
    if residual is not None:
        result += tl.load(residual + token * residual_stride + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(out + token * OUTPUTS + outputs, result, outputs < OUTPUTS)


def sum_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    down: Weight,
    residual: Tensor | None,
    out: Tensor,
    tile: VectorTile,
    slots: Tensor | None = None,
) -> Tensor:
    """The experts' down GEMV and their weighted sum. x, [tokens, choices, intermediate], is straight from `matvec`."""
    tokens, outputs = out.shape
    launch(
        _sum_experts,
        (cdiv(outputs, tile.n) * tokens,),
        *(x, ids, slots, weights, residual, 0 if residual is None else residual.stride(0), out, tokens),
        **weight_arguments(down),
        CHOICES=ids.shape[1],
        OUTPUTS=outputs,
        BLOCK_N=tile.n,
        **_spread(tile, down),
        PREFETCH=min(tile.prefetch, ids.shape[1]),
        UNROLL=min(tile.unroll, ids.shape[1]),
        pdl=True,
    )
    return out
