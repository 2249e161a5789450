"""The RoPE settings of a config, as published (`rope_scaling`) or as transformers 5 saves them."""

import math

from latentserve.layers.rope import Llama3, RopeConfig, Yarn
from latentserve.models.raw_config import RawConfig

_COMMON = ("type", "rope_type", "rope_theta", "partial_rotary_factor")
_SCALED = (*_COMMON, "factor", "original_max_position_embeddings")


def read_rope(raw: RawConfig, dim: int, adjacent: bool) -> tuple[RopeConfig, float]:
    """Also returns the factor by which DeepSeek's form of YaRN raises the softmax scale."""
    section = raw.section("rope_scaling" if "rope_scaling" in raw else "rope_parameters")
    theta = raw.section("rope_parameters").number("rope_theta", raw.number("rope_theta", 10000.0))
    theta = section.number("rope_theta", theta)
    raw.require(partial_rotary_factor=1.0)
    section.require(partial_rotary_factor=1.0)
    kind = section.choice("rope_type" if "rope_type" in section else "type", ("default", "yarn", "llama3"), "default")
    if kind == "default":
        section.only(*_COMMON)
        return RopeConfig(dim, theta, adjacent), 1.0

    factor = section.number("factor")
    length = section.integer("original_max_position_embeddings", raw.keys.get("max_position_embeddings"))
    if kind == "llama3":
        section.only(*_SCALED, "low_freq_factor", "high_freq_factor")
        llama3 = Llama3(factor, length, section.number("low_freq_factor"), section.number("high_freq_factor"))
        return RopeConfig(dim, theta, adjacent, llama3), 1.0

    section.only(*_SCALED, "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate")
    betas = section.number("beta_fast", 32), section.number("beta_slow", 1)
    yarn = Yarn(factor, length, *betas, section.flag("truncate", True))
    mscale, all_dims = (section.number(key, 0, allow_zero=True) for key in ("mscale", "mscale_all_dim"))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    magnitude = section.number("attention_factor", gain(mscale) / gain(all_dims) if mscale and all_dims else gain(1))
    return RopeConfig(dim, theta, adjacent, yarn, magnitude), gain(all_dims) ** 2
