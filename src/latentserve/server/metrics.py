"""Prometheus metrics under vLLM's names, and the throughput line of the log."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from latentserve.frontend.client import Observer
from latentserve.frontend.generation import Choice, Generation
from latentserve.options import EngineOptions
from latentserve.protocol.control import EngineInfo, EngineStats

logger = logging.getLogger("latentserve")

_LABELS = ("model_name", "engine")
# vLLM's bounds, so that queries which name one still match, and finer ones below them.
_FINE_SECONDS = (0.001, 0.0025, 0.005)
_STALL_SECONDS = (1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TOKEN_SECONDS = (*_FINE_SECONDS, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, *_STALL_SECONDS)
_FIRST_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, *_STALL_SECONDS, 160, 640, 2560)
_LONG_SECONDS = (10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_REQUEST_SECONDS = (0.01, 0.05, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, *_LONG_SECONDS)
_TOKEN_COUNTS = (*(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6)
_CACHE_OPTIONS = ("enable_prefix_caching", "gpu_memory_utilization", "kv_cache_memory_bytes", "kv_offloading_size")
# name: (the field of EngineStats or the count kept here, the description)
_GAUGES = {
    "num_requests_running": ("running", "Sequences in the running batch."),
    "num_requests_waiting": ("waiting", "Sequences waiting to run."),
    "kv_cache_usage_perc": ("cache_usage", "The share of the cache that sequences hold, from 0 to 1."),
    "gpu_cache_usage_perc": ("cache_usage", "The older name of kv_cache_usage_perc."),
    "gpu_prefix_cache_hit_rate": ("prefix_hit_rate", "Hits over queries since the start."),
}
_COUNTERS = {
    "prefix_cache_queries": ("prefix_queried_tokens", "Tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("prefix_hit_tokens", "Tokens found in the prefix cache."),
    "gpu_prefix_cache_queries": ("prefix_queried_tokens", "The older name of prefix_cache_queries."),
    "gpu_prefix_cache_hits": ("prefix_hit_tokens", "The older name of prefix_cache_hits."),
    "num_preemptions": ("preemptions", "Sequences put back in the queue for lack of cache."),
    "corrupted_requests": ("non_finite", "Sequences that failed because their logits were not finite."),
    "spec_decode_num_drafts": ("drafts", "Drafts verified."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Draft tokens verified."),
    "spec_decode_num_accepted_tokens": ("accepted_draft_tokens", "Draft tokens accepted."),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached or not."),
    "generation_tokens": ("generation_tokens", "Output tokens."),
}
# Only with `cpu_offload_gb`. Each is named as in `EngineStats`.
_EXPERT_CACHE = (
    (CounterMetricFamily, "expert_cache_queries", "Routed experts that steps needed, each once a step and layer."),
    (CounterMetricFamily, "expert_cache_hits", "Those that were on the GPU."),
    (GaugeMetricFamily, "expert_cache_hit_rate", "Hits over queries since the start."),
)


class Metrics(Collector, Observer):
    """Plain counts and the core's statistics are turned into samples when scraped."""

    def __init__(self, model_name: str, stats: Callable[[], EngineStats]) -> None:
        self.registry = CollectorRegistry()
        self._stats = stats
        self._labels = (model_name, "0")
        self._prompt_tokens = self._generation_tokens = 0
        self._offloads_experts = False
        histogram = self._histogram
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", _FIRST_SECONDS)
        self._inter_token = histogram("inter_token_latency_seconds", "Between a sequence's steps.", _TOKEN_SECONDS)
        self._per_token = histogram("request_time_per_output_token_seconds", "A sequence's mean.", _TOKEN_SECONDS)
        self._queue_time = histogram("request_queue_time_seconds", "From arrival to admission.", _REQUEST_SECONDS)
        self._prefill_time = histogram(
            "request_prefill_time_seconds", "From then to the first token.", _REQUEST_SECONDS
        )
        self._inference_time = histogram("request_inference_time_seconds", "Prefill and decode.", _REQUEST_SECONDS)
        self._decode_time = histogram("request_decode_time_seconds", "From first token to last.", _REQUEST_SECONDS)
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST_SECONDS)
        self._prompt_length = histogram("request_prompt_tokens", "Prompt tokens of a sequence.", _TOKEN_COUNTS)
        self._output_length = histogram("request_generation_tokens", "Output tokens of a sequence.", _TOKEN_COUNTS)
        ended = Counter(
            "vllm:request_success", "Sequences ended.", (*_LABELS, "finished_reason"), registry=self.registry
        )
        self._ended = {reason: ended.labels(*self._labels, reason) for reason in ("stop", "length", "abort", "error")}
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def describe_cache(self, info: EngineInfo, options: EngineOptions) -> None:
        """Routers multiply the first two labels for the cache's size in tokens."""
        self._offloads_experts = bool(options.cpu_offload_gb)
        labels = {
            "block_size": info.page_size,
            "num_gpu_blocks": info.cache_tokens // info.page_size,
            "cache_dtype": options.kv_cache_dtype,
            **{name: getattr(options, name) for name in _CACHE_OPTIONS},
            "engine": self._labels[1],
        }
        Gauge("vllm:cache_config_info", "Always 1.", labels, registry=self.registry).labels(**labels).set(1)

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        family = Histogram(f"vllm:{name}", description, _LABELS, registry=self.registry, buckets=buckets)
        return family.labels(*self._labels)

    def tokens(self, generation: Generation, choice: Choice, count: int, now: float) -> None:
        self._generation_tokens += count
        if choice.last_token_at is None:
            choice.first_token_at = now
            self._prompt_tokens += len(choice.request.prompt)
            self._first_token.observe(now - generation.arrived)
        else:
            self._inter_token.observe(now - choice.last_token_at)
        choice.last_token_at = now

    def finished(self, generation: Generation, choice: Choice, reason: str, now: float) -> None:
        self._ended[reason].inc()
        if reason in ("stop", "length") and choice.first_token_at is not None:
            count, decode_time = len(choice.token_ids), now - choice.first_token_at
            self._latency.observe(now - generation.arrived)
            self._decode_time.observe(decode_time)
            self._prompt_length.observe(len(choice.request.prompt))
            self._output_length.observe(count)
            if choice.admitted_at is not None:  # the engine process has the same monotonic clock
                self._queue_time.observe(choice.admitted_at - generation.arrived)
                self._prefill_time.observe(choice.first_token_at - choice.admitted_at)
                self._inference_time.observe(now - choice.admitted_at)
            if count > 1:
                self._per_token.observe(decode_time / (count - 1))

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        own = {"prompt_tokens": self._prompt_tokens, "generation_tokens": self._generation_tokens}
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, description) in table.items():
                family = kind(f"vllm:{name}", description, labels=_LABELS)
                family.add_metric(self._labels, own[field] if field in own else getattr(stats, field))
                yield family
        for kind, name, description in _EXPERT_CACHE if self._offloads_experts else ():
            family = kind(f"latentserve:{name}", description, labels=_LABELS)
            family.add_metric(self._labels, getattr(stats, name))
            yield family
        if stats.expert_tokens is not None:
            labels = (*_LABELS, "layer", "expert")
            family = CounterMetricFamily("latentserve:expert_tokens", "Tokens routed to each expert.", labels=labels)
            for layer, counts in stats.expert_tokens.items():
                for expert, count in enumerate(counts):
                    family.add_metric((*self._labels, str(layer), str(expert)), count)
            yield family

    async def log_throughput(self, interval: float = 10.0) -> None:
        """Runs until cancelled, and is silent while the engine is idle."""
        while True:
            began, prompt, output = time.monotonic(), self._prompt_tokens, self._generation_tokens
            await asyncio.sleep(interval)
            stats, seconds = self._stats(), time.monotonic() - began
            if self._generation_tokens > output or stats.running or stats.waiting:
                prompt, output = self._prompt_tokens - prompt, self._generation_tokens - output
                hits = stats.prefix_hit_rate
                logger.info(
                    f"Prompt {prompt / seconds:.0f} tokens/s, output {output / seconds:.1f} tokens/s, {stats.running} "
                    f"running, {stats.waiting} waiting, cache {stats.cache_usage:.1%}, prefix hits {hits:.1%}"
                )
