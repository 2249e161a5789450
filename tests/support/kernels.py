"""Kernels run in bfloat16 on a GPU, and otherwise in float32 in Triton's interpreter, whose bfloat16 is wrong."""

from contextlib import contextmanager

import pytest
import torch

from latentserve.ops.norm.reference import Norm
from latentserve.ops.weight import Weight
from tests.support.offline import CARDS

pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = 1e-2 if ON_GPU else 1e-5


@contextmanager
def paths_of(capability):
    """The kernels take the paths that they would take on this card."""
    from latentserve.ops.runtime.policy import Policy, policy, resolve_policy

    real = policy()
    pretended = Policy.of(capability, real.multiprocessors, min(real.shared_memory, CARDS[capability][1]))
    if any(getattr(pretended, feature) > getattr(real, feature) for feature in ("fp8", "wgmma")):
        pytest.skip(f"needs the features of sm_{capability}")
    resolve_policy(pretended._replace(pdl=real.pdl))
    try:
        yield
    finally:
        resolve_policy(real)


def rand(*shape, dtype=DTYPE):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def padded(tensor):
    """The same values, as a view into wider rows that are NaN beyond them."""
    wide = tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 16), torch.nan)
    return wide[..., : tensor.shape[-1]].copy_(tensor)


def random_weight(rows, columns):
    return Weight(rand(rows, columns) * columns**-0.5, rows, columns)


def random_norm(width):
    return Norm(1 + 0.2 * rand(width), 1e-5)


def assert_close(got, want, tolerance=TOLERANCE):
    """The relative error of every entry of the first dimension, so that one wrong token cannot hide among many."""
    assert got.shape == want.shape
    got, want = (tensor.double().reshape(len(tensor), -1 if len(tensor) else 1) for tensor in (got, want))
    errors = (got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-20)
    assert (errors <= tolerance).all(), f"row {errors.nan_to_num(torch.inf).argmax()} is off by {errors.max():.2e}"
