import pytest
import torch

from latentserve.ops.mhc import kernels as hyper
from latentserve.ops.mhc.reference import (
    SHARES,
    STREAMS,
    TAIL,
    StreamMixer,
    read_late,
    read_streams,
    write_and_read_streams,
    write_streams,
)
from tests.support.kernels import ON_GPU, assert_close, padded, rand

SIZES = [(1, 1088), (19, 72)] + [(1, 4096), (200, 4096), (1000, 7168)] * ON_GPU


def random_mixer(hidden, writes):
    rows, columns = STREAMS + SHARES * writes, STREAMS * hidden
    projection, base = rand(rows, columns, dtype=torch.float32) * columns**-0.5, rand(rows, dtype=torch.float32)
    return StreamMixer(projection, base, 1 + 0.3 * rand(3 if writes else 1, dtype=torch.float32), 1e-2, 1e-3, 3)


@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize(("few_tokens", "some_tokens"), [(256, 1024), (0, 1024), (0, 0)])
@pytest.mark.parametrize(("tokens", "hidden"), SIZES)
def test_read_streams(tokens, hidden, few_tokens, some_tokens, writes, monkeypatch, poisoned_memory):
    """Large epsilons and few iterations, so that a slip in either shows."""
    monkeypatch.setattr(hyper, "FEW_TOKENS", few_tokens)
    monkeypatch.setattr(hyper, "SOME_TOKENS", some_tokens)
    streams, mixer = padded(0.3 * rand(tokens, STREAMS * hidden)), random_mixer(hidden, writes)
    for got, want in zip(read_streams.kernel(streams, mixer), read_streams.reference(streams, mixer), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("tokens", "hidden"), SIZES)
def test_write_streams(tokens, hidden, poisoned_memory):
    streams, output = padded(rand(tokens, STREAMS * hidden)), padded(rand(tokens, hidden))
    shares = rand(tokens, SHARES, dtype=torch.float32)
    assert_close(write_streams.kernel(streams, output, shares), write_streams.reference(streams, output, shares))


@pytest.mark.parametrize(("tokens", "hidden"), [(2, 1088), (3, 72)] + [(300, 5120)] * ON_GPU)
def test_streams_that_are_read_late(tokens, hidden, poisoned_memory):
    streams, output = padded(rand(tokens, STREAMS * hidden + TAIL)), rand(tokens, hidden)
    mixer = random_mixer(hidden, writes=True)._replace(late=True)
    (x, shares), wanted = read_streams.kernel(streams, mixer), read_streams.reference(streams, mixer)
    assert_close(x, wanted[0])
    assert_close(shares, wanted[1])
    written = write_streams.kernel(streams, output, shares)
    assert_close(written, write_streams.reference(streams, output, shares))
    assert_close(written[:, -TAIL:].float().view(tokens, -1, STREAMS).sum(1), shares[:, SHARES:], 1e-4)
    assert_close(read_late.kernel(written), read_late.reference(written))


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 1088), (19, 72), (65, 72)] + [(1, 4096), (64, 5120)] * ON_GPU)
def test_write_and_read_streams(tokens, hidden, late, poisoned_memory):
    streams, output = padded(0.3 * rand(tokens, STREAMS * hidden + TAIL * late)), padded(rand(tokens, hidden))
    shares = 0.3 * rand(tokens, SHARES + STREAMS * late, dtype=torch.float32)
    mixer = random_mixer(hidden, writes=True)._replace(late=late)
    written, *read = write_and_read_streams.kernel(streams, output, shares, mixer)
    assert_close(written, write_streams.reference(streams, output, shares))
    for got, want in zip(read, read_streams.reference(written, mixer), strict=True):
        assert_close(got, want)


def test_the_zero_streams_of_padding_stay_finite():
    x, shares = read_streams.kernel(0 * rand(2, STREAMS * 64), random_mixer(64, writes=True))
    assert not x.any() and shares.isfinite().all()
