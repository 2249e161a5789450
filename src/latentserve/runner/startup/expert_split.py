"""How many of a rank's routed experts go to host memory, and whether the host has room for them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from latentserve.errors import ConfigError
from latentserve.layers.expert_pool import ExpertShape, PoolPlan
from latentserve.models.assembly import Assembly
from latentserve.ops.runtime.host_memory import host_memory
from latentserve.options import EngineOptions
from latentserve.runner.startup.memory import GIB, SLOT_SHARE, SNAPSHOT_SHARE, unmeasured_bytes

# Unless the options say how large, `auto` leaves the cache room for a sequence this long, and at least these bytes.
AUTO_CACHE_TOKENS, AUTO_CACHE_BYTES = 65536, 2 * GIB
_WORKING_MARGIN = 2  # on the estimate of a step's activations. What they do not need goes to the cache.
_HOST_MARGIN = 3 * GIB  # for a rank's readers, its compilers, and the driver's tables of what is pinned


@dataclass(frozen=True)
class Split:
    pools: tuple[PoolPlan, ...] = ()

    @property
    def host_bytes(self) -> int:
        return sum(pool.host_bytes for pool in self.pools)

    @property
    def saved_bytes(self) -> int:
        """Of the card's memory."""
        return self.host_bytes - sum(pool.staging_bytes for pool in self.pools)

    @property
    def option(self) -> float:
        """A value of `cpu_offload_gb` that gives at least this split."""
        return math.ceil(10 * self.host_bytes / GIB) / 10


def _splits(sketch: Assembly) -> Iterator[Split]:
    """With one expert of each layer in host memory, then with two, and so on."""
    alike: dict[ExpertShape, list[str]] = defaultdict(list)
    for prefix, experts in sketch.experts.items():
        alike[ExpertShape.of(experts)].append(prefix)
    # A pool's staging is as large as what two of its layers give up.
    gainful = {shape: layers for shape, layers in alike.items() if len(layers) > 2} or alike
    for away in range(1, 1 + max((shape.routed for shape in gainful), default=0)):
        yield Split(tuple(PoolPlan(shape, layers, min(away, shape.routed)) for shape, layers in gainful.items()))


def fitting_split(sketch: Assembly, room: int) -> Split | None:
    """The least that brings the weights on the card down to `room`, if any does."""
    return next((each for each in (Split(), *_splits(sketch)) if sketch.weight_bytes - each.saved_bytes <= room), None)


def choose_split(sketch: Assembly, options: EngineOptions, room: int) -> Split:
    """What `cpu_offload_gb` asks for. `room` is what `auto` may fill with weights."""
    if not options.cpu_offload_gb or not (splits := list(_splits(sketch))):
        return Split()
    if isinstance(options.cpu_offload_gb, str):
        return fitting_split(sketch, room) or splits[-1]
    return next((each for each in reversed(splits) if each.host_bytes <= options.cpu_offload_gb * GIB), splits[0])


def weights_room(sketch: Assembly, options: EngineOptions, usable: int, working: int, max_length: int) -> int:
    """What is left of a card's usable memory after a step's estimated `working` bytes, and a cache of useful size."""
    layout = sketch.cache
    pages = options.num_gpu_blocks_override
    pages = pages or -(-(options.max_model_len or min(max_length, AUTO_CACHE_TOKENS)) // layout.page_size)
    share = 1 - SLOT_SHARE - SNAPSHOT_SHARE if layout.slot_bytes else 1
    cache = max(int(pages * layout.page_bytes / share + (options.snapshot_memory_gb or 0) * GIB), AUTO_CACHE_BYTES)
    others = _WORKING_MARGIN * working + unmeasured_bytes(layout, options)
    return usable - others - (options.kv_cache_memory_bytes or cache)


def check_host_fits(split: Split, options: EngineOptions) -> None:
    """Pinning more than there is would get the process killed. The machine's other ranks are taken to need as much."""
    ranks = options.ranks // options.nnodes
    prefixes = int((options.kv_offloading_size or 0) * GIB) // options.nnodes
    needed, available = ranks * (split.host_bytes + _HOST_MARGIN) + prefixes, host_memory(ranks)
    if split.pools and needed > available:
        raise ConfigError(
            f"The host has too little memory: cpu_offload_gb puts {split.host_bytes / GIB:.1f} GiB of experts there"
            f"{f' for each of {ranks} ranks' if ranks > 1 else ''}, so the engine needs {needed / GIB:.1f} GiB, and "
            f"{max(available, 0) / GIB:.1f} GiB is available. Free some, raise the container's limit, or make room on "
            "the GPU for more experts: lower max_model_len or max_num_batched_tokens, or use more GPUs."
        )
