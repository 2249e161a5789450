"""Time latentserve or vLLM, each with its defaults, on the standard workloads and random weights. Prints JSON lines.

    python benchmarks/workloads.py {latentserve,vllm} FOLDER_WITH_CONFIG_JSON [--only decode-1 ...] [--rank-of 8]

It imports only the engine that it times, so each can have an environment of its own. vLLM needs the published config.
"""

import argparse
import importlib
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# name: (requests, prompt tokens, new tokens)
THROUGHPUT = {"chat-16": (16, 1024, 256), "chat-64": (64, 1024, 256), "chat-256": (256, 1024, 256)}
# name: (requests, prompt tokens); the figure is the time of one more token for all of them
DECODE = {"decode-1": (1, 128), "decode-4": (4, 1024), "decode-8": (8, 1024), "decode-32": (32, 1024)}
DECODE |= {"decode-1-at-32k": (1, 32768)}
PREFILL = {"prefill-512": 512, "prefill-2k": 2048, "prefill-32k": 32768}
ON_REQUEST = {"prefill-600": 600, "prefill-1100": 1100, "prefill-128k": 131072}  # the last needs a larger max_model_len
SPLIT_AMONG_RANKS = (
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_heads",
    "o_groups",
    "engram_n_heads",
    "intermediate_size",
    "moe_intermediate_size",
    "vocab_size",
)
OTHERS = ["sampled-1", "sampled-ragged", "agent-turn", "agents-8", "arrivals"]
SAMPLED = {"temperature": 0.7, "top_p": 0.95, "top_k": 40}


class RealisticWeights:
    """vLLM's own dummy weights are so small that routing can collapse; these spread tokens evenly."""

    def redraw(self) -> None:
        import torch

        for name, weight in self.model_runner.get_model().named_parameters():
            if "tid2eid" in name:
                experts = self.model_config.hf_text_config.n_routed_experts
                weight.data.copy_(torch.rand(len(weight), experts, device=weight.device).topk(weight.shape[1]).indices)
            elif "scale" in name or "A_log" in name or "dt_bias" in name or not weight.is_floating_point():
                continue
            elif weight.dim() == 1:
                weight.data.fill_(1.0 if "norm" in name else 0.0)
            elif weight.dtype == torch.float8_e4m3fn:  # its scales stay tiny; zeros would multiply too fast
                for part in (
                    weight.data.view(-1, weight.shape[-1]).split(65536) if weight.is_contiguous() else [weight.data]
                ):
                    part.copy_(torch.randn(part.shape, device=part.device))
            else:
                into_residual = any(part in name for part in ("o_proj", "down_proj", "w2_weight"))
                std = weight.shape[-1] ** -0.5 * (0.1 if into_residual else 1.0)
                weight.data.normal_(0.0, 1.0 if "embed" in name else std)


def model_folder(source: Path, layers: int | None, ranks: int) -> str:
    """With `ranks`, a model with the shapes of one tensor-parallel rank: it computes as much, and sends nothing."""
    whole = json.loads((source / "config.json").read_text())
    config = {key: whole[key] for key in ["quantization_config"] if key in whole} | whole.get("text_config", whole)
    config.pop("auto_map", None)
    if ranks > 1:
        config.pop("engram_num_embeddings", None)  # it counts all ranks' rows
    if config["model_type"] == "kimi_k2":
        config["model_type"] = "deepseek_v3"
    if layers:
        config["num_hidden_layers"] = layers
        if "compress_ratios" in config:
            config["compress_ratios"] = [*config["compress_ratios"][:layers], 0]
        for key in ("kda_layers", "full_attn_layers"):
            if key in config.get("linear_attn_config", {}):
                config["linear_attn_config"][key] = [n for n in config["linear_attn_config"][key] if n <= layers]
    for key in SPLIT_AMONG_RANKS:
        if key in config:
            config[key] = max(1, config[key] // ranks)
    if "linear_attn_config" in config:
        config["linear_attn_config"]["num_heads"] //= ranks
    if ranks > 1:
        config |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    folder = tempfile.mkdtemp()
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def tokens(count: int) -> list[int]:
    return random.choices(range(1000, 16000), k=count)


class Bench:
    def __init__(
        self,
        engine: str,
        folder: str,
        repeats: int,
        options: dict[str, Any],
        thresholds: Sequence[int] = (),
        steps: int = 256,
    ) -> None:
        self.is_vllm, self.repeats, self.options, self.thresholds = engine == "vllm", repeats, options, thresholds
        self.steps = steps
        self.module = importlib.import_module(engine)
        if self.is_vllm:
            # Its server's step size, and the expert kernels that need no download.
            own = {"worker_extension_cls": "workloads.RealisticWeights", "max_num_batched_tokens": 8192}
            if self.module.__version__ >= "0.35":
                own["kernel_config"] = {
                    "moe_backend": "triton",
                    "enable_jit_warmup": False,
                    "enable_flashinfer_autotune": False,
                }
            options = own | options
        usual = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 33792, "max_num_seqs": 256}
        self.llm = self.module.LLM(folder, **usual | options)

    def params(self, new: int, **sampling: float) -> Any:
        return self.module.SamplingParams(
            max_tokens=new, ignore_eos=True, detokenize=False, **{"temperature": 0} | sampling
        )

    def run(self, prompts: list[list[int]], new: list[int], **sampling: float) -> float:
        params = [self.params(count, **sampling) for count in new]
        begun = time.perf_counter()
        results = self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        seconds = time.perf_counter() - begun
        assert [len(result.outputs[0].token_ids) for result in results] == new
        if len(results) >= 8 and len({result.outputs[0].token_ids[-1] for result in results}) < len(results) / 4:
            print("The sequences end alike, so they read too few experts: this figure is too good.", flush=True)
        return seconds

    def best(self, requests: int, prompt: int, new: int, **sampling: float) -> float:
        return min(
            self.run([tokens(prompt) for _ in range(requests)], [new] * requests, **sampling)
            for _ in range(self.repeats)
        )

    def step_ms(self, requests: int, prompt: int, **sampling: float) -> float:
        """Both runs find their prompts cached, so that the noise of a long prefill stays out of the difference."""
        prompts = [tokens(prompt) for _ in range(requests)]
        self.run(prompts, [1] * requests)
        short, long = (
            min(self.run(prompts, [new] * requests, **sampling) for _ in range(self.repeats))
            for new in (8, 8 + self.steps)
        )
        return (long - short) / self.steps * 1e3

    def measure(self, name: str) -> Iterator[tuple[str, str, float]]:
        if name in DECODE:
            yield name, "ms_per_step", self.step_ms(*DECODE[name])
        elif name in PREFILL | ON_REQUEST:
            yield name, "ms", self.best(1, (PREFILL | ON_REQUEST)[name], 1) * 1e3
        elif name in THROUGHPUT:
            requests, prompt, new = THROUGHPUT[name]
            yield name, "output_tokens_per_s", requests * new / self.best(requests, prompt, new)
        elif name == "sampled-1":
            yield name, "ms_per_step", self.step_ms(1, 128, **SAMPLED)
        elif name == "sampled-ragged":
            lengths = random.Random(1)
            prompts = [min(6000, int(lengths.lognormvariate(6.2, 1.0)) + 1) for _ in range(300)]
            new = [min(400, int(lengths.lognormvariate(4.8, 0.7)) + 1) for _ in prompts]
            runs = (self.run([tokens(n) for n in prompts], new, **SAMPLED, presence_penalty=0.3) for _ in range(2))
            yield name, "output_tokens_per_s", sum(new) / min(runs)
        elif name == "agent-turn":  # the wait for the first token, when 300 tokens follow a cached history
            history = tokens(24000)
            self.run([history], [1])
            yield name, "ms", min(self.run([history + tokens(300)], [1]) for _ in range(4)) * 1e3
        elif name == "agents-8":  # eight such turns at once, each with a history of its own and 128 new tokens
            histories = [tokens(24000) for _ in range(8)]
            self.run(histories, [1] * 8)
            seconds = min(self.run([each + tokens(300) for each in histories], [128] * 8) for _ in range(2))
            yield name, "output_tokens_per_s", 8 * 128 / seconds
        elif name != "arrivals":
            raise ValueError(f"There is no workload {name}.")
        elif not self.thresholds:
            yield from self.arrivals()
        else:
            for threshold in self.thresholds:
                self.set_threshold(threshold)
                yield from ((f"{row}@{threshold}", unit, value) for row, unit, value in self.arrivals())
            self.set_threshold(self.options.get("long_prefill_token_threshold"))

    def arrivals(self, seconds: float = 15) -> Iterator[tuple[str, str, float]]:
        """Eight requests a second, at random times; every twentieth is a long document. What the short ones feel."""
        rng, due, clock = random.Random(2), [], 0.0
        while (clock := clock + rng.expovariate(8)) < seconds:
            due.append((clock, tokens(20000 if len(due) % 20 == 10 else rng.randint(100, 1500)), rng.randint(50, 250)))
        seen: list[list[float]] = [[] for _ in due]
        ids, begun = {}, time.perf_counter()
        while any(len(times) < new for times, (_, _, new) in zip(seen, due, strict=True)):
            while len(ids) < len(due) and due[len(ids)][0] <= time.perf_counter() - begun:
                index = len(ids)
                ids[self.submit(index, *due[index][1:])] = index
            for id, count in self.step():
                seen[ids[id]] += [time.perf_counter() - begun] * count
        short = [(at, times) for (at, prompt, _), times in zip(due, seen, strict=True) if len(prompt) < 20000]
        first = statistics.quantiles([times[0] - at for at, times in short], n=100)
        gaps = statistics.quantiles([b - a for _, times in short for a, b in itertools.pairwise(times)], n=1000)
        yield "arrivals-first-token-p50", "ms", first[49] * 1e3
        yield "arrivals-first-token-p95", "ms", first[94] * 1e3
        yield "arrivals-gap-p50", "ms", gaps[499] * 1e3
        yield "arrivals-gap-p99.5", "ms", gaps[994] * 1e3
        documents = [times[0] - at for (at, prompt, _), times in zip(due, seen, strict=True) if len(prompt) == 20000]
        yield "arrivals-document-first-token", "ms", statistics.mean(documents) * 1e3

    # These three reach below latentserve's public interface: change them with it.
    def set_threshold(self, threshold: int | None) -> None:
        for replica in self.llm._core.replicas:
            replica.scheduler.chunks = type(replica.scheduler.chunks)(replica.executor.spec.token_budget, threshold)

    def submit(self, index: int, prompt: list[int], new: int) -> object:
        if self.is_vllm:
            params = self.params(new, output_kind=self.module.sampling_params.RequestOutputKind.DELTA)
            self.llm.llm_engine.add_request(f"r{index}", {"prompt_token_ids": prompt}, params)
            return f"r{index}"
        [choice] = self.llm._frontend.choices(self.llm._frontend.prompt(prompt), self.params(new))
        self.llm._core.add(choice.request)
        return choice.request.id

    def step(self) -> list[tuple[object, int]]:
        if not self.is_vllm:
            return [(update.id, len(update.token_ids)) for update in self.llm._core.step()]
        engine = self.llm.llm_engine
        outputs = engine.step() if engine.has_unfinished_requests() else []
        return [(output.request_id, len(output.outputs[0].token_ids)) for output in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["latentserve", "vllm"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", nargs="+", default=[*DECODE, *PREFILL, *THROUGHPUT, *OTHERS])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--rank-of", type=int, default=1, help="time one of this many tensor-parallel ranks")
    parser.add_argument("--quantization")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=256, help="how many decode steps to time")
    parser.add_argument("--options", type=json.loads, default={}, help="keywords for LLM")
    parser.add_argument(
        "--thresholds", type=int, nargs="+", default=[], help="run arrivals with each long_prefill_token_threshold"
    )
    parser.add_argument("--wait-for", type=Path, help="time once this file exists, to start engines side by side")
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = f"{Path(__file__).resolve().parent}:{os.environ.get('PYTHONPATH', '')}"
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
    os.environ["VLLM_USE_MEGA_AOT_ARTIFACT"] = "0"  # it needs torch 2.12
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it takes minutes to build
    os.environ.setdefault(
        "VLLM_DEEP_GEMM_WARMUP", "skip"
    )  # so does this; the best of several runs leaves compiling out
    model = (
        args.model.name + (f"/{args.rank_of}" if args.rank_of > 1 else "") + (f":{args.layers}" if args.layers else "")
    )

    def report(workload: str, unit: str, value: float) -> None:
        print(
            json.dumps({"engine": args.engine, "model": model, "workload": workload, unit: round(value, 3)}), flush=True
        )

    options = args.options | ({"quantization": args.quantization} if args.quantization else {})
    started = time.perf_counter()
    folder = model_folder(args.model, args.layers, args.rank_of)
    bench = Bench(args.engine, folder, args.repeats, options, args.thresholds, args.steps)
    seconds = time.perf_counter() - started
    if bench.is_vllm:
        bench.llm.collective_rpc("redraw")
    report("start", "seconds", seconds)
    while args.wait_for and not args.wait_for.exists():
        time.sleep(0.2)
    for name in args.only:
        for row in bench.measure(name):
            report(*row)


if __name__ == "__main__":
    main()
