import pytest
import torch
import triton
import triton.language as tl

from latentserve.layers.rope import RopeConfig
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.quant.e4m3 import loadable, narrow, widen
from latentserve.ops.runtime.dispatch import use_kernels
from latentserve.ops.sparse import reference as index
from latentserve.ops.sparse.reference import (
    IndexQueries,
    LayerNorm,
    index_queries,
    index_scores,
    select_rows,
    store_index_keys,
    visible_entries,
)
from tests.support.batches import make_batch, pages_needed
from tests.support.kernels import DEVICE, ON_GPU, assert_close, padded, rand
from tests.support.offline import assert_compiles, every_card
from tests.support.sparse import any_card, empty_cache, listed, random_cache  # noqa: F401

FP8 = torch.float8_e4m3fn
WIDTH = 128
KEY_DTYPES = [FP8] if ON_GPU else [FP8, torch.float32]
# On a GPU, a value at the edge of two FP8 steps may round either way, and FP8 products are summed in fewer bits.
ROUNDED = 2e-2 if ON_GPU else 1e-5
on_every_card = pytest.mark.usefixtures("any_card")


def rope(adjacent):
    return RopeConfig(64, 10000.0, adjacent, magnitude=1.1).build(DEVICE)


def indexed(spans, heads, ratio=1, dtype=FP8, padding=0, first_page=0):
    batch = make_batch(spans, DEVICE, padding=padding, page_size=64 * ratio, first_page=first_page)
    written = torch.cat([batch.context_rows(span, ratio) for span in batch.host_spans()])
    keys = random_cache((first_page + pages_needed(spans, 64 * ratio)) * 64, [WIDTH], dtype, written)
    tokens = len(batch.positions)
    return IndexQueries(rand(tokens, heads, WIDTH, dtype=dtype), rand(tokens, heads, dtype=torch.float32)), keys, batch


@triton.jit
def _round_trip(x, rounded, out, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    values = narrow(tl.load(x + places), rounded.dtype.element_ty)
    tl.store(rounded + places, values)
    tl.store(out + places, widen(values, tl.float32))


@on_every_card
def test_e4m3_rounds_every_value_and_every_tie_as_torch_does():
    steps = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (steps[1:] + steps[:-1]) / 2
    sizes = torch.cat([steps, ties, ties * 1.0001, ties * 0.9999, torch.tensor([1e-30, 449, 464, 480, 1e3, 1e30, 1])])
    x = torch.cat([sizes, -sizes]).to(DEVICE)
    rounded, out = torch.empty_like(x, dtype=FP8), torch.empty_like(x)
    _round_trip[(1,)](x, loadable(rounded), out, len(x))
    want = x.clamp(-448, 448).to(FP8)
    assert rounded.view(torch.uint8).equal(want.view(torch.uint8))
    assert out.equal(want.float())


@on_every_card
@pytest.mark.parametrize(("dtype", "adjacent"), [(FP8, False), (KEY_DTYPES[-1], True)])
def test_keys_are_stored_and_padding_is_not(dtype, adjacent):
    batch = make_batch([(0, 2), (300, 3)], DEVICE, padding=2)
    keys, norm = padded(rand(7, WIDTH) + 1), LayerNorm(*rand(2, WIDTH, dtype=torch.float32), 1e-6)
    got, want = (empty_cache(6 * 64, [WIDTH], dtype) for _ in range(2))
    store_index_keys.kernel(keys, norm, rope(adjacent), got, batch)
    store_index_keys.reference(keys, norm, rope(adjacent), want, batch)
    assert_close(*(cache.read(batch.cache_rows[:5], [WIDTH], torch.float32) for cache in (got, want)), ROUNDED)
    assert got.values.float().isnan().equal(want.values.float().isnan())


@on_every_card
@pytest.mark.parametrize(("dtype", "adjacent", "start"), [(FP8, False, 0), (KEY_DTYPES[-1], True, 64)])
def test_queries(dtype, adjacent, start, poisoned_memory):
    q, weights = padded(rand(3, 20, WIDTH)), padded(rand(3, 20, dtype=torch.float32))
    q[1, 2] = 0
    arguments = q, weights, 0.3, rope(adjacent), start, torch.tensor([0, 7, 900], device=DEVICE).int(), dtype
    got, want = index_queries.kernel(*arguments), index_queries.reference(*arguments)
    assert_close(got.values.float(), want.values.float(), ROUNDED)
    assert_close(got.weights, want.weights, 1e-4)


def assert_scores_match(queries, keys, batch, tokens, ratio, k=8):
    got, want = torch.full((2, tokens.stop - tokens.start, 16 * (batch.max_context // 16 + 1)), 7.0, device=DEVICE)
    index_scores.kernel(queries, keys, batch, tokens, ratio, k, got)
    index_scores.reference(queries, keys, batch, tokens, ratio, k, want)
    visible = visible_entries(batch, tokens, ratio)[:, None]
    needed = (torch.arange(got.shape[1], device=DEVICE) < visible) & (visible > k)
    assert needed.any()
    assert_close(got.where(needed, 0), want.where(needed, 0), 2e-3 if ON_GPU else 1e-5)


@on_every_card
@pytest.mark.parametrize(("heads", "ratio", "dtype"), [(64, 1, FP8), (20, 4, KEY_DTYPES[-1])])
def test_scores(heads, ratio, dtype):
    assert_scores_match(*indexed([(2, 1), (600, 2)], heads, ratio, dtype, padding=1), slice(0, 4), ratio)
    mixed = indexed([(70, 1), (0, 19), (120, 22)], heads, ratio, dtype)
    assert_scores_match(*mixed, slice(6, 41), ratio)


@pytest.mark.gpu
def test_scores_of_a_long_context_past_element_2_31():
    arguments = indexed([(30000, 2), (20000, 300)], 64, first_page=2**31 // (64 * WIDTH))
    assert_scores_match(*arguments, slice(0, 2), 1)
    assert_scores_match(*arguments, slice(2, 302), 1)


@pytest.mark.parametrize("kernels", [False, True])
def test_selection_does_not_depend_on_the_scratch(kernels, monkeypatch, poisoned_memory):
    queries, keys, batch = indexed([(3, 1), (90, 3), (4, 17)], 16)
    # Small integers, so that every way of summing gives the same scores.
    queries = IndexQueries(queries.values.float().sign().to(FP8), queries.weights.round())
    keys = keys._replace(values=keys.values.float().sign().to(FP8))
    want = listed(select_rows(queries, keys, batch, 16))
    assert [len(rows) for rows in want] == (batch.positions + 1).clamp(max=16).tolist()

    sizes, scores = [], index.index_scores
    monkeypatch.setattr(index, "SCRATCH_BYTES", 2000)
    monkeypatch.setattr(index, "index_scores", lambda *args: (sizes.append(args[-1].nbytes), scores(*args)))
    with use_kernels(kernels):
        assert listed(select_rows(queries, keys, batch, 16)) == want
    assert len(sizes) == 4
    assert max(sizes) <= 2000


def keys_and_queries():
    with torch.device("cpu"):
        batch, turns = make_batch([(70, 1)], "cpu"), RopeConfig(64, 1e4, False).build("cpu")
    q, cache = torch.empty(1, 64, WIDTH).bfloat16(), CacheRows(torch.empty(64, WIDTH, dtype=FP8), torch.empty(64, 1))
    store_index_keys(q[:, 0], LayerNorm(*torch.empty(2, WIDTH), 1e-6), turns, cache, batch)
    index_queries(q, torch.empty(1, 64), 0.1, turns, 0, batch.positions, FP8)


@every_card
def test_keys_and_queries_compile(capability):
    assert_compiles(keys_and_queries, capability)
