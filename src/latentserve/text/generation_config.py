"""What a checkpoint says about generating: where to stop, and how to sample."""

import math
from pathlib import Path
from typing import Any

from latentserve.errors import ConfigError, RequestError
from latentserve.sampling_params import SamplingParams
from latentserve.text.tokenizer.vocabulary import Tokenizer, read_optional_json

# By key of generation_config.json: the sampling parameter and its type.
_DEFAULTS: dict[str, tuple[str, type]] = {
    "temperature": ("temperature", float),
    "top_p": ("top_p", float),
    "top_k": ("top_k", int),
    "min_p": ("min_p", float),
    "repetition_penalty": ("repetition_penalty", float),
    "presence_penalty": ("presence_penalty", float),
    "frequency_penalty": ("frequency_penalty", float),
    "max_new_tokens": ("max_tokens", int),
}


def read_model_config(folder: Path, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    return read_optional_json(folder / "config.json") | (overrides or {})


def stop_ids(
    folder: Path, tokenizer: Tokenizer | None = None, overrides: dict[str, Any] | None = None
) -> tuple[int, ...]:
    """The union of all sources, which disagree: Kimi K2 names its end of turn in generation_config.json alone."""
    config = read_model_config(folder, overrides)
    sources = [
        ("config.json", config),
        ("config.json", config.get("text_config") or {}),
        ("generation_config.json", read_optional_json(folder / "generation_config.json")),
    ]
    ids = set() if tokenizer is None or tokenizer.eos_id is None else {tokenizer.eos_id}
    for name, source in sources:
        value = source.get("eos_token_id")
        listed = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in listed):
            raise ConfigError(f"'eos_token_id' in {folder / name} is {value!r}. Make it an integer or a list of them.")
        ids.update(token for token in listed if token >= 0)
    return tuple(sorted(ids))


def _sampling_values(config: dict[str, Any], source: str) -> dict[str, Any]:
    """From the keys of generation_config.json to the names of `SamplingParams`."""
    defaults = {}
    for key, (name, kind) in _DEFAULTS.items():
        if (value := config.get(key)) is None:
            continue
        if type(value) not in (int, kind) or not -math.inf < value < math.inf:
            wanted = "an integer" if kind is int else "a number"
            raise ConfigError(f"'{key}' in {source} is {value!r}. Make it {wanted}.")
        defaults[name] = kind(value)
    return defaults


def sampling_defaults(folder: Path, use_file: bool = True, override: Any = None) -> dict[str, Any]:
    """The checkpoint's sampling defaults, with `override_generation_config` on top."""
    override = override or {}
    if not isinstance(override, dict) or override.keys() - _DEFAULTS.keys():
        raise ConfigError(f"override_generation_config must be an object with keys among {', '.join(_DEFAULTS)}.")
    path = folder / "generation_config.json"
    defaults = _sampling_values(read_optional_json(path), str(path)) if use_file else {}
    defaults |= _sampling_values(override, "override_generation_config")
    try:
        SamplingParams(**defaults)
    except RequestError as error:  # or every request would be blamed for it
        if ("max_new_tokens" if error.param == "max_tokens" else error.param) in override:
            raise ConfigError(f"In override_generation_config, {error}") from None
        raise ConfigError(f"In generation_config.json, {error} Correct it, or set generation_config to vllm.") from None
    return defaults
