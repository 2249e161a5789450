"""Large dense FP8 products through cuBLAS, which has DeepSeek's block scaling on Hopper from CUDA 12.9 on."""

from typing import TypeGuard

import torch
from torch import Tensor

from latentserve.ops.norm.reference import Norm
from latentserve.ops.quant.kernels import round_into, takes_rounded
from latentserve.ops.quant.reference import QuantisedInput
from latentserve.ops.runtime.launch import cdiv
from latentserve.ops.runtime.policy import policy
from latentserve.ops.weight import Quantised, Weight

_SCALE_RUN = 4  # cuBLAS wants this to divide the tokens, and the scales of a weight's row


def library_takes(weight: Weight) -> TypeGuard[Quantised]:
    if not (policy().cublas_fp8 and takes_rounded(weight)):
        return False
    return weight.block == (128, 128) and weight.columns % (128 * _SCALE_RUN) == 0 and weight.rows % 16 == 0


def round_for_library(
    x: Tensor, weight: Quantised, norm: Norm | None = None, normed: Tensor | None = None
) -> QuantisedInput:
    """With up to three unwritten tokens at the end, and the scales of each column group side by side."""
    tokens = cdiv(x.shape[0], _SCALE_RUN) * _SCALE_RUN
    scales = weight.scales.new_empty(weight.scales.shape[1], tokens).T
    return round_into(QuantisedInput(weight.values.new_empty(tokens, weight.columns), scales), x, weight, norm, normed)


def library_product(x: QuantisedInput, weight: Quantised) -> Tensor:
    return torch._scaled_mm(x.values, weight.values.T, x.scales, weight.scales.T, out_dtype=torch.bfloat16)
