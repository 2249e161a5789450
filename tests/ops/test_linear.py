from unittest import mock

import pytest
import torch

from latentserve.ops.embedding.reference import embed, locate_tokens
from latentserve.ops.gemm.reference import gated_linear, grouped_linear, linear
from latentserve.ops.norm.reference import rms_norm
from tests.support.kernels import DEVICE, DTYPE, ON_GPU, assert_close, padded, rand, random_norm, random_weight

pytestmark = pytest.mark.usefixtures("poisoned_memory")
TOKENS = [1, 2, 5, 70, 300] if ON_GPU else [1, 2, 5, 70]
SIZES = [(4100, 2304), (200, 80)] if ON_GPU else [(44, 1104), (100, 80)]


@pytest.mark.parametrize("width", [48, 2304])
def test_norm_of_a_view(width):
    x, norm = padded(rand(5, width)), random_norm(width)
    assert_close(rms_norm.kernel(x, norm), rms_norm.reference(x, norm))
    assert_close(rms_norm.kernel(x.T.contiguous().T, norm), rms_norm.reference(x, norm))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("rows", "columns"), SIZES)
def test_linear_with_residual(tokens, rows, columns):
    x, weight, residual = padded(rand(tokens, columns)), random_weight(rows, columns), padded(rand(tokens, rows))
    assert_close(linear.kernel(x, weight, residual=residual), linear.reference(x, weight, residual=residual))


@pytest.mark.parametrize("tokens", TOKENS)
def test_linear_with_norm_gives_float32_and_the_normed_input(tokens):
    x, weight, norm = padded(rand(tokens, 2064)), random_weight(19, 2064), random_norm(2064)
    normed = torch.empty(tokens, 2064, dtype=DTYPE, device=DEVICE)
    out = linear.kernel(x, weight, norm=norm, normed=normed, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_close(out, linear.reference(x, weight, norm=norm, out_dtype=torch.float32))
    assert_close(normed, rms_norm.reference(x, norm))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("limit", [None, 0.5, (1.5, 2.5)])
def test_gated_linear(tokens, limit):
    rows, columns = SIZES[0] if limit else SIZES[1]
    x, weight, norm = rand(tokens, columns), random_weight(rows, columns), random_norm(columns)
    got, want = (each(x, weight, norm=norm, limit=limit) for each in (gated_linear.kernel, gated_linear.reference))
    assert_close(got, want)


@pytest.mark.parametrize("tokens", TOKENS)
def test_grouped_linear(tokens):
    x, weight = padded(rand(tokens, 3, 64)), random_weight(3 * 72, 64)
    assert_close(grouped_linear.kernel(x, weight, skip=32), grouped_linear.reference(x, weight, skip=32))


@pytest.mark.parametrize("tokens", [3, 13])
def test_thin_gemms_are_split_along_k(tokens, monkeypatch):
    from latentserve.ops.gemm import matmul

    monkeypatch.setattr(matmul, "sum_splits", summed := mock.Mock(wraps=matmul.sum_splits))
    x, weight, residual = padded(rand(tokens, 3344)), random_weight(52, 3344), padded(rand(tokens, 52))
    got = linear.kernel(x, weight, residual=residual)
    assert_close(got, linear.reference(x, weight, residual=residual))
    assert torch.equal(got, linear.kernel(x, weight, residual=residual))
    limit = 0.5 if tokens == 3 else (4.0, 25.0)
    assert_close(gated_linear.kernel(x, weight, limit=limit), gated_linear.reference(x, weight, limit=limit))
    x = rand(tokens, 2, 3344)
    assert_close(grouped_linear.kernel(x, weight, skip=6), grouped_linear.reference(x, weight, skip=6))
    assert summed.call_count == 4


def test_embed_gives_zeros_outside_its_share():
    table, ids = padded(rand(10, 1100)), torch.tensor([5, 14, 4, 15, 9], dtype=torch.int32, device=DEVICE)
    out = embed.kernel(ids, table, 5)
    assert torch.equal(out, embed.reference(ids, table, 5))
    assert torch.equal(out[1], table[9]) and not out[2:4].any()


def test_locate_tokens():
    ids, positions, slots, last, table = (
        torch.tensor(values, dtype=torch.int32, device=DEVICE)
        for values in ([7, -1, 0], [3, 65, 0], [0, 1, -1], [8, 9], [[2, 0], [1, 2**26]])
    )
    for version in (locate_tokens.kernel, locate_tokens.reference):
        found, rows = version(ids, positions, slots, last, table, 64)
        assert (found.tolist(), rows.tolist()) == ([7, 9, 0], [131, 2**32 + 1, -1])


@pytest.mark.gpu
def test_activations_past_element_2_to_the_31():
    x, weight, norm = (
        torch.empty(2**20 + 8, 2048, dtype=DTYPE, device=DEVICE),
        random_weight(64, 2048),
        random_norm(2048),
    )
    x[-8:] = rand(8, 2048)
    assert_close(gated_linear.kernel(x, weight)[-8:], gated_linear.reference(x[-8:], weight))
    expected = rms_norm.reference(x[-8:], norm)
    assert_close(rms_norm.kernel(x, norm, out=x)[-8:], expected)
