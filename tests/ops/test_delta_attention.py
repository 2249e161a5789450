"""Delta attention's kernels against the plain recurrence, and rollback in both."""

import pytest
import torch

from latentserve.ops.kda.reference import (
    TAPS,
    KDACache,
    KDAInputs,
    KDAWeights,
    kda_chunk,
    kda_chunk_with_cuts,
    kda_recurrent,
)
from latentserve.ops.runtime.dispatch import use_kernels
from latentserve.protocol.step import Cut
from tests.support.batches import make_batch
from tests.support.kernels import DEVICE, DTYPE, ON_GPU, assert_close, padded, rand, random_norm
from tests.support.offline import all_cards, assert_compiles, every_card

HEADS, WIDTH = (4, 128) if ON_GPU else (2, 16)
TOLERANCE = 1e-2 if ON_GPU else 2e-5

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def random_weights(heads=HEADS, width=WIDTH, log_rate=0.0, decay_bias=-3.0):
    def draw(*shape):
        return rand(*shape, dtype=torch.float32)

    taps = (draw(heads * width, TAPS) / 2 for _ in range(3))
    return KDAWeights(*taps, draw(heads) + log_rate, 2 * draw(heads * width) + decay_bias, random_norm(width))


def random_inputs(tokens, heads=HEADS, width=WIDTH):
    qkv, gate, beta = (padded(rand(tokens, columns)) for columns in (3 * heads * width, heads * width, heads))
    gates = rand(tokens, heads, width), gate.unflatten(1, (heads, width))  # with different strides
    return KDAInputs(qkv.unflatten(1, (3, heads, width)), *gates, beta)


def unwritten_cache(slots, drafts=0, heads=HEADS, width=WIDTH, device=DEVICE, dtype=DTYPE):
    return KDACache(
        torch.empty(slots, heads, width, width, device=device),
        torch.empty(slots, TAPS - 1 + drafts, 3, heads, width, device=device, dtype=dtype),
        torch.empty(slots, drafts, 3, heads, width, device=device),
        torch.empty(slots, heads, device=device, dtype=torch.int32),
    )


def used_cache(batch, drafts=0, **sizes):
    """Only what earlier steps would have written holds numbers, and one slot more holds none."""
    cache = unwritten_cache(len(batch.host_spans()) + 1, drafts, **sizes)
    for span in batch.host_spans():
        if span.start:
            cache.state[span.slot].normal_(0, 0.1)
            cache.settled[span.slot] = max(1, span.start - drafts)
        for position in range(max(0, span.start - TAPS + 1), span.start):
            cache.recent[span.slot, position % cache.recent.shape[1]].normal_()
        for position in range(max(1, span.start - drafts), span.start):
            cache.updates[span.slot, position % drafts].uniform_(0, 0.3)
    return cache


def run(form, inputs, weights, cache, batch, floor=None):
    out = inputs.qkv.new_empty(inputs.qkv[:, 0].shape)
    if batch.num_decode_spans:
        getattr(kda_recurrent, form)(inputs, weights, cache, batch, out, floor)
    if batch.prefill_spans:
        getattr(kda_chunk, form)(inputs, weights, cache, batch, out, floor)
    return out


def assert_kernels_match(batch, inputs, weights, cache, tolerance=TOLERANCE, floor=None):
    expected_cache = KDACache(*(tensor.clone() for tensor in cache))
    expected = run("reference", inputs, weights, expected_cache, batch, floor)
    assert expected.isfinite().all()
    assert_close(run("kernel", inputs, weights, cache, batch, floor), expected, tolerance)
    for got, want in zip(cache, expected_cache, strict=True):
        assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(cache.settled, expected_cache.settled)
    assert torch.equal(cache.recent.nan_to_num(), expected_cache.recent.nan_to_num())
    assert_close(cache.state.nan_to_num(), expected_cache.state.nan_to_num(), tolerance)
    assert_close(cache.updates.nan_to_num(), expected_cache.updates.nan_to_num(), tolerance)


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize(
    ("spans", "padding"),
    [
        ([(0, 1), (1, 2), (2, 1), (77, 5), (0, 16)], 0),
        ([(5, 1), (64, 2), (9, 1)], 3),
        ([(7, 1), (0, 17), (1, 64), (2, 65), (301, 130)], 0),
    ],
    ids=["short", "padded", "mixed"],
)
def test_kernels_match_the_recurrence(spans, padding, drafts):
    batch = make_batch(spans, DEVICE, padding=padding)
    assert_kernels_match(batch, random_inputs(len(batch.positions)), random_weights(), used_cache(batch, drafts))


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("kernels", [False, True], ids=["reference", "kernel"])
def test_a_cut_changes_no_result_and_leaves_what_a_step_that_ended_there_would(kernels, drafts):
    """One token before a cut, one token after it, and a span without one."""
    batch = make_batch([(7, 1), (63, 20), (0, 17), (30, 99)], DEVICE)
    _, first, _, last = batch.host_spans()
    inputs, weights = random_inputs(137), random_weights()
    cache = KDACache(*(torch.cat([tensor, tensor[-1:]]) for tensor in used_cache(batch, drafts)))
    uncut = KDACache(*(tensor.clone() for tensor in cache))
    batch.cuts = [Cut(last.slot, 128, 4), Cut(first.slot, 64, 5)]
    for before, _, snapshot in batch.cut_spans():
        for tensor in uncut:
            tensor[snapshot] = tensor[before.slot]
        alone = KDACache(*(tensor[snapshot:] for tensor in uncut))
        shorter = make_batch([(before.start, before.length)], DEVICE)
        shorter.prefill_spans, part = shorter.host_spans(), KDAInputs(*(each[before.rows] for each in inputs))
        kda_chunk.reference(part, weights, alone, shorter, torch.empty_like(part.qkv[:, 0]))
    expected = run("reference", inputs, weights, uncut, batch)

    out = torch.empty_like(expected)
    with use_kernels(kernels):
        kda_recurrent(inputs, weights, cache, batch, out)
        kda_chunk_with_cuts(inputs, weights, cache, batch, out)
    assert_close(out, expected, TOLERANCE)
    assert_close(cache.state, uncut.state, TOLERANCE)
    assert torch.equal(cache.recent.nan_to_num(), uncut.recent.nan_to_num())
    assert torch.equal(cache.settled, uncut.settled) or not drafts


def test_more_padding_tokens_than_spans():
    batch = make_batch([(3, 2)], DEVICE, padding=6)
    batch.num_decode_spans = 2
    assert_kernels_match(batch, random_inputs(8), random_weights(), used_cache(batch))


def test_ring_longer_than_a_long_span():
    batch = make_batch([(40, 17), (0, 17), (3, 66)], DEVICE)
    assert_kernels_match(batch, random_inputs(100), random_weights(), used_cache(batch, drafts=15))


@pytest.mark.parametrize("width", [64, 128])
def test_other_widths(width):
    batch, sizes = make_batch([(4, 2), (9, 70)], DEVICE), {"heads": 2, "width": width}
    assert_kernels_match(batch, random_inputs(72, **sizes), random_weights(**sizes), used_cache(batch, **sizes))


@pytest.mark.parametrize(("log_rate", "decay_bias"), [(5, 0), (12, -6), (0, -30)], ids=["strong", "total", "none"])
def test_extreme_decay(log_rate, decay_bias):
    batch, weights = make_batch([(8, 3), (5, 150)], DEVICE), random_weights(log_rate=log_rate, decay_bias=decay_bias)
    # With nothing remembered, a head's output is its value times q . k, whose sign is ill-conditioned near zero.
    weights = weights._replace(norm=weights.norm._replace(eps=1e-3))
    assert_kernels_match(batch, random_inputs(153), weights, used_cache(batch))


@pytest.mark.parametrize("log_rate", [0, pytest.param(5, id="saturated")])
def test_bounded_decay(log_rate):
    batch, weights = make_batch([(8, 3), (5, 70)], DEVICE), random_weights(log_rate=log_rate)
    assert_kernels_match(batch, random_inputs(73), weights, used_cache(batch, drafts=2), floor=-5.0)


def test_a_repeated_token():
    """Equal keys, written in full and never forgotten, are the hardest case for the chunk's inverse."""
    batch, inputs = make_batch([(0, 128)], DEVICE), random_inputs(128)
    inputs.qkv[:], inputs.beta[:] = inputs.qkv[0].clone(), 6
    assert_kernels_match(batch, inputs, random_weights(decay_bias=-12), used_cache(batch), 2 * TOLERANCE)


@pytest.mark.parametrize("decay_bias", [-1, -8])
@pytest.mark.parametrize("tokens", [pytest.param(8192, marks=() if ON_GPU else pytest.mark.slow)])
def test_long_prompt(tokens, decay_bias):
    batch = make_batch([(64, tokens)], DEVICE)
    assert_kernels_match(batch, random_inputs(tokens), random_weights(decay_bias=decay_bias), used_cache(batch))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "drafts"), [(32, 0), (32, 3), (16, 0), (12, 0), (8, 0)])
def test_published_shapes_match_and_repeat_bit_for_bit(heads, drafts):
    """Each of these is compiled on its own. They fill the card, so that a race would show."""
    batch = make_batch([(9, 1), (70, 4), (0, 700), (64, 1343)], DEVICE)
    qkv, _, beta = rand(2048, 3 * heads * 128 + 256 + heads).split([3 * heads * 128, 256, heads], 1)
    inputs = KDAInputs(qkv.unflatten(1, (3, heads, 128)), *rand(2048, 2, heads, 128).unbind(1), beta)
    weights, before = random_weights(heads), used_cache(batch, drafts, heads=heads)
    caches = [KDACache(*(tensor.clone() for tensor in before)) for _ in range(20)]
    first, *others = (run("kernel", inputs, weights, cache, batch) for cache in caches)
    assert all(torch.equal(out, first) for out in others)
    assert all(torch.equal(cache.state[:-1], caches[0].state[:-1]) for cache in caches)
    assert_kernels_match(batch, inputs, weights, before)


@pytest.mark.gpu
def test_8192_tokens_by_the_recurrent_kernel():
    inputs, weights = random_inputs(8192), random_weights(decay_bias=-8)
    cache, expected_cache = unwritten_cache(1), unwritten_cache(1)
    got = torch.cat([run_part("kernel", inputs, weights, cache, start, 16) for start in range(0, 8192, 16)])
    assert_close(got, run_part("reference", inputs, weights, expected_cache, 0, 8192), TOLERANCE)
    assert_close(cache.state, expected_cache.state, 1e-4)


def run_part(form, inputs, weights, cache, start, length, wrong=0):
    """The last `wrong` tokens are replaced by others."""
    part = KDAInputs(*(each[start : start + length].clone() for each in inputs))
    for each in part:
        each[length - wrong :].normal_()
    return run(form, part, weights, cache, make_batch([(start, length)], DEVICE))[: length - wrong]


@pytest.mark.parametrize("form", ["reference", "kernel"])
def test_rollback_is_exact(form):
    """Six drafts and every accept count, then a prefill span, against the same tokens without drafts."""
    heads, drafts, kept = 1, 6, [3, 7, 1, 2, 6, 1, 4, 5]
    inputs, weights = random_inputs(sum(kept) + 20, heads), random_weights(heads)
    plain, drafting, start = unwritten_cache(1, 0, heads), unwritten_cache(1, drafts, heads), 0
    for count in kept:
        got = run_part(form, inputs, weights, drafting, start, drafts + 1, wrong=drafts + 1 - count)
        assert_close(got, run_part(form, inputs, weights, plain, start, count), 1e-3 if ON_GPU else 1e-6)
        start += count
    got, want = (run_part(form, inputs, weights, cache, start, 20) for cache in (drafting, plain))
    assert_close(got, want, 1e-3 if ON_GPU else 1e-6)
    assert_close(drafting.state, plain.state, 1e-3 if ON_GPU else 1e-6)


@pytest.mark.gpu
def test_a_slot_past_element_two_to_the_31():
    slots = 2**31 // (HEADS * WIDTH * WIDTH) + 2
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    inputs, weights = random_inputs(41), random_weights()
    low, high = unwritten_cache(1), unwritten_cache(slots)
    for start, length in [(0, 40), (40, 1)]:
        batch, part = make_batch([(start, length)], DEVICE), KDAInputs(*(x[start : start + length] for x in inputs))
        expected = run("kernel", part, weights, low, batch)
        batch.spans[:, 0] = slots - 1
        assert torch.equal(run("kernel", part, weights, high, batch), expected)
    assert torch.equal(high.state[-1], low.state[0])


def launch_at_full_size(floor=None):
    heads, width, half = 32, 128, torch.bfloat16
    with torch.device("cpu"):
        batch = make_batch([(5, 2), (0, 100)], "cpu")
    batch.spans = batch.spans.to("meta")
    shapes = (3, heads, width), (heads, width), (heads, width), (heads,)
    inputs = KDAInputs(*(torch.empty(102, *shape, dtype=half) for shape in shapes))
    weights = random_weights(heads, width)
    weights = weights._replace(norm=weights.norm._replace(weight=weights.norm.weight.to(half)))
    run("kernel", inputs, weights, unwritten_cache(2, 3, heads, width, "meta", half), batch, floor)


@every_card
def test_compiles(capability):
    assert_compiles(launch_at_full_size, capability)


@pytest.mark.slow
@all_cards
def test_bounded_decay_compiles(capability):
    assert_compiles(launch_at_full_size, capability, -5.0)
