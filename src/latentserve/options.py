"""The options of `LLM` and of the commands."""

from dataclasses import dataclass, field, fields
from types import UnionType
from typing import Any, get_args, get_origin

from latentserve.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CHOICES: dict[str, tuple[str | None, ...]] = {
    "load_format": ("auto", "safetensors", "dummy"),
    "device": ("auto", "cuda", "cpu"),
    "dtype": ("auto", "bfloat16", "float32", "float"),
    "quantization": (None, "fp8"),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e4m3", "int8"),
}
_MINIMA = {
    "max_model_len": 2,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 1,
    "num_gpu_blocks_override": 1,
    "snapshot_memory_gb": 0,
    "max_logprobs": 0,
    "seed": 0,
}


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class EngineOptions:
    """Names are vLLM's. Every field but `model` is also a flag."""

    model: str = _option(DEFAULT_MODEL, "a Hugging Face name or a folder")
    revision: str | None = _option(None, "a branch, tag or commit of the Hugging Face repository")
    download_dir: str | None = _option(None, "where downloads are kept (default: the Hugging Face cache)")
    load_format: str = _option("auto", "auto, safetensors, or dummy for random weights from config.json alone")
    hf_overrides: dict[str, Any] | None = _option(None, "keys that replace those of config.json, as JSON")
    skip_tokenizer_init: bool = _option(False, "load no tokenizer: prompts and outputs are token ids")
    device: str = _option("auto", "auto, cuda or cpu")
    dtype: str = _option("auto", "auto (bfloat16 on a GPU, float32 on a CPU), bfloat16 or float32")
    quantization: str | None = _option(None, "fp8 quantises an unquantised checkpoint while it loads")
    kv_cache_dtype: str = _option("auto", "auto (the model's dtype), fp8 or int8")
    max_model_len: int | None = _option(None, "the most tokens in a sequence (default: the model's, or what fits)")
    max_num_seqs: int = _option(256, "the most sequences that run at once")
    max_num_batched_tokens: int | None = _option(None, "the most tokens in a step (default: 8192, or 512 on a CPU)")
    gpu_memory_utilization: float = _option(0.9, "the share of the GPU's memory to use")
    num_gpu_blocks_override: int | None = _option(None, "the number of cache pages, instead of what memory allows")
    enable_prefix_caching: bool = _option(True, "reuse the cache of earlier prompts that began alike")
    snapshot_memory_gb: float | None = _option(None, "GiB for prefix snapshots (default: a quarter of the cache)")
    enforce_eager: bool = _option(False, "capture no CUDA graphs")
    async_scheduling: bool | None = _option(None, "launch a step before the last is read (default: on a GPU)")
    enable_expert_metrics: bool = _option(False, "count the tokens that each expert receives")
    max_logprobs: int = _option(20, "the most log-probabilities that a request may ask for at each token")
    seed: int = _option(0, "seeds dummy weights, and requests that have no seed of their own")

    def __post_init__(self) -> None:
        for option in fields(self):
            _check_type(option.name, option.type, getattr(self, option.name))
        if self.dtype in ("float16", "half"):
            raise ConfigError("dtype float16 is not supported: these models overflow it. Use bfloat16.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                allowed = ", ".join(choice for choice in choices if choice)
                raise ConfigError(f"{name}={value!r} is not supported. Use one of: {allowed}.")
        for name, least in _MINIMA.items():
            if (value := getattr(self, name)) is not None and not least <= value < 2**63:
                raise ConfigError(f"{name}={value} is out of range. Use a value of at least {least}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError(f"gpu_memory_utilization={self.gpu_memory_utilization} must be above 0 and at most 1.")


def _check_type(name: str, annotation: Any, value: object) -> None:
    members = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    kinds = [get_origin(member) or member for member in members]
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        raise ConfigError(f"{name}={value!r} has the wrong type. Give a value of type {kinds[0].__name__}.")
