"""Activation quantisation, fused with the norm before it."""

from typing import TypeGuard

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.norm.kernels import normalise, rms_norm
from latentserve.ops.norm.reference import Norm
from latentserve.ops.quant.e4m3 import narrow, row_range
from latentserve.ops.quant.reference import QuantisedInput
from latentserve.ops.runtime.launch import cdiv, dense_rows, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.runtime.policy import ON_GPU, policy
from latentserve.ops.weight import Quantised, Weight

FLOAT4_GROUP = tl.constexpr(128)  # the columns that are reordered together for a four-bit weight
_FEWEST_COLUMNS = 32  # that the eight-bit tensor cores take at once


def quantises_input(weight: Weight) -> TypeGuard[Quantised]:
    """Whether this GPU multiplies in eight bits. If not, the GEMM is weight-only: it dequantises the weight."""
    if not isinstance(weight, Quantised) or weight.encoding.activations == "plain" or weight.block[1] < _FEWEST_COLUMNS:
        return False
    if weight.is_packed:
        return policy().wgmma and weight.columns % FLOAT4_GROUP.value == 0
    return weight.values.dtype == torch.int8 or policy().fp8


def empty_quantised(weight: Quantised, *shape: int) -> QuantisedInput:
    """Room for the weight's input. The shape leaves out the columns."""
    dtype, group = weight.input_format
    scales = weight.values.new_empty(*shape, cdiv(weight.columns, group), dtype=torch.float32)
    return QuantisedInput(weight.values.new_empty(*shape, weight.columns, dtype=dtype), scales)


@triton.jit
def quantise_groups(
    x: tl.tensor, input_scale: tl.tensor, DTYPE: tl.constexpr, POWER_OF_TWO: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """x: [groups, columns] float32. Returns its values in eight bits, and their scales, [groups, 1]."""
    LARGEST: tl.constexpr = 127.0 if tl.int8 == DTYPE else 448.0
    if input_scale is None:
        scales = row_range(x) / LARGEST
    else:
        scales = tl.load(input_scale) + 0 * row_range(x)  # which keeps a NaN
    if POWER_OF_TWO:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True) + 0 * scales
    x *= 1 / scales
    if tl.int8 == DTYPE:
        values = tl.floor(tl.minimum(tl.maximum(x, -LARGEST), LARGEST) + 0.5).to(DTYPE)
    elif ON_GPU:
        values = x.to(DTYPE)  # saturates
    else:
        values = narrow(x, DTYPE)
    return values, scales


@triton.jit(do_not_specialize=["group_stride"])
def _quantise_input(
    x: tl.tensor,
    x_stride: int,
    values: tl.tensor,
    scales: tl.tensor,
    scales_stride: int,
    group_stride: int,
    input_scale: tl.tensor,
    norm_weight: tl.tensor,
    eps: float,
    normed: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    FLOAT4: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < COLUMNS
    pdl_wait_and_launch()
    if norm_weight is None:
        row = tl.load(x + token * x_stride + columns, inside, other=0.0).to(tl.float32)
    else:
        row = normalise(x + token * x_stride, norm_weight, eps, COLUMNS, BLOCK)
        if normed is not None:
            tl.store(normed + token * COLUMNS + columns, row, inside)
    row = tl.reshape(row, (BLOCK // GROUP, GROUP))
    row, row_scales = quantise_groups(row, input_scale, values.dtype.element_ty, POWER_OF_TWO)
    if FLOAT4:  # see `float4_order`
        row = tl.permute(tl.reshape(row, (BLOCK // FLOAT4_GROUP, 4, 4, 8)), (0, 3, 1, 2))
    tl.store(values + token * COLUMNS + columns, tl.reshape(row, (BLOCK,)), inside)
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    groups = tl.program_id(1) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)[:, None]
    tl.store(scales + token * scales_stride + groups * group_stride, row_scales, groups < GROUPS)


def quantise_input(
    x: Tensor, weight: Quantised, norm: Norm | None = None, normed: Tensor | None = None
) -> QuantisedInput:
    return quantise_into(empty_quantised(weight, x.shape[0]), x, weight, norm, normed)


def quantise_into(
    out: QuantisedInput, x: Tensor, weight: Quantised, norm: Norm | None, normed: Tensor | None
) -> QuantisedInput:
    x, group, whole_row = dense_rows(x), power_of_two(weight.input_format[1]), power_of_two(weight.columns)
    block = max(group, min(whole_row, 2048) if norm is None else whole_row)
    launch(
        _quantise_input,
        (x.shape[0], cdiv(weight.columns, block)),
        *(x, x.stride(0), *out, *out.scales.stride(), weight.input_scale, *(norm or (None, 0.0)), normed),
        *(weight.columns, group, block, weight.encoding.activations == "power_of_two", weight.is_packed),
        num_warps=min(max(block // 512, 1), 16),
        pdl=True,
    )
    return out


def quantise_grouped(x: Tensor, weight: Quantised) -> QuantisedInput:
    """`quantise_input` for x of [tokens, groups, columns]."""
    return QuantisedInput(*(tensor.unflatten(0, x.shape[:2]) for tensor in quantise_input(x.flatten(0, 1), weight)))


def prepare_input(
    x: Tensor, weight: Weight, norm: Norm | None = None, normed: Tensor | None = None
) -> Tensor | QuantisedInput:
    """norm(x), in the form in which `matmul` multiplies it by this weight."""
    if quantises_input(weight):
        return quantise_input(x, weight, norm, normed)
    return x if norm is None else rms_norm(x, norm, normed)
