"""Whole quantised checkpoints against transformers on the values that they stand for."""

import copy

import pytest
import torch

from benchmarks.shapes import write_shape
from latentserve.cache.storage import CacheLayout
from latentserve.errors import ConfigError
from latentserve.models.source import ModelSource
from latentserve.ops.weight import Quantised
from latentserve.options import EngineOptions
from tests.support import four_bit_files as four_bit
from tests.support.checkpoints import Checkpoint, errors, generate, random_prompts, write_checkpoint
from tests.support.families import FAMILIES
from tests.support.quantised_files import (
    FP8_CONFIG,
    read_config,
    read_tensors,
    write_compressed,
    write_files,
    write_fp8,
)

CHANNELS, TOKENS = {"num_bits": 8, "strategy": "channel"}, {"num_bits": 8, "strategy": "token", "dynamic": True}
TENSOR, FLOAT = {"num_bits": 8, "strategy": "tensor"}, {"type": "float"}
GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
MXFP4 = GROUPS | FLOAT | {"scale_dtype": torch.uint8}
NVFP4 = GROUPS | FLOAT | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
ALL_BUT_EXPERTS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
# name: the scheme, the modules that it leaves alone, and how the experts' inputs are then rounded
SCHEMES = {
    "w8a8": ({"weights": CHANNELS, "input_activations": TOKENS}, ["lm_head"], "dynamic"),
    "w8a8-static": ({"weights": TENSOR, "input_activations": TENSOR}, ["lm_head"], "static"),
    "w8a8-zero-point": ({"weights": CHANNELS, "input_activations": TENSOR | {"symmetric": False}}, [], "plain"),
    "int4-experts": ({"weights": GROUPS}, ALL_BUT_EXPERTS, "plain"),
    "int4-channels": ({"weights": CHANNELS | {"num_bits": 4}}, ["re:.*kv_a_proj"], "plain"),
    "fp8-channels": ({"weights": CHANNELS | FLOAT, "input_activations": TOKENS | FLOAT}, ["lm_head"], "dynamic"),
    "fp8-blocks": ({"weights": FLOAT | {"strategy": "block", "block_structure": [128, 128]}}, ["lm_head"], "plain"),
    "int4-zero-points": ({"weights": GROUPS | {"symmetric": False}}, ["lm_head"], "plain"),
    "mxfp4": ({"weights": MXFP4}, ALL_BUT_EXPERTS, "plain"),
    "nvfp4": ({"weights": NVFP4, "input_activations": NVFP4 | {"dynamic": "local"}}, ["lm_head"], "plain"),
}
PACKED = {
    "modelopt": (four_bit.modelopt, four_bit.MODELOPT_FILE),
    "awq": (four_bit.awq, four_bit.AWQ),
    "gptq": (four_bit.gptq, four_bit.GPTQ),
    "by-modelopt": (four_bit.by_modelopt, four_bit.MODELOPT),
    "by-autoawq": (four_bit.by_autoawq, four_bit.AWQ),
    "by-auto-round": (four_bit.by_auto_round, four_bit.AUTO_ROUND | {"sym": False}),
}
DOWN = "model.layers.1.mlp.experts.3.down_proj"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"hidden_size": 192, "intermediate_size": 320, "moe_intermediate_size": 64, "n_shared_experts": 2}
    return write_checkpoint(tmp_path_factory.mktemp("plain"), FAMILIES["kimi-k2"] | sizes)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), FAMILIES["llama3"])


@pytest.fixture(scope="module")
def files(plain, tmp_path_factory):
    """By scheme, each written once."""
    written = {}

    def of(name):
        if name not in written:
            folder = tmp_path_factory.mktemp(name)
            if name in SCHEMES:
                written[name] = write_compressed(plain, folder, *SCHEMES[name][:2])
            elif name in PACKED:
                written[name] = four_bit.write_packed(plain, folder, *PACKED[name])
            else:
                written[name] = write_fp8(plain, folder)
        return written[name]

    return of


def build(folder, device="meta", dtype=torch.float32, **options):
    """On the meta device no weight is read."""
    return ModelSource(EngineOptions(str(folder), **options)).build(torch.device(device), dtype)


def run(checkpoint, lengths=(3, 70), **options):
    torch.manual_seed(0)
    with checkpoint.llm(max_num_batched_tokens=48, **options) as llm:
        return generate(llm, random_prompts(*lengths), max_tokens=3, prompt_logprobs=0)


def median_error(checkpoint, results):
    tokens = [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results]
    return torch.cat(list(map(errors, results, map(checkpoint.logprobs, tokens)))).median()


@pytest.mark.parametrize("name", ["fp8", *SCHEMES, *PACKED])
def test_matches_transformers_and_stays_quantised(files, name):
    checkpoint = files(name)
    checkpoint.assert_matches(run(checkpoint))
    decoder, builder = build(checkpoint.folder)
    experts = decoder.blocks[-1].experts
    assert isinstance(experts.gate_up, Quantised) and isinstance(experts.down, Quantised)
    activations = SCHEMES[name][2] if name in SCHEMES else "plain" if name in PACKED else "dynamic"
    assert experts.down.encoding.activations == activations
    assert build(checkpoint.folder, load_format="dummy")[1].loader.bytes == pytest.approx(
        builder.loader.bytes, rel=0.03
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modelopt", "awq", "gptq", "int4-zero-points", "mxfp4"])
def test_four_bit_weights_split_across_ranks(files, name):
    files(name).assert_matches(run(files(name), tensor_parallel_size=2))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "w8a8", "w8a8-static", "int4-experts", "modelopt", "awq"])
def test_on_the_gpu(files, name):
    options = {"device": "cuda", "dtype": "bfloat16", "max_num_seqs": 2}
    assert median_error(files(name), run(files(name), **options)) < 0.1


def test_quantising_on_load(plain, tmp_path):
    write_fp8(plain, tmp_path, slack=0).assert_matches(run(plain, quantization="fp8"))


def test_the_option_is_refused_for_another_format(files):
    build(files("fp8").folder, quantization="fp8")
    with pytest.raises(ConfigError, match="quantization='fp8' is for unquantised checkpoints"):
        build(files("w8a8").folder, quantization="fp8")
    build(files("w8a8").folder, quantization="compressed-tensors")
    with pytest.raises(ConfigError, match="quant_method is 'fp8'"):
        build(files("fp8").folder, quantization="compressed-tensors")


def test_the_text_model_of_kimi_k25(files, tmp_path):
    text = files("int4-experts")
    tensors = {f"language_model.{name}": tensor for name, tensor in read_tensors(text.folder).items()}
    tensors |= {"vision_tower.patch_embed.proj.weight": torch.ones(2), "mm_projector.proj.0.bias": torch.ones(2)}
    config = {"model_type": "kimi_k25", "text_config": read_config(text.folder), "vision_config": {}}
    whole = Checkpoint(write_files(tmp_path, config, tensors), text.oracle)
    whole.assert_matches(run(whole, lengths=[5]))
    assert len(build(tmp_path, load_format="dummy", hf_overrides={"num_hidden_layers": 1})[0].blocks) == 2


@pytest.mark.parametrize(
    ("name", "tensor", "replacement", "message"),
    [
        ("fp8", "weight_scale_inv", None, "lacks the tensor {}"),
        ("fp8", "weight_scale_inv", torch.ones(1, 1), r"{} has the shape \[1, 1\], but the config implies \[2, 1\]"),
        ("fp8", "weight_scale_inv", torch.ones(2, 1, dtype=torch.int32), "{} is stored as I32"),
        ("fp8", "weight", torch.ones(192, 64, dtype=torch.int8), "{} is stored as I8"),
        ("w8a8", "weight_scale", torch.ones(64, 1), "{} has the shape"),
        ("w8a8", "deq_scale", torch.ones(192), "has the tensor {}"),
        ("w8a8-static", "input_scale", None, "lacks the tensor {}"),
        ("int4-experts", "weight_scale", torch.ones(192, 1), "{} has the shape"),
        ("int4-experts", "weight_g_idx", torch.ones(64), "has the tensor {}"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(files, tmp_path, name, tensor, replacement, message):
    folder, key = files(name).folder, f"{DOWN}.{tensor}"
    tensors = {name: value for name, value in (read_tensors(folder) | {key: replacement}).items() if value is not None}
    with pytest.raises(ConfigError, match=message.format(key)):
        build(write_files(tmp_path, read_config(folder), tensors))


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("fp8", "quant_method", "bitsandbytes"),
        ("fp8", "fmt", "e5m2"),
        ("fp8", "activation_scheme", "static"),
        ("fp8", "weight_block_size", [64, 64]),
        ("fp8", "weight_block_size", None),
        ("fp8", "scale_fmt", "e4m3"),
        ("w8a8", "format", "mxfp8-quantized"),
        ("w8a8", "ignore", ["re:("]),
        ("w8a8", "sparsity_config.format", "sparse-24-bitmask"),
        ("w8a8", "transform_config.config_groups", {}),
        ("w8a8", "kv_cache_scheme.num_bits", 4),
        ("w8a8", "config_groups.group_0.format", "pack-quantized"),
        ("w8a8", "config_groups.group_0.input_activations.num_bits", 4),
        ("int4-experts", "config_groups.group_0.weights.num_bits", 3),
        ("w8a8", "config_groups.group_0.weights.symmetric", False),
        ("nvfp4", "config_groups.group_0.weights.symmetric", False),
        ("int4-experts", "config_groups.group_0.weights.actorder", "group"),
        ("int4-experts", "config_groups.group_0.input_activations", TOKENS),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name(files, name, path, value):
    folder = files(name).folder
    section = scheme = copy.deepcopy(read_config(folder)["quantization_config"])
    *parents, key = path.split(".")
    for parent in parents:
        section[parent] = section.get(parent) or {}
        section = section[parent]
    section[key] = value
    with pytest.raises(ConfigError, match=f"quantization_config.{path} is"):
        build(folder, hf_overrides={"quantization_config": scheme})


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize("model", ["plain", "llama"])
def test_eight_bit_caches_round_a_little(request, model, kind):
    checkpoint = request.getfixturevalue(model)
    assert 1e-4 < median_error(checkpoint, run(checkpoint, kv_cache_dtype=kind)) < {"fp8": 0.05, "int8": 0.015}[kind]


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize("name", ["deepseek-v2-lite", "smollm2-135m", "deepseek-v3.2"])
def test_eight_bit_caches_hold_more_tokens(tmp_path, name, kind):
    def page_bytes(kind):
        folder = write_shape(name, 1, tmp_path)
        builder = build(folder, dtype=torch.bfloat16, load_format="dummy", kv_cache_dtype=kind)[1]
        return CacheLayout(tuple(builder.storages), 64).page_bytes

    assert page_bytes("auto") / page_bytes(kind) >= 1.7


def with_cache_scales(checkpoint, folder, **scales):
    tensors = read_tensors(checkpoint.folder)
    for layer in range(2):
        tensors |= {f"model.layers.{layer}.self_attn.{name}": torch.tensor(value) for name, value in scales.items()}
    return Checkpoint(write_files(folder, read_config(checkpoint.folder), tensors), checkpoint.oracle)


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize(("model", "tiny"), [("plain", "k_scale"), ("llama", "k_scale"), ("llama", "v_scale")])
def test_a_checkpoints_cache_scales_are_honoured(request, tmp_path, model, tiny, kind):
    """Scales that cover the values change little. One that is far too small clips them, unless the cache is plain."""
    checkpoint, fitting = request.getfixturevalue(model), {"k_scale": 5 / 448, "v_scale": 5 / 448}
    good = with_cache_scales(checkpoint, tmp_path / "good", **fitting)
    assert median_error(good, run(good, [30], kv_cache_dtype=kind)) < 0.05
    clipping = with_cache_scales(checkpoint, tmp_path / "clipping", **fitting | {tiny: 1e-5})
    assert median_error(clipping, run(clipping, [30], kv_cache_dtype=kind)) > 0.1
    clipping.assert_matches(run(clipping, [5]))


def test_half_of_a_pair_of_cache_scales_is_refused(llama, tmp_path):
    with pytest.raises(ConfigError, match=r"lacks the tensor model\.layers\.0\.self_attn\.v_scale"):
        build(with_cache_scales(llama, tmp_path, k_scale=1.0).folder, kv_cache_dtype="fp8")


def test_fp8_tensors_need_a_config_that_describes_them(files):
    assert read_config(files("fp8").folder)["quantization_config"] == FP8_CONFIG
    with pytest.raises(ConfigError, match=r"_proj\.weight is stored as F8_E4M3"):
        build(files("fp8").folder, hf_overrides={"quantization_config": None})
