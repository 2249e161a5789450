"""What start-up would find on GPUs of a given size, calculated from a model's config."""

import math
from dataclasses import dataclass

import torch

from latentserve.errors import ConfigError
from latentserve.models.assembly import Assembly
from latentserve.models.source import ModelSource
from latentserve.parallel.layout import Layout
from latentserve.runner.startup import memory
from latentserve.runner.startup.footprint import sketch_stages
from latentserve.runner.startup.start import GPU_TOKEN_BUDGET, choose_length

# Start-up measures a step's peak. These stand in for that measurement.
_HIDDEN_COPIES = 16  # of each token's hidden state, most of them the outputs of its experts
_EXCHANGE_COPIES = 3  # of every replica's tokens: as they arrive, as results, and as they return
_LOGIT_COPIES = 4  # of each sequence's logits, in the sampler's stages
_RUNTIME_BYTES = 3 * memory.GIB // 2  # CUDA's context and NCCL's buffers, and the margin that start-up leaves free


@dataclass(frozen=True)
class Forecast:
    weight_bytes: int  # on the fullest rank
    cache_tokens: int  # of each replica, and so of each of its ranks; 0 if the model does not fit
    exchanged_bytes: int  # sent by all ranks together, for each generated token


def forecast(source: ModelSource, layout: Layout, gpu_bytes: int, dtype: torch.dtype) -> Forecast:
    """Raises a `ConfigError` if the layout does not divide the model."""
    stages = sketch_stages(source, layout, dtype)
    tokens = _cache_tokens(source, layout, stages, gpu_bytes, dtype)
    return Forecast(max(stage.weight_bytes for stage in stages), tokens, _exchanged(source, layout, stages, dtype))


def _cache_tokens(
    source: ModelSource, layout: Layout, stages: list[Assembly], gpu_bytes: int, dtype: torch.dtype
) -> int:
    options, sizes = source.options, source.architecture.sizes
    max_length = choose_length(options, sizes.max_length)
    working = working_bytes(source, layout, dtype) + memory.unmeasured_bytes(stages[0].cache, options)
    share = 1 if options.kv_cache_memory_bytes else options.gpu_memory_utilization
    room = min(int(gpu_bytes * share), gpu_bytes - _RUNTIME_BYTES) - working
    each = []
    try:
        for stage in stages:
            free = room - stage.weight_bytes
            each.append(
                memory.plan_capacity(stage.cache, memory.stated_bytes(options, free) or free, max_length, options)
            )
    except ConfigError:
        return 0
    capacity = memory.common_capacity(each)
    tokens = capacity.pages * capacity.page_size
    return tokens if tokens >= (options.max_model_len or 0) else 0


def working_bytes(source: ModelSource, layout: Layout, dtype: torch.dtype) -> int:
    """The peak of the layers or of the sampler, and the sampler's token counts, which are as large as the logits."""
    options, sizes = source.options, source.architecture.sizes
    hidden = (options.max_num_batched_tokens or GPU_TOKEN_BUDGET) * sizes.hidden * dtype.itemsize
    logits = options.max_num_seqs * sizes.vocab * 4
    copies = _HIDDEN_COPIES + _EXCHANGE_COPIES * layout.data * layout.exchanges_tokens
    return max(copies * hidden, _LOGIT_COPIES * logits) + logits


def _exchanged(source: ModelSource, layout: Layout, stages: list[Assembly], dtype: torch.dtype) -> int:
    """In a graph, and with ring algorithms: an all-reduce among n ranks sends its data 2 (n - 1) times."""
    sizes, others = source.architecture.sizes, layout.tensor - 1
    row = sizes.hidden * dtype.itemsize
    within_stages = (2 * sizes.layers + 1) * 2 * others * row + others * sizes.vocab * 4
    starts = [stage.builder.stage.layers(sizes.layers).start for stage in stages[1:]]
    between_stages = layout.tensor * sum(_stream_bytes(source, dtype, start) for start in starts)
    relays = map(source.architecture.relay, starts)
    between_stages += layout.tensor * sum(relay.token_bytes for relay in relays if relay)
    to_experts = sum(len(stage.builder.moe_layers) for stage in stages) * layout.tensor * (layout.data - 1) * 2 * row
    return within_stages + between_stages + to_experts * layout.exchanges_tokens


def _stream_bytes(source: ModelSource, dtype: torch.dtype, layer: int) -> int:
    shape, stream_dtype = source.architecture.stream(dtype, layer)
    return math.prod(shape) * stream_dtype.itemsize
