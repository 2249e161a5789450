"""Dividing a device's memory between weights, activations and the cache."""

import logging
import os
from collections.abc import Sequence
from dataclasses import fields

import torch

from latentserve.cache.storage import CacheLayout
from latentserve.errors import ConfigError
from latentserve.ops.batch import SCRATCH_BYTES
from latentserve.options import EngineOptions
from latentserve.protocol.step import Capacity
from latentserve.runner.offload import staging_bytes

log = logging.getLogger(__name__)

GIB = 2**30
GPU_TOKEN_BUDGET, CPU_TOKEN_BUDGET = 8192, 512
CPU_CACHE_BYTES = 4 * GIB
SLOT_SHARE, SNAPSHOT_SHARE = 0.4, 0.25  # of the cache's memory, at most
_SEE_PLAN = "`latentserve plan MODEL --gpus N --gpu-memory GB` shows the layouts that fit."


class DoesNotFitError(ConfigError):
    """For lack of the device's memory."""


def usable_bytes(device: torch.device, utilization: float, ranks: int = 1) -> int:
    """What each of the device's ranks may still allocate. On a GPU, memory in use by anything else is not to be had."""
    if device.type != "cuda":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // ranks if hasattr(os, "sysconf") else 2**62
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min((free - GIB // 2) // ranks, int(total * utilization) // ranks - torch.cuda.memory_reserved(device))


def unmeasured_bytes(layout: CacheLayout, options: EngineOptions) -> int:
    """Beyond a step's measured peak: scratch for long contexts, the graphs' pool, and the allocator's fragments."""
    return 3 * SCRATCH_BYTES + (staging_bytes(layout) if options.kv_offloading_size else 0)


def check_weights_fit(weight_bytes: int, usable: int, device: torch.device) -> None:
    if weight_bytes > usable:
        remedy = "Raise gpu_memory_utilization, free the GPU" if device.type == "cuda" else "Use dtype='bfloat16'"
        raise DoesNotFitError(
            f"The model does not fit: its weights take {weight_bytes / GIB:.1f} GiB, and "
            f"{max(usable, 0) / GIB:.1f} GiB of {device.type} memory can be used. "
            f"{remedy}, choose a smaller or quantised model, or use more GPUs. {_SEE_PLAN}"
        )


def stated_bytes(options: EngineOptions, free: int) -> int | None:
    """The size that the options give the cache, if they do."""
    if (stated := options.kv_cache_memory_bytes) and stated > free:
        raise DoesNotFitError(
            f"kv_cache_memory_bytes is {stated / GIB:.1f} GiB, but only {max(free, 0) / GIB:.1f} GiB is free. Lower it."
        )
    return stated


def plan_capacity(layout: CacheLayout, cache_bytes: int, max_length: int, options: EngineOptions) -> Capacity:
    """Slots first, then snapshots; pages take the rest."""
    slots, snapshots = options.max_num_seqs, 0
    if layout.slot_bytes:
        slots = max(1, min(slots, int(cache_bytes * SLOT_SHARE) // layout.slot_bytes))
        if options.enable_prefix_caching:
            stated = options.snapshot_memory_gb
            snapshots = (
                int(max(cache_bytes, 0) * SNAPSHOT_SHARE if stated is None else stated * GIB) // layout.slot_bytes
            )
    room = cache_bytes - (slots + snapshots) * layout.slot_bytes
    if layout.page_bytes:
        pages = options.num_gpu_blocks_override or room // layout.page_bytes
    else:
        pages = options.num_gpu_blocks_override or slots * -(-max_length // layout.page_size)
    if pages < 1 or room < 0:
        raise DoesNotFitError(
            "The model does not fit: its weights and a step's activations leave no memory for the cache. "
            f"Raise {_size_option(options)}, or lower max_num_batched_tokens, max_num_seqs or snapshot_memory_gb. "
            + _SEE_PLAN
        )
    return Capacity(layout.page_size, pages, slots, snapshots, has_slot_state=layout.slot_bytes > 0)


def common_capacity(capacities: Sequence[Capacity]) -> Capacity:
    """What every rank has room for. One scheduler hands out the pages and slots of all its ranks."""
    least = {field.name: min(getattr(each, field.name) for each in capacities) for field in fields(Capacity)}
    if with_state := [each for each in capacities if each.has_slot_state]:  # a stage without it sets no limit
        least |= {"has_slot_state": True, "snapshots": min(each.snapshots for each in with_state)}
    return Capacity(**least)


def fit_length(max_length: int, capacity: Capacity, options: EngineOptions) -> int:
    """The longest sequence to accept: it must fit an empty cache, so that every accepted request can finish."""
    room = capacity.pages * capacity.page_size
    if room >= max_length:
        return max_length
    if options.max_model_len and not options.num_gpu_blocks_override:
        raise DoesNotFitError(
            f"max_model_len is {max_length}, but the cache has room for only {room} tokens. "
            f"Lower max_model_len, raise {_size_option(options)}, or use kv_cache_dtype='fp8'."
        )
    log.warning("The cache holds %d tokens, so that is the limit for a sequence instead of %d.", room, max_length)
    return room


def _size_option(options: EngineOptions) -> str:
    return "kv_cache_memory_bytes" if options.kv_cache_memory_bytes else "gpu_memory_utilization"
