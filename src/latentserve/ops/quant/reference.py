"""Activation quantisation, for GEMMs with quantised weights. Only kernels multiply in eight bits."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.runtime.dispatch import operation
from latentserve.ops.weight import Quantised

LARGEST = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}
SMALLEST_RANGE = 1e-10  # keeps the scale of an all-zero row positive


class QuantisedInput(NamedTuple):
    """Activations in a weight's `input_format`, with a scale for each row and group of its columns."""

    values: Tensor  # [..., columns], contiguous
    scales: Tensor  # [..., groups] float32


def float4_order(columns: int, device: torch.device) -> Tensor:
    """Which column stands in each place of a four-bit weight's input: see `gemm.float4`."""
    return torch.arange(columns, device=device).view(-1, 4, 4, 8).permute(0, 3, 1, 2).flatten()


@operation(kernel="latentserve.ops.quant.kernels:quantise_input")
def quantise_input(
    x: Tensor, weight: Quantised, norm: Norm | None = None, normed: Tensor | None = None
) -> QuantisedInput:
    """norm(x), for x of [tokens, columns], as the weight's format quantises it. norm(x) is also written to `normed`."""
    if norm is not None:
        x = rms_norm.reference(x.float(), norm)
        if normed is not None:
            normed.copy_(x)
    dtype, group = weight.input_format
    groups = functional.pad(x.float(), (0, -weight.columns % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(-1).clamp(min=SMALLEST_RANGE) / LARGEST[dtype]
    if weight.input_scale is not None:
        scales = weight.input_scale.expand_as(scales).contiguous()
    elif weight.encoding.activations == "power_of_two":
        scales = scales.double().log2().ceil().exp2().float()
    values = (groups / scales[..., None]).clamp(-LARGEST[dtype], LARGEST[dtype]).flatten(1)[:, : weight.columns]
    if weight.is_packed:
        values = values[:, float4_order(weight.columns, x.device)]
    return QuantisedInput(
        (values if dtype.is_floating_point else (values + 0.5).floor()).to(dtype).contiguous(), scales
    )
