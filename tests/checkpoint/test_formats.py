"""Single matrices through the loader: what the stored bits mean, and how parts are cut and stacked."""

import subprocess
import sys

import pytest
import torch

from latentserve.checkpoint.formats import float8
from latentserve.checkpoint.loader import Loader, Part, constant
from latentserve.checkpoint.shards import read_headers
from latentserve.errors import ConfigError
from latentserve.models.quantisation_dialects import read_scheme
from latentserve.models.raw_config import RawConfig
from latentserve.ops.weight import Quantised
from tests.support.quantised_files import FP8_CONFIG, fp8_blocks, write_files

FP8 = {"quantization_config": FP8_CONFIG}
V4 = {"model_type": "deepseek_v4", "quantization_config": FP8_CONFIG | {"scale_fmt": "ue8m0"}}


def compressed(layout, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    section = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}
    return {"quantization_config": section}


INT4 = compressed("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32})
INT8_STATIC = compressed("int-quantized", {"strategy": "channel"}, {"strategy": "tensor"})


def loader_of(folder, config, tensors, quantization=None):
    headers = None if tensors is None else read_headers(write_files(folder, config, tensors))
    return Loader(headers, torch.device("cpu"), torch.float32, read_scheme(RawConfig(config), quantization))


def load(loader, *parts, **options):
    weight = loader.matrix(parts, **options)
    loader.check_all_claimed()
    loader.fill(0)
    return weight


def part(module, rows, columns, kept_rows=None, kept_columns=None):
    return Part(module, (rows, columns), kept_rows or range(rows), kept_columns or range(columns))


@pytest.mark.parametrize("on_load", [False, True], ids=["stored", "on load"])
@pytest.mark.parametrize(
    ("parts", "block"),
    [
        ([part("a", 256, 192), part("b", 576, 192)], (128, 128)),
        ([part("a", 10944, 32), part("b", 10944, 32)], (64, 128)),
        ([part("a", 32, 10944)], (128, 128)),
        ([part("a", 400, 64, range(100, 200)), part("b", 576, 64)], (4, 128)),
        ([part("a", 192, 1408, None, range(704))], (128, 64)),
        ([part("a", 192, 10944, None, range(5472, 10944))], (128, 32)),
    ],
    ids=["576 rows", "10944 rows", "10944 columns", "split rows", "first half", "second half"],
)
def test_fp8_blocks_may_be_ragged_or_split(tmp_path, parts, block, on_load):
    tensors, expected = {}, []
    for each in parts:
        name, weight = f"{each.module}.weight", torch.randn(each.shape)
        values, scales, exact = fp8_blocks(weight, slack=0 if on_load else 2)
        tensors |= {name: weight} if on_load else {name: values, f"{name}_scale_inv": scales}
        expected.append(exact[each.slices()])
    weight = load(loader_of(tmp_path, {} if on_load else FP8, tensors, "fp8"), *parts)
    assert (weight.values.dtype, weight.block) == (torch.float8_e4m3fn, block)
    assert torch.equal(weight.expand(torch.float32), torch.cat(expected))
    assert torch.equal(weight.expand(torch.float32, slice(3, 150)), torch.cat(expected)[3:150])


@pytest.mark.parametrize(("config", "columns"), [(FP8, range(1368)), (FP8, range(1368, 2736)), (INT4, range(16))])
def test_a_split_that_a_format_cannot_serve_is_refused_without_files(config, columns):
    with pytest.raises(ConfigError, match=r"10944 columns of down .* tensor_parallel_size"):
        loader_of(None, config, None).matrix([part("down", 64, 10944, None, columns)])


def test_a_block_of_zeros_gets_zeros_and_a_positive_scale():
    values, scales = float8.quantise(torch.zeros(130, 128))
    assert not values.float().any() and scales.shape == (2, 1) and (scales > 0).all()


def test_fp4_codes_and_exponent_scales(tmp_path):
    codes = torch.randperm(128).view(2, 64) % 16
    exponents = torch.tensor([[127, 120], [130, 100]], dtype=torch.uint8)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    tensors = {"a.experts.0.w1.weight": packed, "a.experts.0.w1.scale": exponents.view(torch.float8_e8m0fnu)}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    expected = values * 2.0 ** (exponents.int() - 127).repeat_interleave(32, 1)
    for columns in (range(64), range(32, 64)):
        weight = load(loader_of(tmp_path, V4, tensors), part("a.experts.0.w1", 2, 64, None, columns))
        assert torch.equal(weight.expand(torch.float32), expected[:, columns.start :])
        assert weight.values.nbytes + weight.scales.nbytes == 2 * len(columns) * 17 // 32


def test_fp8_with_exponent_scales(tmp_path):
    values, scales = torch.randn(130, 16).to(torch.float8_e4m3fn), torch.tensor([[0.25], [8.0]])
    tensors = {"a.weight": values, "a.scale": scales.to(torch.float8_e8m0fnu)}
    weight = load(loader_of(tmp_path, V4, tensors), part("a", 130, 16))
    assert torch.equal(weight.expand(torch.float32), values.float() * scales.repeat_interleave(128, 0)[:130])
    assert weight.encoding.activations == "power_of_two"


def test_parts_of_different_formats_are_expanded(tmp_path):
    (values, scales, exact), plain = fp8_blocks(torch.randn(192, 160), 2), torch.randn(8, 160)
    loader = loader_of(tmp_path, FP8, {"a.weight": values, "a.weight_scale_inv": scales, "b.weight": plain})
    parts = part("a", 192, 160, range(96, 192)), part("b", 8, 160)
    assert not loader.stackable(*parts)
    assert torch.equal(load(loader, *parts).values, torch.cat([exact[96:], plain]))


def static_int8(**input_scales):
    each = {"weight": torch.ones(4, 32, dtype=torch.int8), "weight_scale": torch.ones(4, 1)}
    return {
        f"{module}.{name}": tensor.clone()
        for module, scale in input_scales.items()
        for name, tensor in (each | {"input_scale": torch.tensor([scale])}).items()
    }


def test_stacked_parts_take_the_largest_input_scale(tmp_path):
    loader = loader_of(tmp_path, INT8_STATIC, static_int8(a=0.25, b=0.5, c=0.125))
    assert load(loader, *(part(module, 4, 32) for module in "abc")).input_scale.tolist() == [0.5]


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan])
def test_an_input_scale_must_be_positive(tmp_path, scale):
    with pytest.raises(ConfigError, match=r"a\.input_scale is"):
        load(loader_of(tmp_path, INT8_STATIC, static_int8(a=scale)), part("a", 4, 32))


def test_indices_must_be_in_range(tmp_path):
    loader = loader_of(tmp_path, {}, {"table": torch.tensor([0, 8])})
    loader.tensor("table", (2,), torch.int32, constant(0), below=8)
    with pytest.raises(ConfigError, match="table has indices outside 0 to 7"):
        loader.fill(0)


@pytest.mark.parametrize(
    ("config", "module", "bits"),
    [
        (FP8, "mlp.experts.0.up", 8),
        (V4, "ffn.experts.0.w1", 4.25 + 32 / 256),  # with a scale for each row
        (V4, "ffn.shared_experts.w1", 8),
        (V4 | {"expert_dtype": "fp8"}, "ffn.experts.0.w1", 8),
        (INT4, "up", 4.5),
        (INT8_STATIC, "up", 8.125),
        ({"quantization_config": FP8_CONFIG | {"modules_to_not_convert": ["mlp"]}}, "layers.0.mlp.up", 32),
    ],
)
def test_dummy_weights_follow_the_config(config, module, bits):
    loader = loader_of(None, config, None)
    weight = load(loader, part(module, 256, 256), gain=2)
    assert loader.bytes * 8 / 256**2 == pytest.approx(bits, abs=0.01)
    assert 0.65 < weight.expand(torch.float32).std() / (2 / 16) < 1.5


def test_what_is_not_quantisable_stays_plain():
    assert not isinstance(load(loader_of(None, {}, None, "fp8"), part("gate", 8, 64), quantisable=False), Quantised)


def test_formats_import_without_triton():
    code = "import sys; sys.modules['triton'] = None; from latentserve.checkpoint.formats import *;"
    subprocess.run([sys.executable, "-c", code + "assert len(set(map(find_format, format_names()))) == 6"], check=True)
