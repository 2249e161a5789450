"""The kernels of window attention and of the compressors, which share the rings' rules."""

from dataclasses import replace

import pytest
import torch

from latentserve.layers.rope import RopeConfig
from latentserve.ops.batch import Batch
from latentserve.ops.compress.entries import pool_entries, store_entries
from latentserve.ops.compress.reference import Pooling, compress, select_all_entries, select_pooled_tokens
from latentserve.ops.compress.window import copy_to_ring, prepare_heads, ring_history, rotate_back, select_ring_rows
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.mhc.reference import StreamMixer, read_streams, write_and_read_streams, write_streams
from latentserve.ops.mla.reference import store_and_absorb
from latentserve.ops.norm.reference import Norm
from latentserve.ops.sparse.reference import Selection, sparse_attention, top_k
from latentserve.ops.weight import Weight
from tests.support.batches import make_batch, pages_needed
from tests.support.kernels import DEVICE, DTYPE, ON_GPU, TOLERANCE, assert_close, padded, rand, random_norm
from tests.support.offline import CARDS, assert_compiles, every_card
from tests.support.sparse import empty_cache, listed

PAGE = 256
ROPE = RopeConfig(64, 160000.0, adjacent=True).build(DEVICE)
# (cached length, new tokens) of each span, and padding. Blocks end at the first, a middle and the last token of a span.
STEPS = {
    "graph": ([(0, 1), (3, 1), (127, 16), (2, 7), (380, 4), (131069, 3)], 3),
    "mixed": ([(255, 1), (0, 17), (245, 18)] + [(100, 700)] * ON_GPU, 0),
}
every_step = pytest.mark.parametrize("step", STEPS)


def batch_of(step, **options):
    spans, padding = STEPS[step]
    return make_batch(spans, DEVICE, padding=padding, page_size=PAGE, **options)


def ring_before(batch, reach, width, dtype):
    """NaN but for the rows that the step may read."""
    ring = torch.full((len(batch.page_table), ring_history(reach), width), torch.nan, dtype=dtype, device=DEVICE)
    for span in batch.host_spans():
        positions = torch.arange(max(span.start + 1 - reach, 0), span.start)
        ring[span.slot, positions % ring.shape[1]] = rand(len(positions), width, dtype=dtype)
    return ring


def assert_same_rows(got, want, tolerance=TOLERANCE):
    """Written in the same places, and there alike."""
    assert torch.equal(got.isnan(), want.isnan()) and not want.isnan().all()
    assert_close(*(each.flatten(0, -2).nan_to_num(1.0) for each in (got, want)), tolerance)


@every_step
@pytest.mark.parametrize(("heads", "width", "head_norm"), [(5, 128, True), (2, 64, False)] + [(64, 512, True)] * ON_GPU)
def test_prepare_heads_and_rotate_back(step, heads, width, head_norm, poisoned_memory):
    batch, norm = batch_of(step), random_norm(width)
    tokens = len(batch.positions)
    q, kv, ring = rand(tokens, heads, width), padded(rand(tokens, width)), ring_before(batch, 128, width, DTYPE)
    got_q, got_ring = padded(q), ring.clone()
    keys = prepare_heads.kernel(got_q, kv, norm, ROPE, got_ring, batch, head_norm)
    assert_close(keys, prepare_heads.reference(q, kv, norm, ROPE, ring, batch, head_norm))
    assert_close(got_q.flatten(0, 1), q.flatten(0, 1))
    assert_same_rows(got_ring, ring)
    rotate_back.kernel(got_q, batch.positions, ROPE)
    rotate_back.reference(q, batch.positions, ROPE)
    assert_close(got_q[..., -64:], q[..., -64:])
    assert_close(got_q, q)


@pytest.mark.parametrize(("width", "dtype"), [(1, torch.int32), (96, torch.float32), (512, DTYPE)])
def test_copy_to_ring(width, dtype):
    rows, ring = (100 * rand(9, width + 16)).to(dtype)[:, 16:], (100 * rand(3, 5, width)).to(dtype)
    sources, targets = torch.tensor([[8, 0, 3, 3], [0, 14, 7, 5]], device=DEVICE)
    copy_to_ring.kernel(rows, sources, got := ring.clone(), targets)
    copy_to_ring.reference(rows, sources, ring, targets)
    assert got.equal(ring) and ring[2, 4].equal(rows[0])


@every_step
def test_selections(step, poisoned_memory):
    batch = batch_of(step)
    for operation, arguments in ((select_ring_rows, (100, 117)), (select_all_entries, (128,))):
        assert listed(operation.kernel(batch, *arguments)) == listed(operation.reference(batch, *arguments))


def compressor(batch, ratio, width):
    blocks = 2 if ratio == 4 else 1
    pooling = Pooling(rand(ratio, blocks * width, dtype=torch.float32), random_norm(width), ROPE)
    inputs = padded(3 * rand(len(batch.positions), 2 * blocks * width, dtype=torch.float32))
    return inputs, pooling, ring_before(batch, blocks * ratio, 2 * blocks * width, torch.float32)


@every_step
@pytest.mark.parametrize(
    ("ratio", "width", "dtype"),
    [(4, 512, DTYPE), (128, 512, DTYPE), (4, 128, torch.float8_e4m3fn), (128, 64, torch.int8)],
    ids=str,
)
def test_compress(step, ratio, width, dtype):
    batch = batch_of(step)
    inputs, pooling, ring = compressor(batch, ratio, width)
    rows, got_ring = pages_needed(STEPS[step][0], PAGE) * PAGE // ratio, ring.clone()
    got, want = (empty_cache(rows, [width], dtype) for _ in range(2))
    compress.kernel(inputs, pooling, got_ring, got, batch)
    compress.reference(inputs, pooling, ring, want, batch)
    assert_same_rows(got_ring, ring, 0)
    everything = torch.arange(rows, device=DEVICE)
    assert_same_rows(*(each.read(everything, [width], torch.float32) for each in (got, want)))


@every_step
def test_pool_entries(step, poisoned_memory):
    batch = batch_of(step)
    inputs = padded(3 * rand(len(batch.positions), 1024, dtype=torch.float32))
    ring = ring_before(batch, 2, 1024, torch.float32)
    got_ring = ring.clone()
    got = pool_entries.kernel(inputs, got_ring, batch, 2, DTYPE)
    assert_close(got, pool_entries.reference(inputs, ring, batch, 2, DTYPE))
    assert_same_rows(got_ring, ring, 0)


@pytest.mark.parametrize(
    ("step", "ratio", "width", "dtype"),
    [("graph", 2, 64, DTYPE), ("mixed", 1, 512, DTYPE), ("mixed", 2, 128, torch.float8_e4m3fn)],
    ids=str,
)
def test_store_entries(step, ratio, width, dtype):
    batch, norm = batch_of(step), random_norm(width)
    pooled, rows = padded(rand(len(batch.positions), width)), pages_needed(STEPS[step][0], PAGE) * PAGE // ratio
    got, want = (empty_cache(rows, [width], dtype) for _ in range(2))
    store_entries.kernel(pooled, norm, ROPE, got, batch, ratio)
    store_entries.reference(pooled, norm, ROPE, want, batch, ratio)
    everything = torch.arange(rows, device=DEVICE)
    tolerance = TOLERANCE if dtype == DTYPE else 2e-2  # a value on the border of two codes may take either
    assert_same_rows(*(each.read(everything, [width], torch.float32) for each in (got, want)), tolerance)


@every_step
def test_plain_pools_of_four(step):
    spans, padding = STEPS[step]
    batch = make_batch(spans, DEVICE, padding=padding)
    pooling, rows = Pooling(rand(4, 128, dtype=torch.float32)), pages_needed(spans) * 16
    inputs = padded(3 * rand(len(batch.positions), 256, dtype=torch.float32))
    ring = ring_before(batch, 4, 256, torch.float32)
    got_ring, (got, want) = ring.clone(), (empty_cache(rows, [128], torch.float8_e4m3fn) for _ in range(2))
    compress.kernel(inputs, pooling, got_ring, got, batch)
    compress.reference(inputs, pooling, ring, want, batch)
    assert_same_rows(got_ring, ring, 0)
    everything = torch.arange(rows, device=DEVICE)
    assert_same_rows(*(each.read(everything, [128], torch.float32) for each in (got, want)))


@pytest.mark.parametrize("k", [3, 512])
def test_pooled_tokens_are_those_of_the_entries_and_of_the_unfinished_block(k, poisoned_memory):
    batch = make_batch([(0, 5), (61, 6), (2046, 8)], DEVICE, padding=2)
    entries = Selection(batch.positions.new_empty(21 * k), batch.positions.new_empty(21, 2))
    scores = -torch.arange(528.0, device=DEVICE).expand(21, -1)  # the earliest win
    top_k.reference(scores, batch, slice(0, 21), 4, k, entries)
    expected = []
    for span in batch.host_spans():
        rows = batch.context_rows(span).tolist()
        for seen in range(span.start + 1, span.end + 1):
            expected.append(rows[: 4 * min(seen // 4, k)] + rows[seen // 4 * 4 : seen])
    for form in (select_pooled_tokens.reference, select_pooled_tokens.kernel):
        assert listed(form(entries, batch, 4, k)) == [*expected, [], []]


@pytest.mark.gpu
def test_compress_onto_a_page_past_element_two_to_the_31():
    first_page = 2**31 // (512 * PAGE // 4)
    batch = batch_of("mixed", first_page=first_page)
    inputs, pooling, ring = compressor(batch, 4, 512)
    values = rand(1, 512).new_empty((first_page + pages_needed(STEPS["mixed"][0], PAGE)) * PAGE // 4, 512)
    written = []
    for operation in (compress.kernel, compress.reference):
        values[first_page * PAGE // 4 :] = torch.nan
        operation(inputs, pooling, ring.clone(), CacheRows(values), batch)
        written.append(values[first_page * PAGE // 4 :].clone())
    assert_same_rows(*written)


def own_kernels():
    """Those of hyper-connections too, at V4-Flash's widths."""
    rope, norm, batch = (
        ROPE._replace(frequencies=torch.empty(32)),
        Norm(torch.empty(512).bfloat16(), 1e-6),
        meta_batch(),
    )
    q, keys = (torch.empty(1, *shape).bfloat16() for shape in ((64, 512), (512,)))
    prepare_heads(q, keys, norm, rope, q, batch)
    rotate_back(q, batch.positions, rope)
    select_ring_rows(batch, 128, 143)
    select_all_entries(batch, 128)
    for ratio, channels, dtype in ((4, 1024, torch.float8_e4m3fn), (128, 512, torch.bfloat16)):
        entries = CacheRows(keys.to(dtype), torch.empty(1, 1) if dtype.itemsize == 1 else None)
        ring = torch.empty(1, 143, 2 * channels)
        compress(ring[0], Pooling(torch.empty(ratio, channels), norm, rope), ring, entries, batch)
    mixer = StreamMixer(torch.empty(24, 16384), torch.empty(24), torch.empty(3), 1e-6, 1e-6, 20)
    for tokens in (1, 8192):
        streams = torch.empty(tokens, 16384).bfloat16()
        write_streams(streams, *read_streams(streams, mixer))
        write_and_read_streams(streams, *read_streams(streams, mixer), mixer)


def meta_batch():
    numbers = torch.empty(1, dtype=torch.int32)
    return Batch(numbers, numbers, numbers, numbers.long(), numbers, numbers.expand(1, 16), PAGE, 1, 1, [], 1)


@every_card
def test_kernels_compile(capability):
    assert_compiles(own_kernels, capability)


@pytest.mark.parametrize(
    "capability", [pytest.param(card, marks=() if card == 90 else pytest.mark.slow) for card in CARDS]
)
def test_pooled_variants_compile(capability):
    assert_compiles(pooled_variants, capability)


def pooled_variants():
    """GLM-5.3-Flash's: pooled keys, and latents without a rotary part."""
    batch, half = replace(meta_batch(), page_size=64), torch.bfloat16
    keys = CacheRows(torch.empty(1, 128, dtype=torch.float8_e4m3fn), torch.empty(1, 1))
    compress(torch.empty(1, 288)[:, :256], Pooling(torch.empty(4, 128)), torch.empty(1, 19, 256), keys, batch)
    selection = select_pooled_tokens(Selection(batch.positions, batch.positions), batch, 4, 512)
    latents, norm = CacheRows(torch.empty(1, 512, dtype=half)), Norm(torch.empty(512, dtype=half), 1e-5)
    q, kv_up = torch.empty(1, 16, 256, dtype=half), Weight(torch.empty(8192, 512, dtype=half), 8192, 512)
    absorbed = store_and_absorb(q, latents.values, norm, None, kv_up, latents, batch, 1)
    sparse_attention(absorbed, None, [(latents, selection)], 1 / 16)
