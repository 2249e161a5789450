"""`quantization_config`, in DeepSeek's dialect and in that of compressed-tensors."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from latentserve.checkpoint.files import QUANTISATION_FILES, read_json
from latentserve.checkpoint.formats import WHOLE, find_format, format_names
from latentserve.checkpoint.scheme import EVERY_MODULE, NO_MODULE, Modules, Rule, Scheme
from latentserve.errors import ConfigError
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import TEXT_PREFIX
from latentserve.ops.weight import Activations

_FP8_BLOCK = (128, 128)
_FORMAT_KEYS = ("moe_quant_algo", "quant_algo", "quant_method", "model_quant_type", "bits", "w_bit")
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
    rule = Rule(find_format("float8")("dynamic", _FP8_BLOCK), ())
    return replace(scheme, rules=(rule,), skipped=NO_MODULE, on_load=True)


def refuse_side_formats(folder: Path, raw: RawConfig) -> None:
    """Some tools leave config.json as it was, unquantised or FP8, and describe their format in a file beside it."""
    declared = raw.section("compression_config" if "compression_config" in raw else "quantization_config").keys
    if declared.get("quant_method") == "compressed-tensors":  # it describes every module, whatever tool came before
        return
    for name in (name for name in QUANTISATION_FILES if (folder / name).exists()):
        content = read_json(folder / name)
        side = nested if isinstance(nested := content.get("quantization"), dict) else content
        formats = [side[key] for key in _FORMAT_KEYS if side.get(key) and side[key] != declared.get(key)]
        if formats:
            raise ConfigError(
                f"{name} says that the weights are quantised ({formats[0]!r:.40}), in a format that is not supported. "
                "Choose a checkpoint in a format from docs/quantisation.md."
            )


def _read_deepseek(raw: RawConfig, section: RawConfig) -> Scheme:
    section.require(fmt="e4m3", activation_scheme="dynamic")
    section.require(moe_quant_algo=None, quant_algo=None)  # ModelOpt keeps "fp8" as the method of its NVFP4 experts
    section.choice("weight_block_size", (list(_FP8_BLOCK),))
    scale_format = section.choice("scale_fmt", ("float", "ue8m0"), "float")
    activations: Activations = "power_of_two" if scale_format == "ue8m0" else "dynamic"
    # V4's config says fp8 although its experts are FP4, and the first copies lack `expert_dtype`.
    is_v4 = raw.keys.get("model_type") == "deepseek_v4"
    fp4_experts = raw.choice("expert_dtype", ("fp4", "fp8"), "fp4" if is_v4 else "fp8") == "fp4"
    names = ("scale", "weight_scale_inv") if is_v4 else ("weight_scale_inv",)  # despite that name, they multiply
    rules = [Rule(find_format("float8")(activations, _FP8_BLOCK), names)]
    if is_v4 or fp4_experts:
        experts = Modules(pattern=re.compile(r".*\.experts\.")) if fp4_experts else NO_MODULE
        rules.insert(0, Rule(find_format("float4")("plain", (1, 32)), names, experts))
    skipped = _names(section, "modules_to_not_convert") + _names(section, "ignored_layers")
    return Scheme(tuple(rules), Modules(parts=frozenset(skipped)))


def _read_compressed_tensors(section: RawConfig) -> Scheme:
    section.choice("format", _LAYOUTS, "dense")
    section.section("sparsity_config").require(format="dense")
    section.section("transform_config").only()
    groups = section.section("config_groups")
    rules = [_read_group(groups.section(name), section) for name in groups.keys]
    rules.sort(key=lambda rule: rule.modules is EVERY_MODULE)  # a group that names its modules goes first
    scheme = Scheme(tuple(rules), _modules(section, "ignore"))
    if "kv_cache_scheme" not in section:
        return scheme
    cache = section.section("kv_cache_scheme")
    cache.require(num_bits=8, symmetric=True, strategy="tensor")
    return replace(scheme, cache_dtype=torch.int8) if cache.choice("type", ("int", "float")) == "int" else scheme


def _read_group(group: RawConfig, section: RawConfig) -> Rule:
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
    owner = group if "format" in group else section
    if owner.keys.get("format") not in format.layouts:
        owner.refuse("format", f"{name} weights stored as {' or '.join(format.layouts) or 'DeepSeek does'}")
    if not format.supports_block():
        weights.refuse("strategy", f"other scale blocks for {name} weights (docs/quantisation.md lists them)")
    if activations not in format.supported_activations:
        group.refuse("input_activations", f"no {activations} activation scales beside {name} weights")
    return Rule(format, ("weight_scale",), _modules(group, "targets"), unread)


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


def _modules(section: RawConfig, key: str) -> Modules:
    """An entry is a module's name, the class `Linear`, or `re:` and a regular expression for a name's start."""
    names = _names(section, key)
    if "Linear" in names:
        return EVERY_MODULE
    pattern = "|".join(f"(?:{name[3:]})" for name in names if name.startswith("re:"))
    try:
        return Modules(frozenset(names), pattern=re.compile(pattern) if pattern else None)
    except re.error as error:
        section.refuse(key, f"valid regular expressions ({error})")
