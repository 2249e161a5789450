"""The options of `LLM` and of the commands."""

from dataclasses import dataclass, field
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
