"""GEMMs with weights, and what is fused around them."""

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.runtime.dispatch import operation
from latentserve.ops.weight import Weight

# Of SwiGLU: one hard limit, or a soft one for the gate and another for `up`, which is Kimi K3's "situ".
Limit = float | tuple[float, float] | None

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_ONEDNN_ELEMENTS = 1 << 18  # for a smaller matrix, setting it up costs more than it saves


def gemm(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ matrix.T. In float32 on a CPU, oneDNN can be twice as fast as the library that PyTorch chooses."""
    if _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and matrix.numel() >= _ONEDNN_ELEMENTS and len(x):
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), matrix, None, "none", [], "")
    return functional.linear(x, matrix)


def swiglu(gate_up: Tensor, limit: Limit = None) -> Tensor:
    """gate_up: [tokens, 2 * intermediate]. A hard limit caps the gate from above, and `up` on both sides."""
    gate, up = gate_up.float().chunk(2, -1)
    if isinstance(limit, tuple):
        soft_gate, soft_up = (bound * (x / bound).tanh() for x, bound in zip((gate, up), limit, strict=True))
        return (soft_gate * gate.sigmoid() * soft_up).to(gate_up.dtype)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (functional.silu(gate) * up).to(gate_up.dtype)


@operation(kernel="latentserve.ops.gemm.kernels:linear")
def linear(
    x: Tensor,
    weight: Weight,
    *,
    norm: Norm | None = None,
    normed: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """residual + norm(x) @ weight.T, for x of [tokens, columns]. norm(x) is also written to `normed`, if given."""
    if norm is not None:
        x = rms_norm.reference(x, norm, normed)
    dtype = out_dtype or x.dtype
    out = gemm(x.to(dtype), weight.expand(dtype))
    return out if residual is None else out + residual


@operation(kernel="latentserve.ops.gemm.kernels:gated_linear")
def gated_linear(x: Tensor, weight: Weight, *, norm: Norm | None = None, limit: Limit = None) -> Tensor:
    """SwiGLU, for a weight that stacks the gate's rows on those of `up`: [tokens, rows / 2]."""
    return swiglu(linear.reference(x, weight, norm=norm), limit)


@operation(kernel="latentserve.ops.gemm.kernels:grouped_linear")
def grouped_linear(x: Tensor, weight: Weight, *, skip: int = 0, out: Tensor | None = None) -> Tensor:
    """Multiply each group of x, [tokens, groups, columns], by its own run of rows, less the first `skip` of the run.

    Returns [tokens, groups, rows / groups - skip]; `out`, if given, is contiguous.
    """
    matrices = weight.expand(x.dtype).view(x.shape[1], -1, weight.columns)[:, skip:]
    result = torch.einsum("tgc,grc->tgr", x, matrices)
    return result.contiguous() if out is None else out.copy_(result)
