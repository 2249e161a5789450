from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from latentserve.layers.rope import RopeConfig
from latentserve.ops.gqa.reference import gqa_attention, rotate_and_store
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.mla.reference import mla_decode, mla_prefill, store_and_absorb
from latentserve.ops.runtime.dispatch import use_kernels
from latentserve.ops.sparse.mask import selection_mask
from latentserve.ops.sparse.reference import Selection, sparse_attention, top_k
from tests.support.batches import make_batch, pages_needed
from tests.support.kernels import (
    DEVICE,
    DTYPE,
    ON_GPU,
    TOLERANCE,
    assert_close,
    padded,
    paths_of,
    rand,
    random_norm,
    random_weight,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")
RANK, ROTARY = (512, 64) if ON_GPU else (64, 16)
CACHE_DTYPES = pytest.mark.parametrize("dtype", [DTYPE, torch.float8_e4m3fn, torch.int8], ids=["plain", "fp8", "int8"])
# heads, nope, value: DeepSeek's and GLM's proportions
HEADS = [(16, 128, 128), (20, 192, 256), (128, 128, 128)] if ON_GPU else [(2, 16, 16), (3, 48, 32)]
REPEATS = 20 if ON_GPU else 0  # a race shows as a run that differs
MIXED = [(70, 1), (0, 1), (63, 3), (0, 40), (100, 150)]


def empty_cache(pages, widths, dtype):
    """NaN wherever the type has one."""
    values = torch.empty(pages * 64, sum(widths), dtype=dtype, device=DEVICE)
    return CacheRows(values, torch.empty(pages * 64, len(widths), device=DEVICE) if dtype.itemsize == 1 else None)


def filled_cache(batch, pages, widths, dtype=DTYPE):
    cache = empty_cache(pages, widths, dtype)
    for span in batch.host_spans():
        cache.write(batch.context_rows(span), [rand(span.end, width) for width in widths])
    return cache


def assert_same_rows_written(got, want, rows, widths):
    rows = rows[rows >= 0]
    tolerance = TOLERANCE if got.scales is None else 3e-2  # a value on an eight-bit boundary may round either way
    assert_close(*(cache.read(rows, widths, torch.float32) for cache in (got, want)), tolerance)
    untouched = torch.ones(len(got.values), dtype=torch.bool, device=DEVICE).index_fill(0, rows, False)
    assert torch.equal(got.values.view(torch.uint8)[untouched], want.values.view(torch.uint8)[untouched])


@CACHE_DTYPES
@pytest.mark.parametrize("pairing", ["adjacent", "halves", None])
def test_store_and_absorb_writes_nothing_for_padding(dtype, pairing):
    spans, (heads, nope, value) = [(0, 1), (127, 1), (60, 16)], HEADS[1]
    batch, norm = make_batch(spans, DEVICE, padding=2), random_norm(RANK)
    rope = pairing and RopeConfig(ROTARY, 1e4, pairing == "adjacent", magnitude=1.1).build(DEVICE)
    q, kv, kv_up = (
        rand(20, heads, nope + ROTARY),
        padded(rand(20, RANK + ROTARY)),
        random_weight(heads * (nope + value), RANK),
    )
    queries, caches = (
        (padded(q), q.clone()),
        [empty_cache(pages_needed(spans), [RANK, ROTARY], dtype) for _ in range(2)],
    )
    got = store_and_absorb.kernel(queries[0], kv, norm, rope, kv_up, caches[0], batch, 19)
    assert_close(got, store_and_absorb.reference(queries[1], kv, norm, rope, kv_up, caches[1], batch, 19))
    assert_close(*queries)
    assert_same_rows_written(*caches, batch.cache_rows, [RANK, ROTARY])


@CACHE_DTYPES
def test_store_and_absorb_without_a_rotary_part(dtype):
    spans, heads, nope = [(0, 1), (60, 6)], 2, 256
    batch, norm = make_batch(spans, DEVICE, padding=2), random_norm(RANK)
    q, kv, kv_up = rand(9, heads, nope), padded(rand(9, RANK)), random_weight(heads * 2 * nope, RANK)
    got, want = (empty_cache(pages_needed(spans), [RANK], dtype) for _ in range(2))
    absorbed = store_and_absorb.kernel(q, kv, norm, None, kv_up, got, batch, 9)
    assert_close(absorbed, store_and_absorb.reference(q, kv, norm, None, kv_up, want, batch, 9))
    assert_same_rows_written(got, want, batch.cache_rows, [RANK])


def test_rotation_far_into_a_context():
    batch, rope = make_batch([(0, 2)], DEVICE), RopeConfig(64, 1e4, True).build(DEVICE)
    batch.positions += 1_000_003
    got = rand(2, 3, 64)
    want, cache = got.clone(), empty_cache(1, [64, 64], DTYPE)
    rotate_and_store.kernel(got, 1, rope, cache, batch)
    rotate_and_store.reference(want, 1, rope, cache, batch)
    assert_close(got[:, 0], want[:, 0])


def check_absorbed(spans, heads, dtype=DTYPE, padding=0, first_page=0):
    batch = make_batch(spans, DEVICE, padding=padding, first_page=first_page)
    cache = filled_cache(batch, first_page + pages_needed(spans), [RANK, ROTARY], dtype)
    q_latent, q_rotary = (
        rand(batch.num_decode_tokens, heads, RANK),
        padded(rand(batch.num_decode_tokens, heads, ROTARY)),
    )
    arguments = q_latent, q_rotary, cache, batch, 2 * RANK**-0.5
    got = mla_decode.kernel(*arguments)
    assert_close(got, mla_decode.reference(*arguments))
    for _ in range(REPEATS):
        assert torch.equal(mla_decode.kernel(*arguments), got)


@pytest.mark.parametrize("heads", [16, 20, 128] if ON_GPU else [3, 20, 70])
@pytest.mark.parametrize("spans", [[(0, 1)], [(9000 if ON_GPU else 300, 1)], MIXED], ids=["first", "long", "mixed"])
def test_absorbed_attention(heads, spans):
    check_absorbed(spans, heads)


@CACHE_DTYPES
def test_absorbed_attention_with_padding(dtype):
    check_absorbed([(0, 1), (190, 2), (63, 1)], 4, dtype, padding=4)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 20, 128])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_absorbed_attention_over_many_tiles_of_eight_bits(dtype, heads):
    check_absorbed([(0, 1), (30000, 1), (190, 2), (63, 1)], heads, dtype, padding=4)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 20, 128])
def test_absorbed_attention_of_many_uneven_contexts(heads):
    check_absorbed([(length, 1) for length in torch.randint(900, (299,)).tolist()] + [(40000, 1)], heads, padding=20)


def test_merging_empty_pieces_changes_nothing():
    from latentserve.ops.mla.decode import merge

    partial, lse = rand(5, 2, RANK), torch.full((5, 2), -torch.inf, device=DEVICE)
    lse[2] = -3.0
    out = merge(partial, lse, torch.tensor([[0, 3], [3, 2]], dtype=torch.int32, device=DEVICE))
    assert torch.equal(out[0], partial[2]) and not out[1].any()


def check_expanded(spans, heads, nope, value, dtype=DTYPE, first_page=0):
    batch = make_batch(spans, DEVICE, first_page=first_page)
    cache = filled_cache(batch, first_page + pages_needed(spans), [RANK, ROTARY], dtype)
    q, kv_up = padded(rand(len(batch.positions), heads, nope + ROTARY)), random_weight(heads * (nope + value), RANK)
    got, want = (q.new_empty(len(q), heads, value) for _ in range(2))
    mla_prefill.kernel(q, kv_up, cache, batch, nope**-0.5, got)
    mla_prefill.reference(q, kv_up, cache, batch, nope**-0.5, want)
    assert_close(got[batch.num_decode_tokens :], want[batch.num_decode_tokens :])
    assert got[: batch.num_decode_tokens].isnan().all()
    for _ in range(REPEATS):
        mla_prefill.kernel(q, kv_up, cache, batch, nope**-0.5, want)
        assert torch.equal(want[batch.num_decode_tokens :], got[batch.num_decode_tokens :])


@pytest.mark.parametrize(("heads", "nope", "value"), HEADS)
def test_expanded_attention_of_fresh_and_cached_prompts(heads, nope, value):
    check_expanded(MIXED, heads, nope, value)


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", [True, False], ids=["own", "other-cards"])
@pytest.mark.parametrize(("heads", "nope", "value"), HEADS[:2])
def test_expanded_attention_of_long_prompts_in_passes(monkeypatch, hopper, heads, nope, value):
    monkeypatch.setattr("latentserve.ops.mla.prefill.SCRATCH_BYTES", 20 << 20)
    with nullcontext() if hopper else paths_of(80):
        check_expanded([(0, 17), (1000, 3001), (0, 1024), (5000, 65)], heads, nope, value)


@CACHE_DTYPES
def test_expanded_attention_in_several_passes(monkeypatch, dtype):
    monkeypatch.setattr("latentserve.ops.mla.prefill.SCRATCH_BYTES", 1)
    check_expanded([(0, 17), (200, 140)], *HEADS[0], dtype)


@pytest.mark.parametrize("scratch", [1 << 30, 1], ids=["one pass", "several"])
@pytest.mark.parametrize(("heads", "nope", "value"), HEADS[:2] if ON_GPU else [(1, 128, 128)])
def test_few_queries_split_a_long_context(monkeypatch, scratch, heads, nope, value):
    from latentserve.ops.mla.decode import merge

    rows = 3 * 128 * (heads * (nope + value) + RANK + ROTARY) * DTYPE.itemsize
    monkeypatch.setattr("latentserve.ops.mla.prefill.SCRATCH_BYTES", max(scratch, rows * (9 if ON_GPU else 1)))
    monkeypatch.setattr("latentserve.ops.mla.passes.SHORTEST_SPLIT", 100)
    merged = []
    monkeypatch.setattr("latentserve.ops.mla.prefill.merge", lambda *args: merged.append(merge(*args)))
    # The last split of the long span begins after its first queries.
    check_expanded([(9, 1), (0, 17), (3000, 120)] if ON_GPU else [(9, 1), (0, 17), (700, 20)], heads, nope, value)
    assert merged


@pytest.mark.parametrize("hopper", [True, False] if ON_GPU else [False], ids=lambda own: "own" if own else "others")
@pytest.mark.parametrize(("nope", "rotary", "value"), [(128, 64, 128), (192, 64, 256), (256, 0, 256)])
@pytest.mark.parametrize("dtype", [DTYPE, torch.float8_e4m3fn])
def test_a_mask_gives_what_gathering_the_selected_rows_gives(monkeypatch, hopper, nope, rotary, value, dtype):
    monkeypatch.setattr("latentserve.ops.mla.prefill.SCRATCH_BYTES", 4 << 20 if ON_GPU else 1)
    spans, heads, k = ([(5, 1), (0, 300), (5000, 1100)], 8, 6) if ON_GPU else ([(5, 1), (0, 17), (250, 20)], 1, 3)
    batch, widths = make_batch(spans, DEVICE), [RANK, rotary] if rotary else [RANK]
    tokens, cache = len(batch.positions), filled_cache(batch, pages_needed(spans), widths, dtype)
    # With so few rows, many tokens select none in their first passes.
    selection = Selection(batch.positions.new_zeros(tokens * k), batch.positions.new_zeros(tokens, 2))
    top_k.reference(torch.randn(tokens, batch.max_context, device=DEVICE), batch, slice(0, tokens), 1, k, selection)
    mask = selection_mask(selection, batch, pages_needed(spans))
    q, kv_up = rand(tokens, heads, nope + rotary), random_weight(heads * (nope + value), RANK)
    got, want = (q.new_empty(tokens, heads, value) for _ in range(2))
    with use_kernels(), nullcontext() if hopper or not ON_GPU else paths_of(80):
        assert torch.equal(selection_mask(selection, batch, pages_needed(spans)), mask)
        mla_prefill(q, kv_up, cache, batch, nope**-0.5, got, mask)
    mla_prefill.reference(q, kv_up, cache, batch, nope**-0.5, want, mask)
    assert_close(got[1:], want[1:])

    key_up, value_up = kv_up.values.float().view(heads, -1, RANK).split([nope, value], 1)
    absorbed, q_rope = torch.einsum("thn,hnr->thr", q[..., :nope].float(), key_up), q[..., nope:] if rotary else None
    latent = sparse_attention.reference(absorbed, q_rope, [(cache, selection)], nope**-0.5)
    assert_close(want[1:], torch.einsum("thr,hvr->thv", latent, value_up)[1:].to(DTYPE))


@pytest.mark.parametrize("heads", [16, 64] if ON_GPU else [3])
@CACHE_DTYPES
def test_absorbed_attention_without_a_rotary_part(heads, dtype):
    spans = [(0, 1), (200, 3)]
    batch = make_batch(spans, DEVICE, padding=1)
    cache, q = filled_cache(batch, pages_needed(spans), [RANK], dtype), rand(5, heads, RANK)
    arguments = q, q[:, :, RANK:], cache, batch, RANK**-0.5
    assert_close(mla_decode.kernel(*arguments), mla_decode.reference(*arguments))


@pytest.mark.gpu
def test_pages_past_element_2_to_the_31():
    first_page = 2**31 // (64 * (RANK + ROTARY)) + 1
    for heads in (16, 128):
        check_absorbed(MIXED, heads, first_page=first_page)
    check_expanded(MIXED, *HEADS[0], first_page=first_page)
    batch, (heads, nope, value) = make_batch([(3, 1)], DEVICE, first_page=first_page), HEADS[0]
    cache, kv = empty_cache(first_page + 1, [RANK, ROTARY], DTYPE), rand(1, RANK + ROTARY)
    kv_up = random_weight(heads * (nope + value), RANK)
    store_and_absorb.kernel(rand(1, heads, nope + ROTARY), kv, random_norm(RANK), None, kv_up, cache, batch, 1)
    assert torch.equal(cache.values[batch.cache_rows, RANK:], kv[:, RANK:])


def far_apart(tensor):
    """The same values, with the last quarter of the tokens past element 2^31."""
    stride = 2**31 // (len(tensor) * 3 // 4) // 16 * 16 + 16
    return tensor.new_empty(len(tensor), stride)[:, : tensor[0].numel()].view(tensor.shape).copy_(tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [90, 80])
def test_queries_past_element_2_to_the_31(capability):
    (heads, nope, value), batch = HEADS[2], make_batch(MIXED, DEVICE)
    cache, tokens = filled_cache(batch, pages_needed(MIXED), [RANK, ROTARY]), len(batch.positions)
    q, kv_up = rand(tokens, heads, nope + ROTARY), random_weight(heads * (nope + value), RANK)
    kv, norm, rope = rand(tokens, RANK + ROTARY), random_norm(RANK), RopeConfig(ROTARY, 1e4, True).build(DEVICE)
    grouped, results = filled_cache(batch, pages_needed(MIXED), [nope + ROTARY] * 4), []
    with paths_of(capability):
        for queries in (far_apart(q), q):
            out = q.new_zeros(tokens, heads, value)
            absorbed = store_and_absorb.kernel(queries, kv, norm, rope, kv_up, cache, batch, tokens)
            mla_prefill.kernel(queries, kv_up, cache, batch, 0.1, out)
            rotary = queries[:: tokens // 4][:5, :, nope:]  # one for each decode token, the last past 2^31
            decoded = mla_decode.kernel(absorbed[:5], rotary, cache, batch, 0.1)
            results.append((absorbed, out, decoded, gqa_attention.kernel(queries[:, :4], grouped, batch, 0.1)))
    for far, near in zip(*results, strict=True):
        assert torch.equal(far, near)


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [90, 80])
def test_split_kv_scratch_past_element_2_to_the_31(capability):
    """Every token has the same queries and context, so every token's result is the first one's."""
    tokens, batch = 2**31 // (128 * RANK) + 100, make_batch([(70, 1)], DEVICE)
    arguments = rand(1, 128, RANK), rand(1, 128, ROTARY), filled_cache(batch, 2, [RANK, ROTARY])
    want = mla_decode.reference(*arguments, batch, 0.1)
    repeated = {name: getattr(batch, name).repeat(tokens) for name in ("positions", "token_slots")}
    batch = replace(batch, **repeated, num_decode_tokens=tokens, _memo={})
    with paths_of(capability):
        got = mla_decode.kernel(*(q.repeat(tokens, 1, 1) for q in arguments[:2]), arguments[2], batch, 0.1)
    assert_close(got[:1], want)
    assert (got == got[0]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [90, 80])
def test_prefill_output_past_element_2_to_the_31(capability):
    """Many spans of one slot and the same queries, each of which must come out as the first."""
    (heads, nope, value), batch = HEADS[2], make_batch([(0, 128)], DEVICE)
    copies, cache = 2**31 // (128 * heads * value) + 2, filled_cache(batch, 2, [RANK, ROTARY])
    q, kv_up = rand(128, heads, nope + ROTARY), random_weight(heads * (nope + value), RANK)
    want, got = q.new_empty(128, heads, value), q.new_empty(copies, 128, heads, value)
    mla_prefill.reference(q, kv_up, cache, batch, 0.1, want)
    spans = [batch.prefill_spans[0]._replace(row=128 * copy) for copy in range(copies)]
    with paths_of(capability):
        batch = replace(batch, prefill_spans=spans, _memo={})
        mla_prefill.kernel(q.repeat(copies, 1, 1), kv_up, cache, batch, 0.1, got.flatten(0, 1))
    for copy in (0, copies // 2, copies - 2, copies - 1):
        assert_close(got[copy], want)


@CACHE_DTYPES
@pytest.mark.parametrize(("spans", "padding", "width"), [(MIXED, 0, 64), ([(0, 1), (127, 9)], 2, 48)])
def test_grouped_attention(dtype, spans, padding, width):
    batch, widths = make_batch(spans, DEVICE, padding=padding), [width] * 4
    want = filled_cache(batch, pages_needed(spans), widths, dtype)
    got = CacheRows(*(None if tensor is None else tensor.clone() for tensor in want))
    qkv, rope = rand(len(batch.positions), 6 + 4, width), RopeConfig(width, 1e4, False).build(DEVICE)
    view = padded(qkv)
    rotate_and_store.kernel(view, 6, rope, got, batch)
    rotate_and_store.reference(qkv, 6, rope, want, batch)
    assert_close(view[:, :6], qkv[:, :6])
    assert_same_rows_written(got, want, batch.cache_rows, widths)
    arguments = view[:, :6], want, batch, width**-0.5
    assert_close(gqa_attention.kernel(*arguments), gqa_attention.reference(*arguments))
