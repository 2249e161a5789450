"""From config.json to a family's architecture."""

from importlib import import_module
from pathlib import Path
from typing import Any

from latentserve.checkpoint.files import read_json
from latentserve.checkpoint.shards import Stored
from latentserve.errors import ConfigError
from latentserve.models.decoder import Architecture
from latentserve.models.raw_config import RawConfig

# model_type -> the module of this package whose `read` turns such a config into an `Architecture`
FAMILIES = {
    "bailing_hybrid": "ling",
    "deepseek_v2": "deepseek",
    "deepseek_v3": "deepseek",
    "deepseek_v32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41_text": "deepseek_v41",
    "glm4_moe_lite": "deepseek",
    "glm5_next_text": "glm5_next",
    "glm_moe_dsa": "deepseek_v32",
    "kimi_k2": "deepseek",
    "kimi_linear": "kimi_linear",
    "llama": "llama",
}
_WITH_VISION = ("deepseek_v41", "glm5_next", "kimi_k25", "kimi_k3", "kimi_k31")
_VISION_PREFIXES = ("vision_tower.", "mm_projector.")
TEXT_PREFIX = "language_model."


def read_config(folder: Path, overrides: dict[str, Any] | None) -> RawConfig:
    """Of a model that also has a vision tower, the text model's config. Overrides apply to it at either level."""
    overrides = overrides or {}
    stored = RawConfig(read_json(folder / "config.json"))
    raw = RawConfig(stored.keys | overrides)
    if raw.keys.get("model_type") not in _WITH_VISION:
        return raw
    outer = {"quantization_config": stored.keys.get("quantization_config")}
    flat = {key: value for key, value in overrides.items() if key != "model_type"}
    return RawConfig(outer | stored.section("text_config").keys | raw.section("text_config").keys | flat)


def text_tensors(headers: dict[str, Stored]) -> dict[str, Stored]:
    """The text model's tensors, under the names that they would have without a vision tower beside them."""
    if not any(name.startswith(TEXT_PREFIX) for name in headers):
        return headers
    kept = (name for name in headers if not name.startswith(_VISION_PREFIXES))
    return {name.removeprefix(TEXT_PREFIX): headers[name] for name in kept}


def read_architecture(raw: RawConfig) -> Architecture:
    model_type = raw.keys.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ConfigError(
            f"The architecture {model_type!r} (model_type in config.json) is not supported. "
            f"Use a model of one of these types: {', '.join(sorted([*FAMILIES, *_WITH_VISION]))}."
        )
    is_k3 = model_type == "kimi_linear" and "attn_res_block_size" in raw  # its text model has no type of its own
    return import_module(f"{__package__}.{'kimi_k3' if is_k3 else FAMILIES[model_type]}").read(raw)
