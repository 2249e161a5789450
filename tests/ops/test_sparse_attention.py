import pytest
import torch

from benchmarks import sparse_kernels
from latentserve.ops.batch import Span
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.sparse.reference import Selection, sparse_attention, token_groups
from latentserve.ops.sparse.widen import Pages, widen_pages
from tests.support.kernels import DEVICE, DTYPE, ON_GPU, assert_close, padded, rand
from tests.support.offline import assert_compiles, every_card
from tests.support.sparse import any_card, listed, random_cache  # noqa: F401

WIDTH, ROTARY = (512, 64) if ON_GPU else (32, 16)
on_every_card = pytest.mark.usefixtures("any_card")
both_forms = pytest.mark.parametrize("decode", [True, False], ids=["decode", "prefill"])


def source(counts, widths, dtype=DTYPE, first_row=0):
    """Overlapping ranges of one list, in a cache whose other rows are NaN."""
    rows = (first_row + 1 + torch.randperm(2 * max(counts) + 9, device=DEVICE)[: max(counts) + 9]).int()
    ranges = torch.tensor([(9, 0), *((token % 9, count) for token, count in enumerate(counts))], device=DEVICE).int()
    return random_cache(first_row + 2 * len(rows), widths, dtype, rows), Selection(rows, ranges).tokens(slice(1, None))


def assert_kernel_matches(*arguments, decode):
    got = sparse_attention.kernel(*arguments, decode=decode)
    assert_close(got, sparse_attention.reference(*arguments))
    assert got.equal(sparse_attention.kernel(*arguments, decode=decode))


def test_reference_is_one_softmax_whose_sink_takes_weight():
    q, sinks = rand(2, 3, WIDTH, dtype=torch.float32), rand(3, dtype=torch.float32)
    sources = [source([4, 0], [WIDTH]), source([3, 0], [WIDTH])]
    rows = torch.cat([cache.values[listed(selection)[0]] for cache, selection in sources]).float()
    weights = (q[0] @ rows.T * 0.1).exp()
    want = weights @ rows / (weights.sum(1) + sinks.exp())[:, None]
    assert_close(sparse_attention.reference(q, None, sources, 0.1, sinks), torch.stack([want, want * 0]), 1e-5)


@on_every_card
@both_forms
@pytest.mark.parametrize("heads", [4, 128 if ON_GPU else 40])
def test_latent_rows(heads, decode, poisoned_memory):
    counts = [200, 0] if decode else [1, 64, 0, 65, 200]
    q = rand(heads, len(counts), WIDTH).transpose(0, 1)
    sources = [source(counts, [WIDTH, ROTARY])]
    assert_kernel_matches(q, padded(rand(len(counts), heads, ROTARY)), sources, 0.1, decode=decode)


@on_every_card
@both_forms
def test_two_sources_and_sinks(decode, poisoned_memory):
    heads = 64 if ON_GPU else 4
    for counts in ([(70, 130)], [(0, 0), (5, 0), (0, 5), (128, 64)]):
        sources = [source(each, [WIDTH]) for each in zip(*counts, strict=True)]
        sinks = 3 * rand(heads, dtype=torch.float32)
        assert_kernel_matches(rand(len(counts), heads, WIDTH), None, sources, 0.1, sinks, decode=decode)


def test_groups_of_tokens_stay_within_spans():
    spans = [Span(3, 100, 9, 5), Span(0, 0, 1, 14), Span(1, 7, 4, 15)]
    assert token_groups(spans, 16, DEVICE).tolist() == [[0, 4], [4, 4], [8, 1], [9, 1], [10, 4]]


def sliding(spans, reach, ratio):
    """Each span has a list of its own entries, of which a token sees the latest. NaN lies between the lists."""
    lists, ranges = [], []
    for span in spans:
        first = sum(map(len, lists)) + 1
        lists.append(torch.cat([torch.zeros(1), first + torch.randperm(span.end // ratio)]))
        ends = [(position + 1) // ratio for position in range(span.start, span.end)]
        ranges += [(first + max(end - reach, 0), min(end, reach)) for end in ends]
    rows = torch.cat(lists).int().to(DEVICE)
    cache = random_cache(len(rows) + 1, [WIDTH], DTYPE, rows[rows > 0])
    return cache, Selection(rows, torch.tensor(ranges, device=DEVICE).int())


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [4, 8, 16, 32])
@pytest.mark.parametrize("ratio", [None, 4, 128])
def test_neighbouring_tokens_share_their_rows(heads, ratio, poisoned_memory):
    spans = [Span(0, 0, 301, 0), Span(1, 1000, 1, 301), Span(2, 1900, 150, 302), Span(3, 0, 3, 452)]
    sources = [sliding(spans, 128, 1)] + ([sliding(spans, 2**20, ratio)] if ratio else [])
    q, sinks = padded(rand(455, heads, WIDTH)), 3 * rand(heads, dtype=torch.float32)
    out = torch.full((456, heads, WIDTH), 7.0, dtype=DTYPE, device=DEVICE)
    sparse_attention.kernel(q, None, sources, 0.1, sinks, out=out[:-1], groups=token_groups(spans, heads, DEVICE))
    assert_close(out[:-1], sparse_attention.reference(q, None, sources, 0.1, sinks))
    assert (out[-1] == 7).all()


@pytest.mark.parametrize("dtype", [DTYPE, torch.float8_e4m3fn])
@pytest.mark.parametrize(("tokens", "usual_rows"), [(1, 128), (3, 128)] + [(1, 2048), (8, 2048), (4, 640)] * ON_GPU)
def test_decode_takes_lists_of_other_lengths_than_the_usual(tokens, usual_rows, dtype, poisoned_memory):
    for count in (usual_rows, 5, 2 * usual_rows + 1):
        sources = [source([count, 0, 33, *[count - 1] * 5][:tokens], [WIDTH, ROTARY], dtype)]
        arguments = rand(tokens, 16, WIDTH), rand(tokens, 16, ROTARY), sources, 0.1
        got = sparse_attention.kernel(*arguments, decode=True, usual_rows=usual_rows)
        assert_close(got, sparse_attention.reference(*arguments))


def test_a_short_prefill_splits_long_lists(poisoned_memory):
    arguments = rand(3, 8, WIDTH), rand(3, 8, ROTARY), [source([300, 0, 70], [WIDTH, ROTARY])], 0.1
    assert_close(sparse_attention.kernel(*arguments, usual_rows=2048), sparse_attention.reference(*arguments))


@on_every_card
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
@both_forms
def test_eight_bit_rows(dtype, decode, poisoned_memory):
    sources = [source([400 if ON_GPU else 100, 3, 0], [WIDTH, ROTARY], dtype)]
    assert_kernel_matches(rand(3, 64, WIDTH), rand(3, 64, ROTARY), sources, 0.1, decode=decode)


@both_forms
def test_eight_bit_rows_without_a_rotary_part(decode, poisoned_memory):
    q, rows = rand(2, 64, WIDTH), source([200, 64], [WIDTH], torch.float8_e4m3fn)
    assert_kernel_matches(q, None, [rows], 0.1, decode=decode)
    assert_kernel_matches(q, None, [source([70, 5], [WIDTH]), rows], 0.1, decode=decode)


@on_every_card
@pytest.mark.parametrize(
    ("dtype", "widths", "per_page"), [(torch.float8_e4m3fn, [WIDTH, ROTARY], 64), (torch.int8, [WIDTH], 2)]
)
def test_widened_pages_hold_the_selected_rows(dtype, widths, per_page, poisoned_memory):
    pages = torch.tensor([7, 2, 9, 2], device=DEVICE).int()
    written = (pages[:, None] * per_page + torch.arange(per_page, device=DEVICE)).flatten()
    rows = written[torch.randint(len(written), (1300,))].int()
    rows[:5] = 2**30  # in no range
    selection = Selection(rows, torch.tensor([(0, 0), (5, 1100), (0, 0), (1000, 300)], device=DEVICE).int())
    cache, selection = random_cache(10 * per_page, widths, dtype, written.unique()), selection.tokens(slice(1, None))
    for widen in (widen_pages.kernel, widen_pages.reference):
        copy, moved = widen((cache, selection), Pages.of(pages, 10), per_page, widths, DTYPE)
        for own, original in zip(listed(moved), listed(selection), strict=True):
            assert_close(copy.values[own], cache.read(torch.tensor(original, device=DEVICE).long(), widths, DTYPE))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_published_sizes_past_element_2_31(tokens, poisoned_memory):
    sources = [source([2048 - token for token in range(tokens)], [512, 64], first_row=2**31 // 576)]
    assert_kernel_matches(rand(tokens, 128, 512), rand(tokens, 128, 64), sources, 0.135, decode=True)


@pytest.mark.gpu
@on_every_card
@pytest.mark.parametrize("head_major", [False, True])
def test_queries_and_output_past_element_2_31(head_major):
    """Every token has the same queries and rows, so every token's result is the first one's."""
    tokens, (cache, selection) = 2**31 // (126 * 512), source([70], [512, 64])
    q, q_rotary = rand(1, 128, 512), rand(1, 128, 64)
    many = q.transpose(0, 1).repeat(1, tokens, 1).transpose(0, 1) if head_major else q.repeat(tokens, 1, 1)
    sources = [(cache, Selection(selection.rows, selection.ranges.repeat(tokens, 1)))]
    got = sparse_attention.kernel(many, q_rotary.repeat(tokens, 1, 1), sources, 0.1)
    assert_close(got[:1], sparse_attention.reference(q, q_rotary, [(cache, selection)], 0.1))
    assert (got == got[0]).all()


def published_shapes():
    sparse_kernels.scoring(512, 131072)()
    sparse_kernels.selecting(1, 131072)()
    sparse_kernels.attention(512, 32768, decode=False)()
    q, lists = torch.empty(64, 16, 512, dtype=torch.bfloat16), torch.empty(64, 2, dtype=torch.int32)
    sources = [(CacheRows(q[0]), Selection(lists.flatten(), lists))] * 2  # a rank of V4-Flash
    sparse_attention(q, None, sources, 0.1, torch.empty(16), groups=lists)


@every_card
def test_scores_top_k_and_attention_compile(capability):
    assert_compiles(published_shapes, capability)
