"""Products for a token or two, where the time goes into reading the weight."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.gemm.tiles import VectorTile
from latentserve.ops.gemm.weight_loads import output_rows, prefetch_rows, swiglu, weight_arguments
from latentserve.ops.norm.kernels import normalise
from latentserve.ops.norm.reference import Norm
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_launch_dependents, pdl_wait, pdl_wait_and_launch
from latentserve.ops.weight import Weight


@triton.jit
def _thread_sums(products: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """Add up the columns that one thread holds, leaving the costly sum across threads for the end."""
    return tl.sum(tl.reshape(products, (products.shape[0], products.shape[1] // SPAN, SPAN)), 2)


@triton.jit
def _load_spans(x: tl.tensor, firsts: tl.tensor, end: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """[threads, SPAN], eight values at a time: one load would deal them to other threads than the weight's columns."""
    if SPAN == 8:
        columns = firsts[:, None] + tl.arange(0, 8)[None, :]
        spans = tl.load(x + columns, columns < end, other=0.0)
    else:
        halves = tl.join(_load_spans(x, firsts, end, SPAN // 2), _load_spans(x, firsts + SPAN // 2, end, SPAN // 2))
        spans = tl.reshape(tl.permute(halves, (0, 2, 1)), (firsts.shape[0], SPAN))
    return spans


@triton.jit
def _load_row(x: tl.tensor, start: tl.tensor, end: tl.tensor, DEPTH: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """[1, DEPTH] float32, zero from `end` on."""
    if SPAN == 8:
        columns = start + tl.arange(0, DEPTH)[None, :]
        row = tl.load(x + columns, columns < end, other=0.0)
    else:
        row = tl.reshape(_load_spans(x, start + tl.arange(0, DEPTH // SPAN) * SPAN, end, SPAN), (1, DEPTH))
    return row.to(tl.float32)


def _spread(tile: VectorTile, weight: Weight) -> dict[str, int]:
    """How a row's columns are dealt to threads, each of which loads 16 bytes at a time."""
    span = max(16 * weight.columns // (weight.values.shape[1] * weight.values.element_size()), 8)
    depth = max(min(tile.k, power_of_two(weight.columns)), 32)
    # With more threads than spans, quantised tiles would cross shared memory to meet their inputs.
    warps = tile.warps if span == 8 else max(min(tile.warps, depth // span // 32), 1)
    return {"DEPTH": depth, "SPAN": span, "num_warps": warps}


@triton.jit(do_not_specialize=["tokens"])
def _matvec(
    x: tl.tensor,
    x_stride: int,
    x_group_stride: int,
    out: tl.tensor,
    tokens: int,
    ids: tl.tensor,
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
    RUNS: tl.constexpr,
    RUN_ROWS: tl.constexpr,
    SHARED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    PREFETCH: tl.constexpr,
    WHOLE_ROW: tl.constexpr,
) -> None:
    # Programs that read the same weights are neighbours, and those of the shared experts come first.
    token, block, group = tl.program_id(0) % tokens, tl.program_id(0) // tokens, GROUPS - 1 - tl.program_id(1)
    x += token * x_stride + group * x_group_stride
    if normed is not None:
        if block == tl.cdiv(OUTPUTS, ROWS):  # one more program, which only writes the normalised input
            pdl_wait_and_launch()
            whole = tl.arange(0, WHOLE_ROW)
            row = normalise(x, norm_weight, eps, COLUMNS, WHOLE_ROW)
            tl.store(normed + token * COLUMNS + whole, row, whole < COLUMNS)
            return

    rows = output_rows(block, OUTPUTS, ROWS, GATED) + (RUN_ROWS - OUTPUTS * (1 + GATED))
    if ids is None:
        rows += group.to(tl.int64) * RUN_ROWS
        tile = LOAD(values, scales, rows, 0, COLUMNS, SCALE_BLOCK, DEPTH)
        if PREFETCH and COLUMNS > DEPTH:
            prefetch_rows(values, rows, STORED_COLUMNS)
        pdl_wait_and_launch()
    else:
        if PREFETCH and SHARED:
            if group >= GROUPS - SHARED:
                prefetch_rows(values, rows + (RUNS - GROUPS + group).to(tl.int64) * RUN_ROWS, STORED_COLUMNS)
        pdl_wait()
        pdl_launch_dependents()  # only now, because `_sum_experts` reads the ids without waiting
        expert = tl.load(ids + token * GROUPS + group)
        if expert < 0:
            return
        rows += expert.to(tl.int64) * RUN_ROWS
        tile = LOAD(values, scales, rows, 0, COLUMNS, SCALE_BLOCK, DEPTH)

    sums, squares = tl.zeros((ROWS, DEPTH // SPAN), tl.float32), tl.zeros((1, DEPTH // SPAN), tl.float32)
    for start in tl.static_range(0, COLUMNS, DEPTH):
        if start > 0:
            tile = LOAD(values, scales, rows, start, COLUMNS, SCALE_BLOCK, DEPTH)
        inputs = _load_row(x, start, COLUMNS, DEPTH, SPAN)
        if norm_weight is not None:
            squares += _thread_sums(inputs * inputs, SPAN)
            inputs *= _load_row(norm_weight, start, COLUMNS, DEPTH, SPAN)
        sums += _thread_sums(tile.to(tl.float32) * inputs, SPAN)
    result = tl.sum(sums, 1)
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(squares) / COLUMNS + eps)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (ROWS // 2, 2)))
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
    limit: float | None = None,
    ids: Tensor | None = None,
    experts: int = 0,
    shared: int = 0,
) -> Tensor:
    """Fill out, [tokens, outputs] or [tokens, groups, outputs], which is contiguous, as `normed` is.

    The weight has a run of rows for each group, or for each of the `experts` that `ids` names, and the outputs come
    from the end of the run. x has a row for each token, or one for each token and group.
    """
    tokens, outputs = out.shape[0], out.shape[-1]
    groups = out.shape[1] if out.dim() == 3 else 1
    runs, rows, whole_row = experts or groups, max(tile.n, 1 + gated), power_of_two(weight.columns)
    blocks = cdiv(outputs * (1 + gated), rows) + (normed is not None)
    launch(
        _matvec,
        (blocks * tokens, groups),
        *(x, x.stride(0), x.stride(1) if x.dim() == 3 else 0, out, tokens, ids),
        *(norm or (None, 0.0)),
        *(normed, residual, 0 if residual is None else residual.stride(0)),
        **weight_arguments(weight),
        GROUPS=groups,
        RUNS=runs,
        RUN_ROWS=weight.rows // runs,
        SHARED=shared,
        OUTPUTS=outputs,
        GATED=gated,
        LIMIT=limit,
        ROWS=rows,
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
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    token, block = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    rows = output_rows(block, OUTPUTS, ROWS, False)
    for choice in tl.static_range(PREFETCH):
        # A volatile read, since this kernel has not waited. The one before it has, and was not the writer.
        ahead = tl.maximum(tl.load(ids + token * CHOICES + choice, volatile=True), 0)
        prefetch_rows(values, rows + ahead.to(tl.int64) * OUTPUTS, STORED_COLUMNS)
    pdl_wait_and_launch()
    sums = tl.zeros((ROWS, DEPTH // SPAN), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        expert, share = tl.load(ids + pair), tl.load(weights + pair)
        expert_rows = rows + tl.maximum(expert, 0).to(tl.int64) * OUTPUTS
        for start in tl.static_range(0, COLUMNS, DEPTH):
            tile = LOAD(values, scales, expert_rows, start, COLUMNS, SCALE_BLOCK, DEPTH)
            inputs = _load_row(x + pair * COLUMNS, start, (expert >= 0) * COLUMNS, DEPTH, SPAN)
            sums += _thread_sums(tile.to(tl.float32) * inputs, SPAN) * tl.where(expert >= 0, share, 0.0)
    result, outputs = tl.sum(sums, 1), block * ROWS + tl.arange(0, ROWS)
    if residual is not None:
        result += tl.load(residual + token * residual_stride + outputs, outputs < OUTPUTS).to(tl.float32)
    tl.store(out + token * OUTPUTS + outputs, result, outputs < OUTPUTS)


def sum_experts(
    x: Tensor, ids: Tensor, weights: Tensor, down: Weight, residual: Tensor | None, out: Tensor, tile: VectorTile
) -> Tensor:
    """The experts' second product and their weighted sum. x, [tokens, choices, width], comes straight from `matvec`."""
    tokens, outputs = out.shape
    launch(
        _sum_experts,
        (cdiv(outputs, tile.n) * tokens,),
        *(x, ids, weights, residual, 0 if residual is None else residual.stride(0), out, tokens),
        **weight_arguments(down),
        CHOICES=ids.shape[1],
        OUTPUTS=outputs,
        ROWS=tile.n,
        **_spread(tile, down),
        PREFETCH=min(tile.prefetch, ids.shape[1]),
        pdl=True,
    )
    return out
