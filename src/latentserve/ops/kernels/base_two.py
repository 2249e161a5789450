"""Kernels exponentiate to the base 2, which takes the hardware one instruction."""

import math

import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
