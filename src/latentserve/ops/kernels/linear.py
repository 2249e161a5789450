"""Which product serves a dense layer: `matvec`, `matmul` or cuBLAS."""

import torch
from torch import Tensor

from latentserve.ops.kernels import tiles
from latentserve.ops.kernels.matmul import matmul
from latentserve.ops.kernels.matvec import matvec
from latentserve.ops.kernels.norm import dense_rows, rms_norm
from latentserve.ops.norm import Norm
from latentserve.ops.weight import Weight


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
    out = x.new_empty(tokens, weight.rows, dtype=out_dtype)
    if tokens <= tiles.VECTOR_TOKENS:
        return matvec(x, weight, out, _vector_tile(weight), norm=norm, normed=normed, residual=residual)
    if norm is not None:
        x = rms_norm(x, norm, normed)
    if tokens <= tiles.OWN_MATMUL_TOKENS or not weight.values.dtype == x.dtype == out.dtype:
        return matmul(x, weight, out, _tile(tokens, weight.rows), residual=residual)
    if residual is None:
        return torch.mm(x, weight.values.T, out=out)
    return torch.addmm(residual, x, weight.values.T, out=out)


def gated_linear(x: Tensor, weight: Weight, *, norm: Norm | None = None, limit: float | None = None) -> Tensor:
    x, tokens = dense_rows(x), x.shape[0]
    out = x.new_empty(tokens, weight.rows // 2)
    if tokens <= tiles.VECTOR_TOKENS:
        return matvec(x, weight, out, _vector_tile(weight), norm=norm, gated=True, limit=limit)
    x = x if norm is None else rms_norm(x, norm)
    return matmul(x, weight, out, _tile(tokens, weight.rows), gated=True, limit=limit)


def grouped_linear(x: Tensor, weight: Weight, *, skip: int = 0, out: Tensor | None = None) -> Tensor:
    x, (tokens, groups, _) = dense_rows(x), x.shape
    outputs = weight.rows // groups - skip
    out = x.new_empty(tokens, groups, outputs) if out is None else out
    if tokens <= tiles.VECTOR_TOKENS:
        return matvec(x, weight, out, _vector_tile(weight))
    tile = _tile(tokens, groups * outputs)
    return matmul(x, weight, out, tile._replace(rows=min(tile.rows, 128)))


def _vector_tile(weight: Weight) -> tiles.VectorTile:
    return tiles.VECTOR_NARROW if weight.columns <= 1024 else tiles.pick(tiles.VECTOR, weight.rows)


def _tile(tokens: int, rows: int) -> tiles.Tile:
    return tiles.pick(tiles.DENSE_FEW_ROWS if rows <= tiles.FEW_ROWS else tiles.DENSE, tokens)
