"""`quantization_config`, whatever its method. DeepSeek's dialect and that of compressed-tensors are read here."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from latentserve.checkpoint.files import QUANTISATION_FILES, read_json
from latentserve.checkpoint.formats import WHOLE, find_format, format_names
from latentserve.checkpoint.packing import Packing
from latentserve.checkpoint.scheme import EVERY_MODULE, NO_MODULE, MatrixScale, Modules, Rule, Scheme
from latentserve.errors import ConfigError
from latentserve.models.four_bit_dialects import (
    any_of,
    module_names,
    read_auto_round,
    read_awq,
    read_gptq,
    read_modelopt,
)
from latentserve.models.raw_config import RawConfig
from latentserve.ops.weight import Activations

_FP8_BLOCK, _SMALL_FP8_BLOCK = (128, 128), (32, 32)
_V4_FP4 = Packing("weight", "I8", (1, 2))
_FORMAT_KEYS = ("moe_quant_algo", "quant_algo", "quant_method", "model_quant_type", "bits", "w_bit")
_MODELOPT_FILE = "hf_quant_config.json"
_LAYOUTS = ["dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"]
_LAYOUTS += ["nvfp4-pack-quantized", "mxfp4-pack-quantized"]
_INT4_READERS = {"awq": read_awq, "gptq": read_gptq, "auto-round": read_auto_round}
_METHODS = ("fp8", "compressed-tensors", "modelopt", *_INT4_READERS)
# vLLM's names for a method's kernels
_SYNONYMS = {"modelopt_fp4": "modelopt", "awq_marlin": "awq", "gptq_marlin": "gptq"}


def read_scheme(raw: RawConfig, quantization: str | None, folder: Path | None = None) -> Scheme:
    """`quantization` is the option of that name. The folder may hold files that say more than config.json does."""
    key = "compression_config" if "compression_config" in raw else "quantization_config"
    method, scheme = _read_method(raw, key, folder)
    if quantization not in (None, "fp8"):  # it only names the checkpoint's own method
        named = _SYNONYMS.get(quantization, quantization)
        if named != method:
            raise ConfigError(
                f"quantization={quantization!r} names a checkpoint's method, but this one's quant_method is "
                f"{method!r}. Leave the option out: the checkpoint is loaded as it is."
            )
        return scheme
    if quantization is None or any(isinstance(rule.format, find_format("float8")) for rule in scheme.rules):
        return scheme
    if scheme.rules:
        raise ConfigError(
            f"quantization={quantization!r} is for unquantised checkpoints, but this one's quant_method is {method!r}. "
            "Leave the option out: the checkpoint is loaded as it is."
        )
    rule = Rule(find_format("float8")("dynamic", _FP8_BLOCK), ())
    return replace(scheme, rules=(rule,), skipped=NO_MODULE, on_load=True)


def _read_method(raw: RawConfig, key: str, folder: Path | None) -> tuple[str | None, Scheme]:
    section = raw.section(key)
    implied = "modelopt" if section.keys.keys() & {"quant_algo", "quantization"} else None
    method = section.choice("quant_method", _METHODS, implied) if key in raw else None
    # These describe every module, whatever tool came before.
    if method == "compressed-tensors":
        return method, _read_compressed_tensors(section)
    if method in _INT4_READERS:
        return method, _INT4_READERS[method](section)
    # ModelOpt may leave config.json's method as it was, none or FP8, and may describe itself only in a file beside it.
    scheme = _read_deepseek(raw, section) if method == "fp8" else Scheme()
    sides = _side_formats(folder, section) if folder else {}
    modelopt = section if method == "modelopt" or section.keys.keys() & {"quant_algo", "moe_quant_algo"} else None
    if _MODELOPT_FILE in sides:
        modelopt = RawConfig(sides.pop(_MODELOPT_FILE)[1], file=_MODELOPT_FILE)
    for name, (format, _) in sides.items():
        raise ConfigError(
            f"{name} says that the weights are quantised ({format!r:.40}), in a format that is not supported. "
            "Choose a checkpoint in a format from docs/quantisation.md."
        )
    return (method, scheme) if modelopt is None else ("modelopt", read_modelopt(modelopt, scheme))


def _side_formats(folder: Path, declared: RawConfig) -> dict[str, tuple[object, dict[str, Any]]]:
    """The files that name a format which config.json does not: that name, and their content."""
    found = {}
    for name in (name for name in QUANTISATION_FILES if (folder / name).exists()):
        content = read_json(folder / name)
        side = nested if isinstance(nested := content.get("quantization"), dict) else content
        if formats := [side[key] for key in _FORMAT_KEYS if side.get(key) and side[key] != declared.keys.get(key)]:
            found[name] = formats[0], content
    return found


def _read_deepseek(raw: RawConfig, section: RawConfig) -> Scheme:
    section.require(fmt="e4m3", activation_scheme="dynamic")
    rows, columns = section.choice("weight_block_size", (list(_FP8_BLOCK), list(_SMALL_FP8_BLOCK)))
    scale_format = section.choice("scale_fmt", ("float", "ue8m0"), "float")
    activations: Activations = "power_of_two" if scale_format == "ue8m0" else "dynamic"
    if (rows, columns) == _SMALL_FP8_BLOCK:  # eight-bit tensor cores would stop for new scales after every instruction
        activations = "plain"
    # V4's config says fp8 although its experts are FP4, and the first copies lack `expert_dtype`.
    is_v4 = raw.keys.get("model_type") in ("deepseek_v4", "deepseek_v41_text")
    owner = section if "expert_dtype" in section else raw
    fp4_experts = owner.choice("expert_dtype", ("fp4", "fp8"), "fp4" if is_v4 else "fp8") == "fp4"
    names = ("scale", "weight_scale_inv") if is_v4 else ("weight_scale_inv",)  # despite that name, they multiply
    rules = [Rule(find_format("float8")(activations, (rows, columns)), names)]
    if is_v4 or fp4_experts:
        experts = Modules(pattern=re.compile(r".*\.experts\.")) if fp4_experts else NO_MODULE
        rules.insert(0, Rule(find_format("float4")("power_of_two", (1, 32)), names, experts, packing=_V4_FP4))
    skipped = module_names(section, "modules_to_not_convert") + module_names(section, "ignored_layers")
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
    weights.require(dynamic=False)
    weights.choice("actorder", (None, False, "weight", "static"))  # the others reorder the columns
    kind = weights.choice("type", ("int", "float"), "int")
    name = f"{kind}{weights.integer('num_bits', 8)}"
    if name not in format_names():
        weights.refuse("num_bits", f"one of these formats: {', '.join(format_names())}")
    if name == "int4" and not weights.flag("symmetric", True):
        name = "uint4"
        weights.choice("strategy", ("group", "channel"))  # a single zero point is not packed
    else:
        weights.require(symmetric=True)
    if name == "float4" and weights.keys.get("strategy") == "tensor_group":
        name = "nvfp4"
    # E2M1 weights are made for activations of four or eight bits, but lose nothing beside wider ones.
    is_e2m1 = name in ("float4", "nvfp4")
    activations, unread = ("plain", ("input_global_scale",)) if is_e2m1 else _read_activations(group, kind)
    block = (1, weights.integer("group_size")) if name == "nvfp4" else _read_block(weights)
    format = find_format(name)(activations, block)
    owner = group if "format" in group else section
    if owner.keys.get("format") not in format.layouts:
        owner.refuse("format", f"{name} weights stored as {' or '.join(format.layouts)}")
    if not format.supports_block():
        weights.refuse("strategy", f"other scale blocks for {name} weights (docs/quantisation.md lists them)")
    if activations not in format.supported_activations:
        group.refuse("input_activations", f"no {activations} activation scales beside {name} weights")
    zeros = Packing("weight_zero_point", "I32", (8, 1)) if name == "uint4" else None
    matrix_scale = MatrixScale("weight_global_scale", divides=True) if name == "nvfp4" else None
    return Rule(format, ("weight_scale",), _modules(group, "targets"), unread, zeros=zeros, matrix_scale=matrix_scale)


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


def _modules(section: RawConfig, key: str) -> Modules:
    """An entry is a module's name, the class `Linear`, or `re:` and a regular expression for a name's start."""
    names = module_names(section, key)
    if "Linear" in names:
        return EVERY_MODULE
    patterns = [name[3:] for name in names if name.startswith("re:")]
    return Modules(frozenset(names), pattern=any_of(section, key, patterns))
