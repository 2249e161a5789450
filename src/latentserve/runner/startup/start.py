"""From options to a runner that is ready: loaded, compiled, measured and captured."""

import logging
from dataclasses import astuple, dataclass
from functools import partial

import torch
from torch import Tensor

from latentserve.errors import ConfigError
from latentserve.layers.expert_pool import ExpertPool
from latentserve.models.assembly import META, assemble
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.parallel.layout import Layout
from latentserve.parallel.place import ALONE, Place
from latentserve.protocol.control import EngineInfo
from latentserve.protocol.step import Capacity
from latentserve.runner.offload import add_host_tier
from latentserve.runner.runner import Runner
from latentserve.runner.startup import expert_split, memory, warmup
from latentserve.runner.startup.device import choose_device, fill_while_compiling
from latentserve.runner.startup.footprint import working_bytes

log = logging.getLogger(__name__)


@dataclass
class Started:
    runner: Runner
    info: EngineInfo
    token_budget: int
    expert_counters: dict[str, Tensor]
    expert_pools: list[ExpertPool]


def choose_length(options: EngineOptions, trained: int) -> int:
    if options.max_model_len and options.max_model_len > trained:
        raise ConfigError(
            f"max_model_len is {options.max_model_len}, but the model's config allows {trained} tokens. "
            "Lower it: the model was not trained for more."
        )
    return options.max_model_len or trained


def start_runner(options: EngineOptions, place: Place = ALONE) -> Started:
    """With several ranks, all take the same steps here, collectives included."""
    startup = _Startup(options, place)
    try:
        return startup.run()
    except memory.DoesNotFitError as error:
        problem = str(error)
    except torch.OutOfMemoryError:
        problem = (
            "The model does not fit: the GPU ran out of memory while starting. Free the GPU, or lower "
            "gpu_memory_utilization, max_num_batched_tokens, max_num_seqs, kv_cache_memory_bytes or "
            "num_gpu_blocks_override."
        )
    advice = startup.advice
    del startup  # or the error's traceback would keep the weights
    raise ConfigError(problem + advice)


class _Startup:
    def __init__(self, options: EngineOptions, place: Place) -> None:
        self.options, self.place = options, place
        self.device, self.dtype, self.kernels = choose_device(options)
        self.source = source = ModelSource(options)
        self.max_length = choose_length(options, source.architecture.sizes.max_length)
        default_budget = memory.GPU_TOKEN_BUDGET if self.device.type == "cuda" else memory.CPU_TOKEN_BUDGET
        self.token_budget = options.max_num_batched_tokens or default_budget
        self.sketch = assemble(source, META, self.dtype, place)
        self.split, self.advice = self._split_experts()

    def run(self) -> Started:
        memory.check_weights_fit(self.sketch.weight_bytes - self.split.saved_bytes, self._usable(), self.device)
        expert_split.check_host_fits(self.split, self.options)
        self.model = assemble(self.source, self.device, self.dtype, self.place, self.split.pools)
        cache_bytes = self._load_on_gpu() if self.device.type == "cuda" else self._load_on_cpu()
        capacity = self._capacity(memory.stated_bytes(self.options, self._usable(utilization=1)) or cache_bytes)
        if self.options.kv_offloading_size:
            host_bytes = int(self.options.kv_offloading_size * memory.GIB) // self.options.ranks
            capacity = self._agree(add_host_tier(capacity, self.model.cache, host_bytes))
        runner = self._new_runner(capacity, memory.fit_length(self.max_length, capacity, self.options))
        if self.kernels and self.place.can_capture and not self.options.enforce_eager:
            excerpt = self.model.decoder.excerpt(self.distinct)
            runner.capture_graphs(runner.graph_shapes(self.token_budget), excerpt)
            runner.capture_piecewise_graphs(self.token_budget, excerpt)
        counters = self.model.builder.expert_counters
        for counter in counters.values():
            counter.zero_()
        for pool in self.model.pools:
            pool.forget()
        return Started(runner, self._describe(runner), self.token_budget, counters, self.model.pools)

    def _split_experts(self) -> tuple[expert_split.Split, str]:
        """Also what to add to an error if the model then does not fit."""
        if self.device.type != "cuda":
            return expert_split.Split(), ""
        options, sketch = self.options, self.sketch
        working = working_bytes(self.source, Layout.of(options), self.dtype)
        room = expert_split.weights_room(sketch, options, self._usable(), working, self.max_length)
        split, fitting = expert_split.choose_split(sketch, options, room), expert_split.fitting_split(sketch, room)
        if fitting is None or fitting.host_bytes <= split.host_bytes:
            return split, ""
        return split, (
            f" It would fit with some of its experts in host memory: set cpu_offload_gb={fitting.option:g} "
            f"(--cpu-offload-gb {fitting.option:g}), or auto."
        )

    def _load_on_cpu(self) -> int:
        """Returns the bytes that are left for the cache."""
        self.model.fill(self.options.seed)
        return min(memory.CPU_CACHE_BYTES, (self._usable() - self.model.weight_bytes) // 2)

    def _load_on_gpu(self) -> int:
        """A trial runner with one page compiles the kernels, and then shows what a step needs."""
        slots = self._capacity(self._usable(utilization=1)).slots
        trial = self._new_runner(Capacity(self.model.cache.page_size, 1, slots), self.max_length)
        warm_up = partial(warmup.warm_up, trial, warmup.every_variant(trial, self.token_budget))
        self.distinct = warmup.distinct_blocks(self.model.decoder, self.place)
        trial.decoder = self.model.decoder.excerpt(self.distinct)
        fill_while_compiling(partial(self.model.fill, self.options.seed), warm_up, self.kernels)
        trial.decoder = self.model.decoder
        self.place.gather(())  # some ranks load for much longer than an all-reduce's kernel would wait for them
        torch.cuda.empty_cache()  # or what lives on could settle in a large block that loading has freed
        measured = _working_bytes(trial, self.token_budget)
        del trial, warm_up
        return self._usable() - measured - memory.unmeasured_bytes(self.model.cache, self.options)

    def _usable(self, utilization: float | None = None) -> int:
        utilization = utilization or self.options.gpu_memory_utilization
        return memory.usable_bytes(self.device, utilization, self.place.ranks_on_device)

    def _capacity(self, cache_bytes: int) -> Capacity:
        return self._agree(memory.plan_capacity(self.model.cache, cache_bytes, self.max_length, self.options))

    def _agree(self, own: Capacity) -> Capacity:
        return memory.common_capacity([Capacity(*each) for each in self.place.gather(astuple(own))])

    def _new_runner(self, capacity: Capacity, length: int) -> Runner:
        model, vocab = self.model, self.source.architecture.sizes.vocab
        return Runner(
            model.decoder,
            model.cache,
            capacity,
            vocab=vocab,
            max_length=length,
            device=self.device,
            kernels=self.kernels,
            drafter=model.drafter,
        )

    def _describe(self, runner: Runner) -> EngineInfo:
        capacity = runner.capacity
        info = EngineInfo(
            folder=str(self.source.folder),
            model_type=self.source.raw.keys["model_type"],
            vocab_size=self.source.architecture.sizes.vocab,
            max_model_len=runner.max_length,
            cache_tokens=capacity.pages * capacity.page_size,
            cache_bytes_per_token=self.model.cache.page_bytes / capacity.page_size,
            weight_bytes=self.model.weight_bytes,
            device=self.device.type,
            dtype=str(self.dtype).removeprefix("torch."),
            page_size=capacity.page_size,
        )
        log.info(
            "%s in %s on %s: %.2f GiB of weights; a cache of %d tokens and %d snapshots for up to %d sequences.",
            *(info.model_type, info.dtype, self.device, info.weight_bytes / memory.GIB),
            *(info.cache_tokens, capacity.snapshots, capacity.slots),
        )
        for pool in self.split.pools:
            log.info(
                "%d layers keep %d of %d routed experts in host memory: %.2f GiB, with %.2f GiB of staging on the GPU.",
                *(len(pool.layers), pool.away, pool.shape.routed),
                *(pool.host_bytes / memory.GIB, pool.staging_bytes / memory.GIB),
            )
        return info


def _working_bytes(trial: Runner, token_budget: int) -> int:
    """What a runner needs beside weights and cache."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    warmup.warm_up(trial, warmup.heaviest(trial, token_budget))
    torch.cuda.synchronize()
    tables = trial.sampler.state.counts.nbytes + trial.page_table.nbytes
    return torch.cuda.max_memory_allocated() - before + tables
