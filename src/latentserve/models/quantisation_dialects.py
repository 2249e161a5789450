"""`quantization_config`, in DeepSeek's dialect and in that of compressed-tensors."""

import re
from dataclasses import replace

import torch

from latentserve.checkpoint.formats import WHOLE, find_format, format_names
from latentserve.checkpoint.scheme import Rule, Scheme
from latentserve.errors import ConfigError
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import TEXT_PREFIX
from latentserve.ops.weight import Activations

_FP8_BLOCK = (128, 128)
_LAYOUTS = ("dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")


def read_scheme(raw: RawConfig, quantization: str | None) -> Scheme:
    """`quantization` is the option of that name."""
    key = "compression_config" if "compression_config" in raw else "quantization_config"
    scheme = Scheme()
    if key in raw:
        section = raw.section(key)
        method = section.choice("quant_method", ("fp8", "compressed-tensors"))
        scheme = _read_deepseek(raw, section) if method == "fp8" else _read_compressed_tensors(section)
    if quantization == "compressed-tensors":  # it only names the checkpoint's own method
        raw.section(key).choice("quant_method", (quantization,))
        return scheme
    if quantization is None or any(isinstance(rule.format, find_format("float8")) for rule in scheme.rules):
        return scheme
    if scheme.rules:
        raise ConfigError(
            f"quantization={quantization!r} is for unquantised checkpoints, but config.json has a {key}. "
            "Leave the option out: the checkpoint is loaded as it is."
        )
    return replace(scheme, rules=(Rule(find_format("float8")("dynamic", _FP8_BLOCK), ()),), skipped="", on_load=True)


def _read_deepseek(raw: RawConfig, section: RawConfig) -> Scheme:
    section.require(fmt="e4m3", activation_scheme="dynamic")
    section.choice("weight_block_size", (list(_FP8_BLOCK),))
    scale_format = section.choice("scale_fmt", ("float", "ue8m0"), "float")
    activations: Activations = "power_of_two" if scale_format == "ue8m0" else "dynamic"
    # V4's config says fp8 although its experts are FP4, and the first copies lack `expert_dtype`.
    is_v4 = raw.keys.get("model_type") == "deepseek_v4"
    fp4_experts = raw.choice("expert_dtype", ("fp4", "fp8"), "fp4" if is_v4 else "fp8") == "fp4"
    names = ("scale", "weight_scale_inv") if is_v4 else ("weight_scale_inv",)  # despite that name, they multiply
    rules = [Rule(find_format("float8")(activations, _FP8_BLOCK), names)]
    if is_v4 or fp4_experts:
        rules.insert(0, Rule(find_format("float4")("plain", (1, 32)), names, r".*\.experts\..*" if fp4_experts else ""))
    skipped = _names(section, "modules_to_not_convert") + _names(section, "ignored_layers")
    return Scheme(tuple(rules), "|".join(rf"(.*\.)?{re.escape(name)}(\..*)?" for name in skipped))


def _read_compressed_tensors(section: RawConfig) -> Scheme:
    section.choice("format", _LAYOUTS, "dense")
    section.section("sparsity_config").require(format="dense")
    section.section("transform_config").only()
    groups = section.section("config_groups")
    rules = [_read_group(groups.section(name), section.keys.get("format")) for name in groups.keys]
    rules.sort(key=lambda rule: rule.modules == ".*")  # a group that names modules goes before one that takes them all
    scheme = Scheme(tuple(rules), _pattern(section, "ignore"))
    if "kv_cache_scheme" not in section:
        return scheme
    cache = section.section("kv_cache_scheme")
    cache.require(num_bits=8, symmetric=True, strategy="tensor")
    return replace(scheme, cache_dtype=torch.int8) if cache.choice("type", ("int", "float")) == "int" else scheme


def _read_group(group: RawConfig, layout: object) -> Rule:
    group.require(output_activations=None)
    weights = group.section("weights")
    weights.require(symmetric=True, dynamic=False)
    weights.choice("actorder", (None, False, "weight", "static"))  # the others reorder the columns
    kind = weights.choice("type", ("int", "float"), "int")
    name = f"{kind}{weights.integer('num_bits', 8)}"
    if name not in format_names():
        weights.refuse("num_bits", f"one of these formats: {', '.join(format_names())}")
    activations, unread = _read_activations(group, kind)
    format = find_format(name)(activations, _read_block(weights))
    if (layout := group.keys.get("format", layout)) not in format.layouts:
        group.refuse(
            "format", f"{name} weights stored as {' or '.join(format.layouts) or 'DeepSeek does'}, not {layout}"
        )
    if not format.supports_block():
        weights.refuse("strategy", f"other scale blocks for {name} weights (docs/quantisation.md lists them)")
    if activations not in format.supported_activations:
        group.refuse("input_activations", f"no {activations} activation scales beside {name} weights")
    return Rule(format, ("weight_scale",), _pattern(group, "targets"), unread)


def _read_block(weights: RawConfig) -> tuple[int, int]:
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"))
    if strategy == "group":
        return 1, weights.integer("group_size")
    if strategy == "block":
        weights.choice("block_structure", (list(_FP8_BLOCK),))
        return _FP8_BLOCK
    return (1 if strategy == "channel" else WHOLE), WHOLE


def _read_activations(group: RawConfig, kind: str) -> tuple[Activations, tuple[str, ...]]:
    """Also returns the names of the tensors that go unread."""
    if "input_activations" not in group:
        return "plain", ()
    inputs = group.section("input_activations")
    inputs.require(num_bits=8, type=kind)
    dynamic = inputs.flag("dynamic", False)
    if not dynamic:
        inputs.require(strategy="tensor")
    if not inputs.flag("symmetric", True):  # the kernels have no zero points, so activations stay unquantised
        return "plain", ("input_scale", "input_zero_point")
    return "dynamic" if dynamic else "static", ()


def _names(section: RawConfig, key: str) -> list[str]:
    names = section.keys.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        section.refuse(key, "a list of names")
    return [name.removeprefix(TEXT_PREFIX) for name in names]


def _pattern(section: RawConfig, key: str) -> str:
    """An entry is a module's name, the class `Linear`, or `re:` and a regular expression for a name's start."""
    names = _names(section, key)
    if "Linear" in names:
        return ".*"
    pattern = "|".join(f"(?:{name[3:]}).*" if name.startswith("re:") else re.escape(name) for name in names)
    try:
        re.compile(pattern)
    except re.error as error:
        section.refuse(key, f"valid regular expressions ({error})")
    return pattern
