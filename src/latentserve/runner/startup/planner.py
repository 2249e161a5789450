"""What start-up would find on GPUs of a given size, calculated from a model's config."""

from dataclasses import dataclass

import torch

from latentserve.errors import ConfigError
from latentserve.layers.engram import Engram
from latentserve.layers.moe import MoE
from latentserve.models.assembly import Assembly
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.runner.startup import expert_split, memory
from latentserve.runner.startup.footprint import sketch_stages, stream_bytes, working_bytes
from latentserve.runner.startup.start import choose_length

_RUNTIME_BYTES = 3 * memory.GIB // 2  # CUDA's context and NCCL's buffers, and the margin that start-up leaves free


@dataclass(frozen=True)
class Forecast:
    weight_bytes: int  # on the fullest rank's GPU, with any staging
    cache_tokens: int  # of each replica, and so of each of its ranks; 0 if the model does not fit
    exchanged_bytes: int  # sent by all ranks together, for each generated token
    host_bytes: int  # of experts in host memory, for the rank that has most
    missed_bytes: float  # that a token waits for under even routing. Shards fetch side by side, and stages in turn.
    fitting_offload: float | None  # the `cpu_offload_gb` that `auto` would choose, if any makes room


def forecast(source: ModelSource, layout: Layout, gpu_bytes: int, dtype: torch.dtype) -> Forecast:
    """Raises a `ConfigError` if the layout does not divide the model."""
    options, stages = source.options, sketch_stages(source, layout, dtype)
    max_length, working = (
        choose_length(options, source.architecture.sizes.max_length),
        working_bytes(source, layout, dtype),
    )
    share = 1 if options.kv_cache_memory_bytes else options.gpu_memory_utilization
    usable = min(int(gpu_bytes * share), gpu_bytes - _RUNTIME_BYTES)
    rooms = [(stage, expert_split.weights_room(stage, options, usable, working, max_length)) for stage in stages]
    splits = [expert_split.choose_split(stage, options, room) for stage, room in rooms]
    fitting = [split.option for stage, room in rooms if (split := expert_split.fitting_split(stage, room))]
    weights = [stage.weight_bytes - split.saved_bytes for stage, split in zip(stages, splits, strict=True)]
    free = [usable - working - memory.unmeasured_bytes(stages[0].cache, options) - each for each in weights]
    return Forecast(
        weight_bytes=max(weights),
        cache_tokens=_cache_tokens(options, stages, free, max_length),
        exchanged_bytes=_exchanged(source, layout, stages, dtype),
        host_bytes=max(split.host_bytes for split in splits),
        missed_bytes=sum(map(_missed_bytes, stages, splits)),
        fitting_offload=max(fitting) if len(fitting) == len(stages) else None,
    )


def _cache_tokens(options: EngineOptions, stages: list[Assembly], free: list[int], max_length: int) -> int:
    try:
        capacities = [
            memory.plan_capacity(stage.cache, memory.stated_bytes(options, each) or each, max_length, options)
            for stage, each in zip(stages, free, strict=True)
        ]
    except ConfigError:
        return 0
    capacity = memory.common_capacity(capacities)
    tokens = capacity.pages * capacity.page_size
    return tokens if tokens >= (options.max_model_len or 0) else 0


def _missed_bytes(stage: Assembly, split: expert_split.Split) -> float:
    configs = (block.config for block in stage.decoder.blocks if isinstance(block, MoE))
    return split.host_bytes * max((config.routing.top_k / config.routed for config in configs), default=0)


def _exchanged(source: ModelSource, layout: Layout, stages: list[Assembly], dtype: torch.dtype) -> int:
    """In a graph, and with ring algorithms: an all-reduce among n ranks sends its data 2 (n - 1) times."""
    sizes, others = source.architecture.sizes, layout.tensor - 1
    row = sizes.hidden * dtype.itemsize
    within_stages = (2 * sizes.layers + 1) * 2 * others * row + others * sizes.vocab * 4
    lookups = (block for stage in stages for block in stage.decoder.blocks if isinstance(block, Engram))
    within_stages += sum(2 * (block.group.size - 1) * block.keys_and_value.rows * dtype.itemsize for block in lookups)
    starts = [stage.builder.stage.layers(sizes.layers).start for stage in stages[1:]]
    between_stages = layout.tensor * sum(stream_bytes(source, dtype, start) for start in starts)
    relays = map(source.architecture.relay, starts)
    between_stages += layout.tensor * sum(relay.token_bytes for relay in relays if relay)
    moes = [block for stage in stages for block in stage.decoder.blocks if isinstance(block, MoE)]
    within_stages += 2 * others * dtype.itemsize * sum(moe.latent.down.rows for moe in moes if moe.latent)
    expert_rows = sum(moe.experts.gate_up.columns * dtype.itemsize for moe in moes)
    to_experts = layout.tensor * (layout.data - 1) * 2 * expert_rows
    return within_stages + between_stages + to_experts * layout.exchanges_tokens
