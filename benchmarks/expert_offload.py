"""A model whose experts are partly in host memory, with random weights: all figures from one start of the server.

    python -m benchmarks.expert_offload deepseek-v4-flash
    python -m benchmarks.expert_offload glm-4.7-flash --gpu-memory 22 --options '{"quantization": "fp8"}'

The engine's process measures before it serves, and sets the routing through the routers' biases and hash tables.
"""

import argparse
import json
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import torch
from torch import Tensor

from benchmarks.shapes import SHAPES, write_shape
from latentserve import LLM, SamplingParams
from latentserve.engine import process
from latentserve.engine.core import EngineCore
from latentserve.frontend.inputs import TextOptions
from latentserve.layers.moe import MoE
from latentserve.ops.moe.reference import route
from latentserve.options import EngineOptions
from latentserve.server.run import serve
from latentserve.server.settings import ServerSettings

PROMPT_TOKENS, EVEN_STEPS, SETTLING_STEPS, TIMED_STEPS = 32768, 96, 448, 192
ZIPF_EXPONENT = 1.0  # the skew: a layer's experts, in a random order, are drawn with the weights 1, 1/2, 1/3, ...


def report(what: str, **figures: object) -> None:
    rounded = {name: round(value, 4) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps({"what": what} | rounded), flush=True)


def draw(weights: Tensor, tokens: int, top_k: int) -> Tensor:
    return torch.multinomial(weights.expand(tokens, -1).contiguous(), top_k)


def bias_for(weights: Tensor, layer: MoE, samples: int = 8192) -> Tensor:
    """The bias with which a random router, whose logits are standard normal, chooses as `draw` does."""
    routing, experts = layer.config.routing, len(weights)
    wanted = draw(weights, samples, routing.top_k).flatten().bincount(minlength=experts)
    logits, bias = torch.randn(samples, experts, device=weights.device), torch.zeros_like(weights)
    for _ in range(60):
        ids, _ = route.reference(logits, routing, torch.zeros_like(logits[:, 0]), bias=bias)
        bias += 0.04 * ((wanted + 1) / (ids.flatten().bincount(minlength=experts) + 1)).log().clamp(-2, 2)
    return bias


class Bench:
    def __init__(self, llm: LLM) -> None:
        started = llm._core.executor._started
        self.llm, [self.pool], self.device = llm, started.expert_pools, started.runner.device
        self.layers = [block for block in started.runner.decoder.blocks if isinstance(block, MoE)]
        choosers = (layer.bias if layer.hash_table is None else layer.hash_table for layer in self.layers)
        self.originals = [(tensor, tensor.clone()) for tensor in choosers]
        self.expert_bytes = sum(self.pool.plan.shape.widths)

    def generate(self, prompt: list[int], tokens: int, **params: object) -> tuple[float, tuple[object, ...]]:
        """Sampling from random weights gives nearly uniform tokens, so that each step routes anew."""
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, temperature=1, **params)
        begun = time.perf_counter()
        [result] = self.llm.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter() - begun, (result.outputs[0].token_ids, result.outputs[0].cumulative_logprob)

    def bus_rate(self) -> float:
        """Of the copy engine, from the host blocks themselves: the best of several, in bytes a second."""
        rates, device = [], torch.get_device_module(self.device)
        for layer in self.pool.layers[:8]:
            device.synchronize()
            begun = time.perf_counter()
            self.pool.tensors[0][layer.staging].copy_(layer.host_tensors[0], non_blocking=True)
            device.synchronize()
            rates.append(layer.host_tensors[0].nbytes / (time.perf_counter() - begun))
        return max(rates)

    def decode(self, steps: int) -> tuple[float, float, float]:
        """A step's seconds and missed bytes, and the hit rate."""
        before = self.pool.totals()
        seconds, _ = self.generate([1], steps)
        queries, hits = (after - first for after, first in zip(self.pool.totals(), before, strict=True))
        return seconds / steps, (queries - hits) * self.expert_bytes / steps, hits / queries

    def uses(self) -> Tensor:
        return torch.stack([layer.counter for layer in self.layers])

    def set_routing(self, layer: MoE, weights: Tensor, bias: Tensor) -> None:
        if layer.hash_table is None:
            layer.bias.copy_(bias)
        else:
            layer.hash_table.copy_(draw(weights, *layer.hash_table.shape))

    def restore_routing(self) -> None:
        for tensor, original in self.originals:
            tensor.copy_(original)

    def measure(self) -> None:
        plan, vocab = self.pool.plan, self.llm._core.info.vocab_size
        bus_rates = [self.bus_rate()]  # and again beside each figure: other users of the host can slow it for a while
        routed, kept = plan.shape.routed, plan.shape.routed - plan.away
        report("split", host_gib=plan.host_bytes / 2**30, share_on_card=kept / routed)
        _, answer = self.generate([2], 8, seed=0, logprobs=0)

        seconds, _ = self.generate(torch.randint(vocab, (PROMPT_TOKENS,)).tolist(), 1)
        report("prompt", tokens=PROMPT_TOKENS, seconds=seconds, tokens_per_s=PROMPT_TOKENS / seconds)

        for layer, pooled in zip(self.layers, self.pool.layers, strict=True):
            on_card = (pooled.slots[:routed] >= 2 * plan.away).float()
            self.set_routing(layer, on_card, 10 * on_card)
        self.decode(4)
        unhindered, _, hit_rate = self.decode(EVEN_STEPS)
        report("decode without misses", ms=1e3 * unhindered, hit_rate=hit_rate)

        def report_decode(what: str, seconds: float, missed: float, hit_rate: float, **more: float) -> None:
            bus_rates.append(self.bus_rate())
            floor = missed / max(bus_rates) + unhindered
            more["bus_gb_per_s"] = max(bus_rates) / 1e9
            times = {"ms": 1e3 * seconds, "floor_ms": 1e3 * floor, "share_of_floor": floor / seconds}
            report(what, tokens_per_s=1 / seconds, **times, missed_mb=missed / 1e6, hit_rate=hit_rate, **more)

        self.restore_routing()
        report_decode("decode, even routing", *self.decode(EVEN_STEPS))

        weights = torch.arange(1.0, routed + 1, device=self.device) ** -ZIPF_EXPONENT
        bias, first = bias_for(weights, self.layers[-1]), self.uses()
        for layer in self.layers:
            order = torch.randperm(routed, device=self.device)
            self.set_routing(layer, weights[order], bias[order])
        self.decode(SETTLING_STEPS)
        settled, figures = self.uses(), self.decode(TIMED_STEPS)
        # They are chosen with hindsight, from all steps under this skew.
        most_used, timed = (self.uses() - first).topk(kept).indices, self.uses() - settled
        best = (timed.gather(1, most_used).sum() / timed.sum()).item()
        report_decode(f"decode, Zipf {ZIPF_EXPONENT:g}", *figures, hit_rate_of_most_used=best)

        self.restore_routing()
        report("after the swaps", same_answer=self.generate([2], 8, seed=0, logprobs=0)[1] == answer)


def measured_core(options: EngineOptions) -> EngineCore:
    global llm  # which would close the core when it is collected
    begun = time.perf_counter()
    llm = LLM(**asdict(options))
    report("start", seconds=time.perf_counter() - begun, cache_tokens=llm._core.info.cache_tokens)
    if llm._core.executor._started.expert_pools:
        Bench(llm).measure()
        free, total = torch.cuda.mem_get_info()
        peak, outside = torch.cuda.max_memory_reserved(), total - free - torch.cuda.memory_reserved()
        report("memory", card=torch.cuda.get_device_name(), peak_gib=peak / 2**30, beside_torch_gib=outside / 2**30)
    return llm._core


def ask_and_stop(url: str) -> None:
    fetch, body = (
        build_opener(ProxyHandler({})).open,
        {"prompt": list(range(100)), "max_tokens": 16, "ignore_eos": True},
    )
    request = Request(f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    while True:
        try:
            fetch(f"{url}/health")
            break
        except OSError:
            time.sleep(0.2)
    try:
        begun = time.perf_counter()
        usage = json.load(fetch(request))["usage"]
        seconds, lines = time.perf_counter() - begun, fetch(f"{url}/metrics").read().decode().splitlines()
        metrics = [line for line in lines if line.startswith("latentserve:expert_cache")]
        report("over HTTP", seconds=seconds, usage=usage, metrics=metrics)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=sorted(SHAPES))
    parser.add_argument("--layers", type=int)
    parser.add_argument("--gpu-memory", type=float, help="GiB: use the share that a card of this size would have")
    parser.add_argument("--options", type=json.loads, default={}, help="keywords for LLM")
    args = parser.parse_args()
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "cpu_offload_gb": "auto", "max_num_seqs": 16}
    options |= {"max_model_len": PROMPT_TOKENS + 1024, "max_num_batched_tokens": 16384, "enable_expert_metrics": True}
    if args.gpu_memory:
        share = args.gpu_memory * 2**30 / torch.cuda.get_device_properties(0).total_memory
        options["gpu_memory_utilization"] = share * EngineOptions.gpu_memory_utilization
    with socket.create_server(("127.0.0.1", 0)) as probe:
        settings = ServerSettings(host="127.0.0.1", port=probe.getsockname()[1])
    root = str(Path(__file__).resolve().parents[1])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    threading.Thread(target=ask_and_stop, args=(f"http://127.0.0.1:{settings.port}",), daemon=True).start()
    engine = EngineOptions(write_shape(args.name, args.layers), **options | args.options)
    serve(engine, TextOptions(), settings, worker="benchmarks.expert_offload")


if __name__ == "__main__":
    process.main(measured_core) if sys.argv[-1].startswith('{"options"') else main()
