"""RMS normalisation."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.norm.reference import Norm
from latentserve.ops.runtime.launch import dense_rows, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch


@triton.jit
def normalise(x: tl.tensor, weight: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """One row, from pointers to it and to the norm's weight: [BLOCK] float32."""
    columns = tl.arange(0, BLOCK)
    row = tl.load(x + columns, columns < WIDTH, other=0.0).to(tl.float32)
    gain = tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)
    return row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain


@triton.jit
def _rms_norm(
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    eps: float,
    out: tl.tensor,
    out_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pdl_wait_and_launch()
    row = normalise(x + token * x_stride, weight, eps, WIDTH, BLOCK)
    tl.store(out + token * out_stride + columns, row, columns < WIDTH)


def rms_norm(x: Tensor, norm: Norm, out: Tensor | None = None) -> Tensor:
    x, block = dense_rows(x), power_of_two(x.shape[1])
    out = x.new_empty(x.shape) if out is None else out
    arguments = x, x.stride(0), *norm, out, out.stride(0), x.shape[1], block
    launch(_rms_norm, (x.shape[0],), *arguments, pdl=True, num_warps=min(max(block // 512, 1), 16))
    return out
