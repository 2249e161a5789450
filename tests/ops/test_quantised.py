"""Products with quantised weights. Where a kernel rounds its input, the reference gets the input rounded alike."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks import quantised_kernels
from latentserve.layers.rope import RopeConfig
from latentserve.ops.gemm.reference import gated_linear, grouped_linear, linear, swiglu
from latentserve.ops.gqa.reference import rotate_and_store
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.mla.reference import store_and_absorb
from latentserve.ops.moe.reference import Experts, run_experts
from latentserve.ops.norm.reference import rms_norm
from latentserve.ops.quant.reference import float4_order, quantise_input
from tests.support.batches import make_batch
from tests.support.four_bit_files import E2M1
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
from tests.support.offline import assert_compiles, every_card
from tests.support.quantised import FORMATS, random_quantised

pytestmark = pytest.mark.usefixtures("poisoned_memory")
BOTH = pytest.mark.parametrize(
    "version", [quantise_input.reference, quantise_input.kernel], ids=["reference", "kernel"]
)
ROUNDING = ["fp8", "fp8-powers", "fp4-powers", "int8", "int8-static"]
# A value that lies on the border between two eight-bit codes may take either.
BORDERS = 2e-2 if ON_GPU else 2e-3


def weight_of(name, rows, columns, block=None):
    return random_quantised(name, rows, columns, DEVICE, block)


def restored(rounded, weight):
    x = rounded.values.float() * rounded.scales.repeat_interleave(weight.input_format[1], -1)[:, : weight.columns]
    return x[:, float4_order(weight.columns, DEVICE).argsort()] if weight.is_packed else x


def as_multiplied(x, weight, tokens, norm=None):
    from latentserve.ops.gemm import tiles
    from latentserve.ops.quant.kernels import quantises_input

    if not tiles.takes_vectors(weight, tokens) and quantises_input(weight):
        return restored(quantise_input.kernel(x, weight, norm), weight)  # so that both take the same side of a border
    return x.float() if norm is None else rms_norm.reference(x.float(), norm)


@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.parametrize("with_norm", [False, True])
def test_round_input(name, with_norm):
    columns = 2432 if name == "fp4-powers" else 2368
    x, weight = padded(rand(3, columns) * rand(columns).exp()), weight_of(name, 16, columns)
    norm, normed = (random_norm(columns), torch.empty_like(x.contiguous())) if with_norm else (None, None)
    got, want = quantise_input.kernel(x, weight, norm, normed), quantise_input.reference(x, weight, norm)
    assert_close(got.scales, want.scales, 1e-5)
    assert (got.values.float() != want.values.float()).float().mean() < 0.01
    assert_close(restored(got, weight), restored(want, weight), BORDERS)
    if with_norm:
        assert_close(normed, rms_norm.reference(x, norm))
    if name == "fp8-powers":
        assert (got.scales.frexp().mantissa == 0.5).all()


@BOTH
@pytest.mark.parametrize("name", ROUNDING)
def test_a_group_of_zeros_gets_zeros_and_a_positive_scale(version, name):
    values, scales = version(torch.zeros(1, 256, dtype=DTYPE, device=DEVICE), weight_of(name, 16, 256))
    assert not values.float().any() and (scales > 0).all()


@BOTH
def test_a_static_scale_saturates(version):
    x = torch.tensor([[1000.0, -1000.0] * 16], dtype=DTYPE, device=DEVICE)
    assert version(x, weight_of("int8-static", 16, 32)).values.tolist() == [[127, -127] * 16]


@pytest.mark.parametrize("version", [rotate_and_store.reference, rotate_and_store.kernel], ids=["reference", "kernel"])
@pytest.mark.parametrize(("dtype", "largest"), [(torch.float8_e4m3fn, 448), (torch.int8, 127)])
def test_cached_zeros_get_a_positive_scale_and_a_fixed_scale_saturates(version, dtype, largest):
    batch, rope = make_batch([(0, 1)], DEVICE), RopeConfig(16, 1e4, adjacent=False).build(DEVICE)
    qkv = torch.tensor([[[0.0] * 16, [0.0] * 16, [1000.0, -1000.0] * 8]], dtype=DTYPE, device=DEVICE)
    for fixed in (None, torch.ones(2, device=DEVICE)):
        cache = CacheRows(torch.empty(64, 32, dtype=dtype, device=DEVICE), torch.empty(64, 2, device=DEVICE), fixed)
        version(qkv, 1, rope, cache, batch)
        assert cache.values[0].float().tolist() == [0] * 16 + [largest, -largest] * 8
        assert cache.scales[0, 0] > 0 and cache.scales[0, 1].item() == pytest.approx(
            1000 / largest if fixed is None else 1
        )


@pytest.mark.parametrize("tokens", [1, 5])
def test_fp8_runs_weight_only_before_sm_89(tokens):
    x, weight = rand(tokens, 320), weight_of("fp8", 136, 320)
    with paths_of(80):
        assert_close(linear.kernel(x, weight), linear.reference(x.float(), weight))


@pytest.mark.parametrize("name", ["fp8", "int8", "int4", "nvfp4", "uint4"])
def test_absorbing_a_quantised_matrix(name):
    batch, norm, kv_up = make_batch([(0, 2)], DEVICE), random_norm(256), weight_of(name, 2 * 112, 256)
    q, kv, cache = rand(2, 2, 48 + 16), rand(2, 256 + 16), CacheRows(rand(64, 256 + 16))
    arguments = q, kv, norm, None, kv_up, cache, batch, 2
    assert_close(store_and_absorb.kernel(*arguments), store_and_absorb.reference(*arguments))


@pytest.mark.parametrize("tokens", [1, 5, 600] if ON_GPU else [1, 5])
@pytest.mark.parametrize("name", FORMATS)
def test_linear_with_ragged_blocks(name, tokens):
    rows, columns = (576, 10944) if ON_GPU else (136, 320)
    x, weight, residual = padded(rand(tokens, columns)), weight_of(name, rows, columns), rand(tokens, rows)
    want = linear.reference(as_multiplied(x, weight, tokens), weight, residual=residual)
    assert_close(linear.kernel(x, weight, residual=residual), want, max(TOLERANCE, BORDERS * (name in ROUNDING)))


@pytest.mark.parametrize("tokens", [2, 64, 600] if ON_GPU else [2, 130])
@pytest.mark.parametrize(
    ("name", "width", "block"),
    [("fp8", 128, None), ("fp8", 64, (64, 64)), ("fp8", 96, (32, 32)), ("fp8", 48, (16, 16)), ("int8", 72, None)],
)
def test_gated_linear_with_cut_blocks(name, width, block, tokens):
    width *= 57 if ON_GPU else 1
    x, weight, norm = rand(tokens, 192), weight_of(name, 2 * width, 192, block), random_norm(192)
    want = gated_linear.reference(as_multiplied(x, weight, tokens, norm), weight, limit=2.0)
    assert_close(gated_linear.kernel(x, weight, norm=norm, limit=2.0), want, BORDERS)


@pytest.mark.parametrize("tokens", [1, 5, 200] if ON_GPU else [1, 5])
@pytest.mark.parametrize("name", ["fp8", "int8-static", "int4", "nvfp4"])
def test_grouped_linear_with_blocks_that_straddle_groups(name, tokens):
    x, weight = padded(rand(tokens, 2, 256)), weight_of(name, 2 * 112, 256)
    assert_close(grouped_linear.kernel(x, weight, skip=48), grouped_linear.reference(x, weight, skip=48))


@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_grouped_linear_of_whole_groups_rounds_its_input(name):
    x, weight = padded(rand(5, 2, 256)), weight_of(name, 2 * 128, 256)
    want = grouped_linear.reference(as_multiplied(x.flatten(0, 1), weight, 5).view(x.shape), weight)
    assert_close(grouped_linear.kernel(x, weight), want, BORDERS)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(513, 576, 2048), (1030, 2112, 512), (600, 128, 7168)])
def test_large_products_that_cublas_may_take(tokens, rows, columns):
    from latentserve.ops.gemm.kernels import long_linear

    x, weight, norm = padded(rand(tokens, columns)), weight_of("fp8", rows, columns), random_norm(columns)
    normed, residual = torch.empty_like(x.contiguous()), rand(tokens, rows)
    want = linear.reference(as_multiplied(x, weight, tokens, norm), weight, residual=residual)
    assert_close(linear.kernel(x, weight, norm=norm, normed=normed, residual=residual), want, BORDERS)
    assert_close(normed, rms_norm.reference(x, norm))
    assert_close(long_linear(x[:128], weight), linear.reference(as_multiplied(x[:128], weight, 128), weight), BORDERS)


@pytest.mark.parametrize("tokens", [1, 8, 64, 700] if ON_GPU else [1, 3, 70])
@pytest.mark.parametrize("name", ["fp8-powers", "int8", "int4", "fp4", "fp4-powers", "nvfp4", "uint4"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter rounds the unwritten row of the id -1
def test_run_experts(name, tokens):
    number, hidden, width = (9, 2304, 1408) if ON_GPU else (3, 64, 256 if name.endswith("powers") else 64)
    experts = Experts(weight_of(name, number * 2 * width, hidden), weight_of(name, number * hidden, width), 1.5, 1)
    ids = torch.rand(tokens, number - 1, device=DEVICE).topk(2).indices.int()
    ids[:, -1], ids[-1, 0] = number - 1, -1
    x, weights = padded(rand(tokens, hidden)), 1 + rand(tokens, 2, dtype=torch.float32).abs()
    got = run_experts.kernel(x, ids, weights, experts)
    repeats = (run_experts.kernel(x, ids, weights, experts) for _ in range(20 * ON_GPU))
    assert all(torch.equal(got, again) for again in repeats), "a run repeats bit for bit"

    both = linear.reference(as_multiplied(x, experts.gate_up, tokens), experts.gate_up).view(-1, 2 * width)
    inner = swiglu(both, 1.5).to(DTYPE if name == "fp4-powers" else torch.float32)  # stored before it is quantised
    inner = as_multiplied(inner, experts.down, tokens).view(tokens, number, width)
    every = grouped_linear.reference(inner, experts.down)
    want = (every[torch.arange(tokens)[:, None], ids] * (weights * (ids >= 0))[..., None]).sum(1)
    assert_close(got, want, BORDERS if name in ROUNDING else TOLERANCE)
    assert_close(got, run_experts.reference(x.float(), ids, weights, experts), 0.1)


@pytest.mark.parametrize("name", FORMATS)
def test_split_k_in_every_format(name, monkeypatch):
    from latentserve.ops.gemm import matmul

    monkeypatch.setattr(matmul, "sum_splits", summed := mock.Mock(wraps=matmul.sum_splits))
    x, weight = padded(rand(5, 4160)), weight_of(name, 64, 4160)
    want = gated_linear.reference(as_multiplied(x, weight, 5), weight, limit=2.0)
    assert_close(gated_linear.kernel(x, weight, limit=2.0), want, BORDERS)
    assert summed.called


@pytest.mark.parametrize("tokens", [3, 30, 64, 200, 900] if ON_GPU else [3, 30, 70])
@pytest.mark.parametrize(
    ("name", "width"), [("fp8", 256), ("int4", 256), ("fp4", 512), ("fp4-powers", 512), ("nvfp4", 256)]
)
def test_the_thin_experts_of_one_rank(name, width, tokens):
    """Their programs take several tiles in turn. The token counts reach each tile of the tables."""
    number, hidden = (6, 7168) if ON_GPU else (4, 256)
    experts = Experts(weight_of(name, number * 2 * width, hidden), weight_of(name, number * hidden, width))
    x, ids = rand(tokens, hidden), torch.rand(tokens, number, device=DEVICE).topk(2).indices.int()
    weights = 1 + rand(tokens, 2, dtype=torch.float32).abs()
    got = run_experts.kernel(x, ids, weights, experts)
    want = run_experts.reference(x.float(), ids, weights, experts)
    assert_close(got, want, 0.1 if name in ROUNDING else TOLERANCE)
    assert all(torch.equal(got, run_experts.kernel(x, ids, weights, experts)) for _ in range(20 * ON_GPU))


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("fp8", 128),
        ("fp8", 256),
        ("fp4-powers", 384),
        ("fp4-powers", 512),
        ("fp4", 384),
        ("nvfp4", 192),
        ("uint4", 256),
    ],
)
def test_every_tile_for_short_rows_in_the_slots_of_a_pool(name, width):
    from latentserve.ops.gemm.assignment import assign
    from latentserve.ops.gemm.short_rows import short_rows, short_rows_tile
    from latentserve.ops.quant.kernels import quantise_grouped, quantises_input

    hidden, slots = 4096 if ON_GPU else 256, torch.tensor([2, 0, 3], dtype=torch.int32, device=DEVICE)
    pool = weight_of(name, 4 * hidden, width)
    tiles = {short_rows_tile(pool, hidden, 2.0**power) for power in range(-6, 9)} - {None}
    assert len(tiles) >= 3
    for tile in tiles:
        tokens = 5 if tile.m == 16 else 2 * tile.m + 3
        x, ids = rand(tokens, 2, width), torch.rand(tokens, 3, device=DEVICE).topk(2).indices.int()
        inputs, out = quantise_grouped(x, pool) if quantises_input(pool) else x, x.new_empty(tokens, 2, hidden)
        short_rows(inputs, pool, out, tile, assign(ids, 3, slots))
        every = linear.reference(as_multiplied(x.flatten(0, 1), pool, 99), pool).view(2 * tokens, 4, hidden)
        assert_close(out.flatten(0, 1), every[torch.arange(2 * tokens), slots[ids.flatten()]], BORDERS)


@pytest.mark.parametrize("tokens", [1, 8, 1000, 2048] if ON_GPU else [1])
def test_the_experts_of_one_rank_of_kimi_k3(tokens):
    """Their width is no multiple of some tiles' columns, and their limits are soft."""
    number, hidden, choices = (896, 3584, 16) if ON_GPU else (20, 64, 2)
    gate_up, down = weight_of("fp4", number * 2 * 384, hidden), weight_of("fp4", number * hidden, 384)
    x, ids = 2 * rand(tokens, hidden), torch.rand(tokens, number, device=DEVICE).topk(choices).indices.int()
    arguments = ids, 1 + rand(tokens, choices, dtype=torch.float32).abs(), Experts(gate_up, down, (4.0, 25.0))
    assert_close(run_experts.kernel(x, *arguments), run_experts.reference(x.float(), *arguments))


@pytest.mark.parametrize("tokens", [1, 8, 1000, 5000] if ON_GPU else [1])
@pytest.mark.parametrize("width", [288, 576])
def test_the_experts_of_one_rank_of_deepseek_v41(width, tokens):
    """A row has an odd number of scales, or twice that."""
    number, hidden, choices = (384, 5120, 6) if ON_GPU else (3, 64, 2)
    gate_up, down = weight_of("fp4", number * 2 * width, hidden), weight_of("fp4", number * hidden, width)
    x, ids = rand(tokens, hidden), torch.rand(tokens, number, device=DEVICE).topk(choices).indices.int()
    arguments = ids, 1 + rand(tokens, choices, dtype=torch.float32).abs(), Experts(gate_up, down, 10.0)
    assert_close(run_experts.kernel(x, *arguments), run_experts.reference(x.float(), *arguments))


def test_split_k_in_four_bit_experts():
    experts = Experts(weight_of("fp4", 3 * 64, 2304), weight_of("fp4", 3 * 2304, 32), 1.5)
    x, ids, weights = rand(1, 2304), torch.tensor([[2, -1, 0]], device=DEVICE).int(), rand(1, 3).float()
    assert_close(run_experts.kernel(x, ids, weights, experts), run_experts.reference(x.float(), ids, weights, experts))


@pytest.mark.parametrize("name", FORMATS)
def test_many_tokens_take_a_dequantised_weight(name):
    from latentserve.ops.gemm.dequantise import dequantise

    x, weight = rand(300, 320), weight_of(name, 136, 320).with_plain_input()
    assert_close(dequantise(weight, DTYPE).values, weight.expand(DTYPE))
    assert_close(linear.kernel(x, weight), linear.reference(x.float(), weight))


def test_nvfp4_tiles_are_exact_for_every_code_and_scale():
    from latentserve.ops.gemm.dequantise import dequantise

    format, scales = FORMATS["nvfp4"], torch.arange(1, 127).byte().view(torch.float8_e4m3fn)[:, None].expand(-1, 16)
    codes = (torch.arange(16)[:, None] + torch.arange(16)).flatten() % 16  # each in every place of a group
    values = format.arrange((codes[0::2] + 16 * codes[1::2]).byte().expand(126, -1))
    weight = replace(
        weight_of("nvfp4", 126, 256),
        values=values.to(DEVICE),
        scales=format.encode_scales(scales).to(DEVICE),
        row_scales=torch.full((126,), format.row_scale_factor, device=DEVICE),
    )
    assert torch.equal(dequantise(weight, DTYPE).values.float().cpu(), E2M1[codes] * scales[:, :1].float())


@pytest.mark.parametrize("tokens", [16, 128])
def test_mxfp4_beside_fp8_is_exact_for_every_code_place_and_spread_of_scales(tokens):
    weight = weight_of("fp4-powers", 64, 256)
    exponents = torch.randint(27, (64, 8), device=DEVICE) + 80 + torch.arange(64, device=DEVICE)[:, None]
    want = replace(weight, scales=exponents.byte(), row_scales=None).expand(torch.float32)
    scales, row_scales = weight.encoding.factor_rows(exponents.byte())
    weight, one_hot = replace(weight, scales=scales, row_scales=row_scales), torch.eye(256, dtype=DTYPE, device=DEVICE)
    columns = [linear.kernel(x, weight, out_dtype=torch.float32) for x in one_hot.split(tokens)]
    assert torch.equal(torch.cat(columns).T, want) and torch.equal(weight.expand(torch.float32), want)


def test_uint4_tiles_are_exact_for_every_code_and_zero_point():
    from latentserve.ops.gemm.dequantise import dequantise

    format, zeros = FORMATS["uint4"], torch.arange(16).byte()[:, None]
    codes = (torch.arange(16)[:, None] + torch.arange(32)).flatten() % 16
    values = format.arrange((codes[0::2] + 16 * codes[1::2]).byte().expand(16, -1))
    scales = format.encode_scales(torch.full((16, 16), -0.375), zeros)
    weight = replace(weight_of("uint4", 16, 512), values=values.to(DEVICE), scales=scales.to(DEVICE))
    assert torch.equal(dequantise(weight, DTYPE).values.float().cpu(), (codes - zeros) * -0.375)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ROUNDING)
def test_quantising_and_clamping_hide_no_nan(name):
    x, weight, plain = rand(5, 256), weight_of(name, 64, 256), random_weight(64, 256)
    plain.values[3, 0] = plain.values[32 + 4, 0] = torch.nan  # a gate, and an `up`
    assert gated_linear.kernel(x, plain, limit=2.0).isnan().nonzero()[:, 1].tolist() == [3, 4] * 5
    x[2, 130] = torch.nan
    assert linear.kernel(x, weight).isnan().all(1).tolist() == [False, False, True, False, False]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_an_eight_bit_cache_hides_no_nan(dtype):
    batch, q, kv = make_batch([(0, 2)], DEVICE), rand(2, 2, 48 + 16), rand(2, 256 + 16)
    cache = CacheRows(torch.zeros(64, 256 + 16, device=DEVICE).to(dtype), rand(64, 2, dtype=torch.float32))
    kv[1, 5] = torch.nan
    store_and_absorb.kernel(q, kv, random_norm(256), None, random_weight(2 * 112, 256), cache, batch, 2)
    assert cache.scales[batch.cache_rows].isnan().tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize("name", quantised_kernels.FORMATS)
def test_dummy_weights_have_no_mean_that_would_make_all_tokens_alike(name):
    weight = quantised_kernels.dummy(name, 512, 1024, torch.device("cpu")).expand(torch.float32)
    assert weight.mean().abs() < 0.006 * weight.std()


def test_an_unrounded_weight_leaves_its_input_alone():
    x, weight = rand(5, 320), weight_of("fp8", 136, 320)
    assert_close(linear.kernel(x, weight.with_plain_input()), linear.reference(x.float(), weight))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 128, 2048])
@pytest.mark.parametrize("name", ["fp8", "int8", "int4", "fp4", "nvfp4", "uint4"])
def test_expanded_tiles_outlive_their_products(name, tokens):
    """With several programs on each multiprocessor, products run late enough to show a tile that is reused too soon."""
    x, weight = rand(tokens, 2048), weight_of(name, 32768, 2048).with_plain_input()
    first = linear.kernel(x, weight)
    assert_close(first, linear.reference(x.float(), weight))
    assert all(torch.equal(linear.kernel(x, weight), first) for _ in range(20))


@pytest.mark.gpu
def test_many_tokens_with_a_float32_result():
    x, weight = rand(600, 256), random_weight(72, 256)
    assert_close(*(each(x, weight, out_dtype=torch.float32) for each in (linear.kernel, linear.reference)), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("name", ["fp8", "fp4"])
def test_experts_past_element_2_to_the_31(name, tokens):
    def last_of(number, weight):
        values, scales = (each.new_empty(number * len(each), each.shape[1]) for each in (weight.values, weight.scales))
        values[-weight.rows :], scales[-len(weight.scales) :] = weight.values, weight.scales
        return replace(weight, values=values, scales=scales, rows=number * weight.rows)

    one = Experts(weight_of(name, 4096, 2048), weight_of(name, 2048, 2048))
    many = Experts(last_of(260, one.gate_up), last_of(260, one.down))
    x, weights = rand(tokens, 2048), torch.ones(tokens, 1, device=DEVICE)
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=DEVICE)
    assert_close(run_experts.kernel(x, ids + 259, weights, many), run_experts.kernel(x, ids, weights, one))


def products(names, token_counts):
    for name in names:
        gate_up, down = (random_quantised(name, *shape, "meta") for shape in ((16 * 2816, 2048), (16 * 2048, 1408)))
        for tokens in token_counts:
            x, ids = torch.empty(tokens, 2048, dtype=torch.bfloat16), torch.empty(tokens, 2, dtype=torch.int32)
            run_experts(x, ids, torch.empty(tokens, 2), Experts(gate_up, down))
            if len(token_counts) > 1:
                linear(x, gate_up)
                linear(x, random_quantised(name, 2048, 2048, "meta"))


@every_card
def test_compiles(capability):
    assert_compiles(products, capability, ["fp8", "int8", "int4", "fp4", "fp4-powers", "nvfp4", "uint4"], [8])


def thin_experts(token_counts):
    for name, width in [("fp8", 256), ("fp4-powers", 512), ("int4", 256), ("uint4", 512)]:
        gate_up, down = (random_quantised(name, *shape, "meta") for shape in ((128 * width, 7168), (64 * 7168, width)))
        for tokens in token_counts:
            x, ids = torch.empty(tokens, 7168, dtype=torch.bfloat16), torch.empty(tokens, 2, dtype=torch.int32)
            run_experts(x, ids, torch.empty(tokens, 2), Experts(gate_up, down))


def test_the_largest_tiles_of_thin_experts_compile_for_hopper():
    assert_compiles(thin_experts, 90, [8192])


@pytest.mark.slow
@every_card
def test_every_tile_compiles(capability):
    names = ["fp8", "int8", "int4", "fp4", "fp4-powers", "nvfp4", "uint4"]
    assert_compiles(products, capability, names, [1, 8, 64, 256, 4096])
