"""From config.json to a family's architecture."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from latentserve.checkpoint.files import read_json
from latentserve.errors import ConfigError
from latentserve.models import deepseek, llama
from latentserve.models.decoder import Architecture
from latentserve.models.raw_config import RawConfig

FAMILIES: dict[str, Callable[[RawConfig], Architecture]] = {
    "deepseek_v2": deepseek.read,
    "deepseek_v3": deepseek.read,
    "glm4_moe_lite": deepseek.read,
    "kimi_k2": deepseek.read,
    "llama": llama.read,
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
    return FAMILIES[model_type](raw)
