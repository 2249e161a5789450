"""From options to a runner that is ready: loaded, compiled, measured and captured."""

import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from latentserve.cache.capacity import Capacity
from latentserve.cache.storage import CacheLayout
from latentserve.errors import ConfigError
from latentserve.messages import EngineInfo
from latentserve.models.source import ModelSource
from latentserve.ops.batch import SCRATCH_BYTES
from latentserve.options import EngineOptions
from latentserve.parallel.place import ALONE, Place
from latentserve.runner import memory, rehearsal
from latentserve.runner.footprint import footprint
from latentserve.runner.graphs import graph_shapes
from latentserve.runner.runner import Runner

log = logging.getLogger(__name__)

GPU_TOKEN_BUDGET, CPU_TOKEN_BUDGET = 8192, 512
# Beyond the measured peak: scratch for long contexts, the graphs' pool, and the allocator's fragments.
UNMEASURED_BYTES = 3 * SCRATCH_BYTES


@dataclass
class Started:
    runner: Runner
    info: EngineInfo
    token_budget: int
    expert_counters: dict[str, Tensor]


def choose_device(options: EngineOptions) -> tuple[torch.device, torch.dtype, bool]:
    """The device, the dtype, and whether kernels run. In float32 the references do, so that nothing is rounded."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("device='cuda', but PyTorch finds no GPU. Check the driver and that torch is a CUDA build.")
    if options.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu"), torch.bfloat16 if options.dtype == "bfloat16" else torch.float32, False
    device = torch.device("cuda", torch.cuda.current_device())
    if options.dtype not in ("auto", "bfloat16"):
        return device, torch.float32, False
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0) or not find_spec("triton"):
        raise ConfigError(
            f"The kernels need Triton (Linux) and an NVIDIA GPU of compute capability 8.0 or more, which "
            f"{torch.cuda.get_device_name(device)} here does not offer. Use dtype='float32' or device='cpu'."
        )
    return device, torch.bfloat16, True


def choose_length(options: EngineOptions, trained: int) -> int:
    if options.max_model_len and options.max_model_len > trained:
        raise ConfigError(
            f"max_model_len is {options.max_model_len}, but the model's config allows {trained} tokens. "
            "Lower it, or raise the config's limit with hf_overrides."
        )
    return options.max_model_len or trained


def start_runner(options: EngineOptions, place: Place = ALONE) -> Started:
    """With several ranks, all take the same steps here, collectives included."""
    try:
        return _start(options, place, *choose_device(options))
    except torch.OutOfMemoryError:
        raise ConfigError(
            "The model does not fit: the GPU ran out of memory while starting. Free the GPU, or lower "
            "gpu_memory_utilization, max_num_batched_tokens, max_num_seqs or num_gpu_blocks_override."
        ) from None


def _start(options: EngineOptions, place: Place, device: torch.device, dtype: torch.dtype, kernels: bool) -> Started:
    source = ModelSource(options)
    sizes = source.architecture.sizes
    max_length = choose_length(options, sizes.max_length)
    token_budget = options.max_num_batched_tokens or (GPU_TOKEN_BUDGET if device.type == "cuda" else CPU_TOKEN_BUDGET)

    def usable_bytes(utilization: float = options.gpu_memory_utilization) -> int:
        return memory.usable_bytes(device, utilization, place.ranks_on_device)

    weight_bytes = footprint(source, place, dtype).weight_bytes
    memory.check_weights_fit(weight_bytes, usable_bytes(), device)
    decoder, builder = source.build(device, dtype, place)
    layout = CacheLayout(tuple(builder.storages), source.architecture.page_size, options.max_drafts)

    def agree_on_capacity(cache_bytes: int) -> Capacity:
        own = memory.plan_capacity(layout, cache_bytes, max_length, options)
        return memory.common_capacity([Capacity(*each) for each in place.gather(astuple(own))])

    def new_runner(capacity: Capacity, length: int) -> Runner:
        return Runner(decoder, layout, capacity, vocab=sizes.vocab, max_length=length, device=device, kernels=kernels)

    if device.type == "cuda":
        slots = agree_on_capacity(usable_bytes(1)).slots
        trial = new_runner(Capacity(layout.page_size, 1, slots), max_length)
        _fill_while_compiling(lambda: builder.loader.fill(options.seed), trial, token_budget)
        working_bytes = _working_bytes(trial, token_budget)
        del trial
        cache_bytes = usable_bytes() - working_bytes
    else:
        builder.loader.fill(options.seed)
        cache_bytes = min(memory.CPU_CACHE_BYTES, (usable_bytes() - weight_bytes) // 2)

    capacity = agree_on_capacity(cache_bytes)
    runner = new_runner(capacity, memory.fit_length(max_length, capacity, options))
    if kernels and place.can_capture and not options.enforce_eager:
        runner.capture_graphs(graph_shapes(min(capacity.slots, token_budget), capacity.slots))
    if place.experts:
        place.experts.fixed_sizes = False  # the graphs keep theirs
    for counter in builder.expert_counters.values():
        counter.zero_()
    info = EngineInfo(
        folder=str(source.folder),
        model_type=source.raw.keys["model_type"],
        vocab_size=sizes.vocab,
        max_model_len=runner.max_length,
        cache_tokens=capacity.pages * capacity.page_size,
        cache_bytes_per_token=layout.page_bytes / layout.page_size,
        weight_bytes=weight_bytes,
        device=device.type,
        dtype=str(dtype).removeprefix("torch."),
    )
    log.info(
        "%s in %s on %s: %.2f GiB of weights; a cache of %d tokens and %d snapshots for up to %d sequences.",
        *(info.model_type, info.dtype, device, weight_bytes / memory.GIB),
        *(info.cache_tokens, capacity.snapshots, capacity.slots),
    )
    return Started(runner, info, token_budget, builder.expert_counters)


def _fill_while_compiling(fill: Callable[[], None], trial: Runner, token_budget: int) -> None:
    if not trial.kernels:
        return fill()
    from latentserve.ops.kernels.launch import compiling

    with compiling() as launches:
        with launches.diverted():
            rehearsal.rehearse(trial, rehearsal.every_variant(trial, token_budget))
        return fill()


def _working_bytes(trial: Runner, token_budget: int) -> int:
    """What a runner needs beside weights and cache."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    rehearsal.rehearse(trial, rehearsal.heaviest(trial, token_budget))
    torch.cuda.synchronize()
    tables = trial.sampler.state.counts.nbytes + trial.page_table.nbytes
    return torch.cuda.max_memory_allocated() - before + tables + UNMEASURED_BYTES
