import pytest
import torch

from latentserve.ops.compress.window import ring_history
from latentserve.ops.engram.reference import Gate, add_gated, decode_rows, recent_tokens
from latentserve.ops.mhc.reference import STREAMS, TAIL
from tests.support.batches import make_batch
from tests.support.kernels import DEVICE, DTYPE, ON_GPU, assert_close, padded, rand


@pytest.mark.parametrize(
    ("spans", "padding"),
    [([(0, 1), (1, 2), (2, 7), (18, 16), (131069, 3)], 3), ([(255, 1), (0, 17), (1, 17), (245, 140)], 0)],
    ids=["graph", "mixed"],
)
def test_recent_tokens(spans, padding):
    batch = make_batch(spans, DEVICE, padding=padding)
    batch.token_ids = 1000 * batch.positions + batch.token_slots.clamp(min=0)
    ring = torch.full((len(spans), ring_history(4), 1), -7, dtype=torch.int32, device=DEVICE)
    for span in batch.host_spans():
        for position in range(max(span.start - 3, 0), span.start):
            ring[span.slot, position % ring.shape[1]] = 1000 * position + span.slot
    back = torch.arange(4, device=DEVICE)
    exists = (batch.positions[:, None] >= back) & (batch.token_slots[:, None] >= 0)
    rings = [ring, ring.clone()]
    for version, own in zip((recent_tokens.reference, recent_tokens.kernel), rings, strict=True):
        version(own, batch, found := ring.new_zeros(len(exists), 4))
        assert torch.equal(found, torch.where(exists, batch.token_ids[:, None] - 1000 * back, -1).int())
    assert torch.equal(*rings)


@pytest.mark.parametrize("columns", [192, 1536])
def test_decode_rows(columns, poisoned_memory):
    values = torch.randint(256, (3, columns), dtype=torch.uint8, device=DEVICE)
    values[values & 0x7F == 0x7F] = 1  # no NaN
    exponents = torch.randint(100, 140, (3, columns // 32), dtype=torch.uint8, device=DEVICE)
    assert torch.equal(decode_rows.kernel(values, exponents, DTYPE), decode_rows.reference(values, exponents, DTYPE))


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 64), (2, 80)] + [(300, 5120)] * ON_GPU)
def test_add_gated(tokens, hidden, poisoned_memory):
    streams, found = padded(rand(tokens, STREAMS * hidden + TAIL)), padded(rand(tokens, (STREAMS + 1) * hidden))
    streams[0] = 0  # as in padding, where only the epsilon keeps the norm finite
    gate = Gate(*(1 + 0.5 * rand(STREAMS, hidden, dtype=torch.float32) for _ in range(2)), 1e-20)
    got = add_gated.kernel(streams, found, gate)
    assert_close(got, add_gated.reference(streams, found, gate))
    assert torch.equal(got[:, -TAIL:], streams[:, -TAIL:])
