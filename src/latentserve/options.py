"""The options of `LLM` and of the commands."""

from dataclasses import dataclass, field, fields
from types import UnionType
from typing import Any, get_args, get_origin

from latentserve.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FOUR_BIT_METHODS = ("modelopt", "modelopt_fp4", "awq", "awq_marlin", "gptq", "gptq_marlin", "auto-round")
_CHOICES: dict[str, tuple[str | None, ...]] = {
    "load_format": ("auto", "safetensors", "dummy"),
    "device": ("auto", "cuda", "cpu"),
    "dtype": ("auto", "bfloat16", "float32", "float"),
    "quantization": (None, "fp8", "compressed-tensors", *_FOUR_BIT_METHODS),
    "kv_cache_dtype": ("auto", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla", "int8"),
    "scheduling_policy": ("fcfs", "priority"),
}
_MINIMA = {
    "max_model_len": 2,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 1,
    "long_prefill_token_threshold": 0,
    "num_gpu_blocks_override": 1,
    "kv_cache_memory_bytes": 1,
    "snapshot_memory_gb": 0,
    "max_logprobs": 0,
    "seed": 0,
    "kv_offloading_size": 0,
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "nnodes": 1,
    "node_rank": 0,
    "master_port": 1,
}
MOST_DRAFTS = 15  # with the token before them, the longest span that takes the decode kernels
_METHODS = ("mtp", "dspark", "ngram", "draft_model")
_DSPARK_BLOCK = 5  # of every published checkpoint
_MTP_ALIASES = ("deepseek_mtp", "glm4_moe_mtp", "glm4_moe_lite_mtp")  # vLLM's older names


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Speculation:
    """The keys of `speculative_config`. All but `back_off` are vLLM's."""

    method: str
    num_speculative_tokens: int = 1
    model: str | None = None
    revision: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 8
    disable_by_batch_size: int | None = None
    back_off: bool = True  # draft fewer tokens for a sequence that rejects them

    @classmethod
    def read(cls, config: dict[str, Any]) -> "Speculation":
        keys = {key: value for key, value in config.items() if value is not None}
        types = {each.name: each.type for each in fields(cls)}
        for key, value in keys.items():
            if key not in types:
                raise ConfigError(f"speculative_config has no key {key!r}. Its keys are {', '.join(types)}.")
            _check_type(f"speculative_config.{key}", types[key], value)
            if type(value) is int and value < 1:
                raise ConfigError(f"speculative_config.{key}={value} is out of range. Use a value of at least 1.")
        if keys.get("model") == "ngram":
            keys.setdefault("method", keys.pop("model"))
        keys.setdefault("method", "draft_model" if "model" in keys else None)
        if keys["method"] in _MTP_ALIASES:
            keys["method"] = "mtp"
        if keys["method"] == "dspark":
            keys.setdefault("num_speculative_tokens", _DSPARK_BLOCK)
        keys.setdefault("prompt_lookup_min", min(cls.prompt_lookup_min, keys.get("prompt_lookup_max", 2**63)))
        keys.setdefault("prompt_lookup_max", max(cls.prompt_lookup_max, keys["prompt_lookup_min"]))
        return cls(**keys)

    @property
    def in_checkpoint(self) -> bool:
        """Whether the drafter comes with the model, and shares its embedding and head."""
        return self.method in ("mtp", "dspark")

    def __post_init__(self) -> None:
        if self.method not in _METHODS:
            problem = f"method={self.method!r} is not supported. Use one of: {', '.join(_METHODS)}"
        elif self.num_speculative_tokens > MOST_DRAFTS:
            problem = f"num_speculative_tokens={self.num_speculative_tokens} is too many. Use at most {MOST_DRAFTS}"
        elif self.method == "draft_model" and self.model is None:
            problem = "model is missing. Name the draft model, or use the method mtp or ngram"
        elif self.method == "dspark" and self.model:
            problem = (
                "model names a DSpark drafter in a repository of its own, which is not supported. Leave it out for "
                "DeepSeek V4-Flash-0731 and V4.1, which hold theirs, and use the method mtp or ngram for other models"
            )
        elif self.method != "draft_model" and (self.model or self.revision):
            problem = f"model and revision belong to the method draft_model. Leave them out for {self.method}"
        elif self.prompt_lookup_min > self.prompt_lookup_max:
            problem = "prompt_lookup_min is above prompt_lookup_max. Lower it"
        else:
            return
        raise ConfigError(f"speculative_config.{problem}.")


@dataclass(frozen=True)
class EngineOptions:
    """Names are vLLM's. Every field but `model` is also a flag."""

    model: str = _option(DEFAULT_MODEL, "a Hugging Face name or a folder")
    revision: str | None = _option(None, "a branch, tag or commit of the Hugging Face repository")
    tokenizer: str | None = _option(None, "a name or a folder for the tokenizer and chat template (default: the model)")
    tokenizer_revision: str | None = _option(
        None, "the tokenizer's revision (default: the model's, if it is the model's)"
    )
    download_dir: str | None = _option(None, "where downloads are kept (default: the Hugging Face cache)")
    load_format: str = _option("auto", "auto, safetensors, or dummy for random weights from config.json alone")
    hf_overrides: dict[str, Any] | None = _option(None, "keys that replace those of config.json, as JSON")
    skip_tokenizer_init: bool = _option(False, "load no tokenizer: prompts and outputs are token ids")
    device: str = _option("auto", "auto, cuda or cpu")
    dtype: str = _option("auto", "auto (bfloat16 on a GPU, float32 on a CPU), bfloat16 or float32")
    quantization: str | None = _option(None, "fp8 quantises an unquantised checkpoint while it loads")
    kv_cache_dtype: str = _option("auto", "auto (the model's dtype), bfloat16, fp8 or int8")
    max_model_len: int | None = _option(None, "the most tokens in a sequence (default: the model's, or what fits)")
    max_num_seqs: int = _option(256, "the most sequences that run at once")
    max_num_batched_tokens: int | None = _option(None, "the most tokens in a step (default: 8192, or 512 on a CPU)")
    long_prefill_token_threshold: int | None = _option(
        None, "the most tokens of a prompt in a step while others decode (default: 3072, or half a step; 0: no limit)"
    )
    scheduling_policy: str = _option("fcfs", "fcfs, or priority to serve requests with a lower priority value first")
    gpu_memory_utilization: float = _option(0.92, "the share of the GPU's memory to use")
    kv_cache_memory_bytes: int | None = _option(None, "the cache's size on each GPU, instead of what that share leaves")
    num_gpu_blocks_override: int | None = _option(None, "the number of cache pages, instead of what memory allows")
    enable_prefix_caching: bool = _option(True, "reuse the cache of earlier prompts that began alike")
    snapshot_memory_gb: float | None = _option(None, "GiB for prefix snapshots (default: a quarter of the cache)")
    kv_offloading_size: float | None = _option(None, "GiB of host memory for prefixes that leave the GPU's cache")
    cpu_offload_gb: float | str = _option(0, "GiB of routed experts that each GPU keeps in host memory, or auto")
    speculative_config: dict[str, Any] | None = _option(None, "speculative decoding, as JSON: method and other keys")
    tensor_parallel_size: int = _option(1, "ranks that split each layer")
    pipeline_parallel_size: int = _option(1, "stages that each hold some of the layers")
    data_parallel_size: int = _option(1, "groups of ranks that each attend for their own requests")
    enable_expert_parallel: bool = _option(False, "give each rank whole experts")
    disable_custom_all_reduce: bool = _option(False, "leave even small all-reduces to NCCL")
    nnodes: int = _option(1, "machines that share the ranks")
    node_rank: int = _option(0, "which of those machines this is; 0 takes the requests")
    master_addr: str = _option("127.0.0.1", "the address of machine 0")
    master_port: int = _option(29501, "the port on which machine 0 meets the others")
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
        offload = self.cpu_offload_gb
        if not (offload == "auto" if isinstance(offload, str) else 0 <= offload < 2**63):
            raise ConfigError(f"cpu_offload_gb={offload!r} is not supported. Give GiB, at least 0, or 'auto'.")
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise ConfigError("kv_offloading_size extends the prefix cache, which is off. Set enable_prefix_caching.")
        if self.speculative_config is not None:
            Speculation.read(self.speculative_config)

    @property
    def speculation(self) -> Speculation | None:
        return None if self.speculative_config is None else Speculation.read(self.speculative_config)

    @property
    def max_drafts(self) -> int:
        return self.speculation.num_speculative_tokens if self.speculation else 0

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size


def _check_type(name: str, annotation: Any, value: object) -> None:
    members = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    kinds = [get_origin(member) or member for member in members]
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        raise ConfigError(f"{name}={value!r} has the wrong type. Give a value of type {kinds[0].__name__}.")
