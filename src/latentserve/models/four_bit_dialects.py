"""Four-bit weights as the configs of ModelOpt, AWQ, GPTQ and AutoRound describe them."""

import fnmatch
import re
from dataclasses import replace

from latentserve.checkpoint.formats import WHOLE, Format, find_format
from latentserve.checkpoint.packing import Packing
from latentserve.checkpoint.scheme import EVERY_MODULE, MatrixScale, Modules, Rule, Scheme
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import TEXT_PREFIX

_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
_GPTQ_VALUES = Packing("qweight", "I32", (1, 8), transposed=True)
_ONE_EACH = 0x11111111  # GPTQ's first format takes it off a whole word of zero points, borrowing between them


def module_names(section: RawConfig, key: str) -> list[str]:
    names = section.keys.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        section.refuse(key, "a list of names")
    return [name.removeprefix(TEXT_PREFIX) for name in names]


def any_of(section: RawConfig, key: str, patterns: list[str]) -> re.Pattern[str] | None:
    try:
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns)) if patterns else None
    except re.error as error:
        section.refuse(key, f"valid regular expressions ({error})")


def read_modelopt(section: RawConfig, base: Scheme) -> Scheme:
    """`base` describes the modules that ModelOpt left as they were, as it does DeepSeek V4's FP8 ones."""
    if "quantization" in section:
        section = section.section("quantization")
    key = "moe_quant_algo" if "quant_algo" not in section and "moe_quant_algo" in section else "quant_algo"
    mixed = section.choice(key, (*_NVFP4, "MIXED_PRECISION")) == "MIXED_PRECISION"
    section.choice("moe_quant_algo", _NVFP4, "NVFP4")
    section.require(group_size=16, pre_quant_scale=False)
    for group in map(section.section("config_groups").section, section.section("config_groups").keys):
        group.section("weights").require(num_bits=4, group_size=16)
    modules = EVERY_MODULE if key == "quant_algo" else Modules(parts=frozenset({"experts"}))
    if mixed:
        layers = section.section("quantized_layers")
        if not layers.keys:
            section.refuse("quantized_layers", "the format of each layer of a MIXED_PRECISION model")
        for layer in map(layers.section, layers.keys):
            layer.choice("quant_algo", _NVFP4)
            layer.require(group_size=16)
        modules = Modules(parts=frozenset(name.removeprefix(TEXT_PREFIX) for name in layers.keys))
    rule = Rule(
        find_format("nvfp4")("plain", (1, 16)),
        ("weight_scale",),
        modules,
        ("input_scale",),
        Packing("weight", "U8", (1, 2)),
        matrix_scale=MatrixScale("weight_scale_2"),
    )
    if base.rules:
        return replace(base, rules=(rule, *base.rules))
    globs = module_names(section, "ignore") + module_names(section, "exclude_modules")
    return Scheme((rule,), Modules(pattern=any_of(section, "ignore", list(map(fnmatch.translate, globs)))))


def read_awq(section: RawConfig) -> Scheme:
    section.choice("version", ("gemm", "GEMM"), "gemm")
    section.require(zero_point=True, format="gemm", checkpoint_format="gemm")
    values, zeros = (Packing(name, "I32", (8, 1), True, _AWQ_NIBBLES) for name in ("qweight", "qzeros"))
    rule = Rule(_integers("uint4", section), ("scales",), packing=values, zeros=zeros)
    skipped = ["lm_head", *(name.strip(".") for name in module_names(section, "modules_to_not_convert"))]
    return Scheme((rule,), Modules(parts=frozenset(skipped)))


def read_gptq(section: RawConfig) -> Scheme:
    if section.keys.get("group_size") != -1 and not section.flag("static_groups", False):
        section.require(desc_act=False)  # it reorders the columns
    section.require(is_marlin_format=False, pack_dtype="int32", adapter=None, rotation=None)
    version_key = "checkpoint_format" if "checkpoint_format" in section else "format"
    version = section.choice(version_key, ("gptq", "gptq_v2"), "gptq")
    exceptions = section.section("dynamic")  # "-:" and a pattern leaves modules out; any other gives them settings
    for changes in (exceptions.section(name) for name in exceptions.keys if not name.startswith("-:")):
        changes.require(**{key: section.keys.get(key) for key in ("bits", "group_size", "sym", "desc_act")})
    left_out = [name[2:] for name in exceptions.keys if name.startswith("-:")]
    head = () if section.flag("lm_head", False) else ("lm_head",)
    rule = _gptq_rule(section, _ONE_EACH if version == "gptq" else 0)
    return Scheme((rule,), Modules(frozenset(head), pattern=any_of(section, "dynamic", left_out)))


def read_auto_round(section: RawConfig) -> Scheme:
    section.choice("packing_format", ("auto_round:auto_gptq",))
    section.require(data_type="int", act_bits=16)
    exceptions, skipped = section.section("extra_config"), {"lm_head"}
    for name in exceptions.keys:
        if exceptions.section(name).integer("bits", 4) >= 16:
            skipped.add(name.removeprefix(TEXT_PREFIX))
        else:
            exceptions.section(name).require(**{key: section.keys.get(key) for key in ("bits", "group_size", "sym")})
    return Scheme((_gptq_rule(section, _ONE_EACH),), Modules(frozenset(skipped)))


def _gptq_rule(section: RawConfig, deficit: int) -> Rule:
    if section.flag("sym", True):  # every zero point is 8
        rule = Rule(_integers("int4", section), ("scales",), unread_names=("qzeros",))
    else:
        zeros = Packing("qzeros", "I32", (8, 1), transposed=True, deficit=deficit)
        rule = Rule(_integers("uint4", section), ("scales",), zeros=zeros)
    return rule._replace(packing=_GPTQ_VALUES, group_index_name="g_idx")


def _integers(name: str, section: RawConfig) -> Format:
    section.choice("bits", (4,))
    group = WHOLE if section.keys.get("group_size") == -1 else section.integer("group_size")
    format = find_format(name)("plain", (1, group))
    if not format.supports_block():
        section.refuse("group_size", f"a multiple of {format.fewest_columns}, or -1")
    return format
