"""From config.json to a family's architecture."""

from importlib import import_module
from pathlib import Path
from typing import Any

from latentserve.checkpoint.files import read_json
from latentserve.errors import ConfigError
from latentserve.models.decoder import Architecture
from latentserve.models.raw_config import RawConfig

# model_type -> the module of this package whose `read` turns such a config into an `Architecture`
FAMILIES = {
    "deepseek_v2": "deepseek",
    "deepseek_v3": "deepseek",
    "deepseek_v32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "glm4_moe_lite": "deepseek",
    "glm_moe_dsa": "deepseek_v32",
    "kimi_k2": "deepseek",
    "kimi_linear": "kimi_linear",
    "llama": "llama",
}


def read_config(folder: Path, overrides: dict[str, Any] | None) -> RawConfig:
    return RawConfig(read_json(folder / "config.json") | (overrides or {}))


def read_architecture(raw: RawConfig) -> Architecture:
    model_type = raw.keys.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ConfigError(
            f"The architecture {model_type!r} (model_type in config.json) is not supported. "
            f"Use a model of one of these types: {', '.join(sorted(FAMILIES))}."
        )
    return import_module(f"{__package__}.{FAMILIES[model_type]}").read(raw)
