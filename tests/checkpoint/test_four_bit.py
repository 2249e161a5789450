"""The four-bit files of ModelOpt, AWQ, GPTQ and AutoRound: what their bits mean, and what is refused."""

from functools import partial

import pytest
import torch

from latentserve.checkpoint.formats import find_format
from latentserve.errors import ConfigError
from latentserve.ops.weight import Quantised
from tests.checkpoint.test_formats import V4, load, loader_of, part
from tests.support import four_bit_files as files
from tests.support.four_bit_files import AUTO_ROUND, AWQ, GPTQ, MODELOPT
from tests.support.quantised_files import FP8_CONFIG, fp8_blocks

# name: the packer, its config, and the bits of a weight in memory
DIALECTS = {
    "modelopt": (files.modelopt, MODELOPT, 4.5),
    "awq": (files.awq, AWQ, 5),
    "awq-128": (partial(files.awq, group=128), AWQ | {"group_size": 128, "version": "GEMM"}, 4.25),
    "gptq": (files.gptq, GPTQ, 5),
    "gptq-v2": (partial(files.gptq, deficit=0), GPTQ | {"checkpoint_format": "gptq_v2"}, 5),
    "gptq-rows": (partial(files.gptq, group=0), GPTQ | {"group_size": -1, "desc_act": True}, 4.25),
    "gptq-symmetric": (files.symmetric_gptq, GPTQ | {"sym": True}, 4.5),
    "by-modelopt": (files.by_modelopt, MODELOPT, 4.5),
    "by-autoawq": (files.by_autoawq, AWQ, 5),
    "by-auto-round": (files.by_auto_round, AUTO_ROUND | {"sym": False}, 5),
}
NVFP4_EXPERTS = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"ffn.experts": {"quant_algo": "NVFP4"}}}


def packed(packer, **weights):
    results = {module: packer(weight) for module, weight in weights.items()}
    tensors = {f"{module}.{name}": each for module, result in results.items() for name, each in result[0].items()}
    return tensors, {module: result[1] for module, result in results.items()}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=3e-7, atol=0)  # NVFP4's two scales multiply in either order


@pytest.mark.parametrize("name", DIALECTS)
def test_parts_are_cut_anywhere_and_stacked(tmp_path, name):
    packer, section, bits = DIALECTS[name]
    tensors, exact = packed(packer, a=torch.randn(64, 256), b=9 * torch.randn(32, 256))
    loader_for = partial(loader_of, tmp_path, {"quantization_config": section}, tensors)
    for rows, columns in [(range(64), range(256)), (range(13, 42), range(128, 256)), (range(8, 16), range(96, 192))]:
        parts = part("a", 64, 256, rows, columns), part("b", 32, 256, None, columns)
        want = torch.cat([exact[each.module][each.slices()] for each in parts])
        assert loader_for().stackable(*parts)
        weight = load(loader_for(), *parts)
        assert isinstance(weight, Quantised)
        assert_same(weight.expand(torch.float32), want)
        assert_same(load(loader_for(), *parts, quantisable=False).values, want)
        if len(columns) == 256:
            assert 8 * (weight.values.nbytes + weight.scales.nbytes) == bits * want.numel()


def test_every_scale_of_nvfp4_is_kept_exactly():
    format, scales = find_format("nvfp4")("plain", (1, 16)), torch.arange(127).byte().view(torch.float8_e4m3fn)
    assert torch.equal(format.decode_scales(format.encode_scales(scales)) * format.row_scale_factor, scales.float())


def test_every_16_bit_scale_is_kept_exactly_beside_every_zero_point():
    format, bits = find_format("uint4")("plain", (1, 32)), torch.arange(-(2**15), 2**15).short()
    for scales in (bits.view(torch.float16), bits.view(torch.bfloat16)):
        scales, zeros = torch.broadcast_tensors(scales[scales.isfinite()], torch.arange(16).byte()[:, None])
        both = format.encode_scales(scales, zeros)
        assert torch.equal(format.decode_scales(both), scales.float()) and (format.decode_zeros(both) == zeros).all()


@pytest.mark.parametrize("marks", [NVFP4_EXPERTS, {"moe_quant_algo": "NVFP4"}])
def test_nvfp4_experts_in_an_fp8_model(tmp_path, marks):
    config = V4 | {"quantization_config": FP8_CONFIG | marks}
    tensors, exact = packed(files.modelopt, **{"ffn.experts.0.w1": torch.randn(8, 64)})
    tensors["attn.wq.weight"], tensors["attn.wq.scale"], exact["attn.wq"] = fp8_blocks(torch.randn(8, 64))
    stored, dummy = loader_of(tmp_path, config, tensors), loader_of(None, config, None)
    weights = {module: stored.matrix([part(module, 8, 64)]) for module in exact}
    stored.check_all_claimed()
    stored.fill(0)
    for module, weight in weights.items():
        assert_same(weight.expand(torch.float32), exact[module])
        assert dummy.matrix([part(module, 8, 64)]).encoding == weight.encoding


@pytest.mark.parametrize(
    "section",
    [
        MODELOPT | {"ignore": ["model.layers.1.*"]},
        AWQ | {"modules_to_not_convert": ["model.layers.1."]},
        GPTQ | {"dynamic": {r"-:.*\.1\.": {}}},
        AUTO_ROUND | {"extra_config": {"model.layers.1.up": {"bits": 16}}},
    ],
)
def test_dummy_weights_follow_the_config(section):
    loader_for = partial(loader_of, None, {"quantization_config": section}, None)
    assert not isinstance(load(loader_for(), part("model.layers.1.up", 64, 256)), Quantised)
    weight = load(loader_for(), part("model.layers.10.up", 64, 256))
    assert isinstance(weight, Quantised) and 0.9 < weight.expand(torch.float32).std() * 16 < 1.1


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("modelopt", "weight_scale_2", None, "lacks the tensor {}"),
        ("modelopt", "weight_scale_2", torch.neg, "{} is -"),
        ("modelopt", "weight_scale", lambda scales: (scales.float() * torch.nan).to(scales.dtype), "{} .* NaN"),
        ("modelopt", "weight_scale", lambda scales: (-scales.float()).to(scales.dtype), "{} .* negative"),
        ("awq", "qzeros", None, "lacks the tensor {}"),
        ("awq", "scales", torch.t, "{} has the shape"),
        ("gptq", "g_idx", lambda index: index.flip(0), "{} reorders the columns"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, name, tensor, change, message):
    packer, section, _ = DIALECTS[name]
    tensors, key = packed(packer, a=torch.randn(16, 64))[0], f"a.{tensor}"
    original = tensors.pop(key)
    tensors |= {key: change(original)} if change else {}
    with pytest.raises(ConfigError, match=message.format(key)):
        load(loader_of(tmp_path, {"quantization_config": section}, tensors), part("a", 16, 64))


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        (MODELOPT, "quant_algo", "NVFP4_AWQ"),
        (MODELOPT, "quant_algo", "FP8"),
        (MODELOPT, "group_size", 32),
        (MODELOPT, "config_groups", {"group_0": {"weights": {"group_size": 32}}}),
        (MODELOPT | NVFP4_EXPERTS, "quantized_layers", {"attn": {"quant_algo": "FP8"}}),
        (AWQ, "version", "gemv"),
        (AWQ, "zero_point", False),
        (AWQ, "group_size", 16),
        (GPTQ, "bits", 8),
        (GPTQ, "desc_act", True),
        (GPTQ, "checkpoint_format", "marlin"),
        (GPTQ, "dynamic", {"+:.*down_proj": {"bits": 8}}),
        (AUTO_ROUND, "packing_format", "auto_round:auto_awq"),
        (AUTO_ROUND, "extra_config", {"lm_head": {"bits": 8}}),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(section, key, value):
    with pytest.raises(ConfigError, match=f"quantization_config.{key}"):
        loader_of(None, {"quantization_config": section | {key: value}}, None)


def test_the_option_may_name_the_checkpoints_method():
    assert loader_of(None, {"quantization_config": AWQ}, None, "awq_marlin").scheme.rules
    with pytest.raises(ConfigError, match="quant_method is 'awq'"):
        loader_of(None, {"quantization_config": AWQ}, None, "gptq")
