"""Which GEMM serves a dense layer: `matvec`, `matmul` or cuBLAS."""

from typing import TypeGuard

import torch
from torch import Tensor

from latentserve.ops.gemm import tiles
from latentserve.ops.gemm.dequantise import dequantise
from latentserve.ops.gemm.matmul import matmul
from latentserve.ops.gemm.matvec import matvec
from latentserve.ops.gemm.reference import Limit
from latentserve.ops.norm.reference import Norm
from latentserve.ops.quant.kernels import prepare_input, quantise_grouped, quantise_into, quantises_input
from latentserve.ops.quant.reference import QuantisedInput
from latentserve.ops.runtime.launch import cdiv, dense_rows
from latentserve.ops.runtime.policy import policy
from latentserve.ops.weight import Quantised, Weight

_SCALE_RUN = 4  # cuBLAS wants this to divide the tokens, and the scales of a weight's row


def linear(
    x: Tensor,
    weight: Weight,
    *,
    norm: Norm | None = None,
    normed: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    x, tokens = dense_rows(x), x.shape[0]
    residual = None if residual is None else dense_rows(residual)
    if tokens > tiles.OWN_FP8_TOKENS and (out_dtype or x.dtype) == torch.bfloat16 and cublas_takes(weight):
        result = cublas_fp8(quantise_for_cublas(x, weight, norm, normed), weight)[:tokens]
        return result if residual is None else result.add_(residual)
    out = x.new_empty(tokens, weight.rows, dtype=out_dtype)
    if tiles.takes_vectors(weight, tokens):
        return matvec(x, weight, out, _vector_tile(weight), norm=norm, normed=normed, residual=residual)
    inputs = prepare_input(x, weight, norm, normed)
    if isinstance(inputs, Tensor) and isinstance(weight, Quantised) and tokens > tiles.OWN_WEIGHT_ONLY_TOKENS:
        weight = dequantise(weight, x.dtype)
    if isinstance(inputs, Tensor) and weight.values.dtype == x.dtype:
        if tokens > tiles.OWN_TOKENS and out.dtype == x.dtype:
            if residual is None:
                return torch.mm(inputs, weight.values.T, out=out)
            return torch.addmm(residual, inputs, weight.values.T, out=out)
        if tokens > tiles.OWN_FLOAT32_TOKENS and residual is None:
            return torch.mm(inputs, weight.values.T, out_dtype=out.dtype, out=out)
    return multiply(inputs, weight, out, residual)


def multiply(inputs: Tensor | QuantisedInput, weight: Weight, out: Tensor, residual: Tensor | None = None) -> Tensor:
    """`linear` on tensor cores, from a prepared input."""
    matmul(inputs, weight, out, _tile(weight, out.shape[0], weight.rows, quantises_input(weight)), residual=residual)
    return out


def long_linear(x: Tensor, weight: Weight) -> Tensor:
    """For rows whose number does not follow from the step's token count: one kernel variant serves any number."""
    if not isinstance(weight, Quantised):
        return torch.mm(x, weight.values.T)
    if cublas_takes(weight):
        return cublas_fp8(quantise_for_cublas(x, weight), weight)[: x.shape[0]]
    out = x.new_empty(x.shape[0], weight.rows)
    matmul(prepare_input(x, weight), weight, out, _tile(weight, tiles.ANY, weight.rows, quantises_input(weight)))
    return out


def gated_linear(x: Tensor, weight: Weight, *, norm: Norm | None = None, limit: Limit = None) -> Tensor:
    x, tokens = dense_rows(x), x.shape[0]
    out = x.new_empty(tokens, weight.rows // 2)
    if tiles.takes_vectors(weight, tokens):
        return matvec(x, weight, out, _vector_tile(weight), norm=norm, gated=True, limit=limit)
    tile = _tile(weight, tokens, weight.rows, quantises_input(weight))
    matmul(prepare_input(x, weight, norm), weight, out, tile, gated=True, limit=limit)
    return out


def grouped_linear(x: Tensor, weight: Weight, *, skip: int = 0, out: Tensor | None = None) -> Tensor:
    x, (tokens, groups, _) = dense_rows(x), x.shape
    outputs = weight.rows // groups - skip
    out = x.new_empty(tokens, groups, outputs) if out is None else out
    if tiles.takes_vectors(weight, tokens):
        return matvec(x, weight, out, _vector_tile(weight))
    # Rows are skipped by attention's absorbed form, whose input is not the one that the weight was quantised for.
    inputs = quantise_grouped(x, weight) if not skip and quantises_input(weight) else x
    tile = _tile(weight, tokens, groups * outputs, quantised=isinstance(inputs, QuantisedInput))
    matmul(inputs, weight, out, tile._replace(n=min(tile.n, 128)))
    return out


def _vector_tile(weight: Weight) -> tiles.VectorTile:
    tables = tiles.vector_tiles(weight)
    return tables.narrow if weight.columns <= 1024 else tiles.pick(tables.wide, weight.rows)


def _tile(weight: Weight, tokens: float, rows: int, quantised: bool) -> tiles.Tile:
    tables = tiles.matrix_tiles(weight, quantised)
    return tiles.pick(tables.dense_few_rows if rows <= tiles.FEW_ROWS else tables.dense, tokens)


def cublas_takes(weight: Weight) -> TypeGuard[Quantised]:
    """cuBLAS has DeepSeek's FP8 block scaling on Hopper, from CUDA 12.9 on."""
    if not (policy().cublas_fp8 and quantises_input(weight)):
        return False
    return weight.block == (128, 128) and weight.columns % (128 * _SCALE_RUN) == 0 and weight.rows % 16 == 0


def quantise_for_cublas(
    x: Tensor, weight: Quantised, norm: Norm | None = None, normed: Tensor | None = None
) -> QuantisedInput:
    """With up to three unwritten tokens at the end, and the scales of each column group side by side."""
    tokens = cdiv(x.shape[0], _SCALE_RUN) * _SCALE_RUN
    scales = weight.scales.new_empty(weight.scales.shape[1], tokens).T
    out = QuantisedInput(weight.values.new_empty(tokens, weight.columns), scales)
    return quantise_into(out, x, weight, norm, normed)


def cublas_fp8(x: QuantisedInput, weight: Quantised) -> Tensor:
    return torch._scaled_mm(x.values, weight.values.T, x.scales, weight.scales.T, out_dtype=torch.bfloat16)
