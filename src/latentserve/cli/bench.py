"""`latentserve bench`: the standard workloads, each beside the least time that the device could take."""

import argparse
import random
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from latentserve.cli import flags
from latentserve.errors import ConfigError

if TYPE_CHECKING:
    from latentserve.frontend.llm import LLM
    from latentserve.models.costs import Costs
    from latentserve.runner.startup.ceilings import Ceilings

NEW_TOKENS = 256
LEAD_IN = 8  # a decode figure is the difference of two runs, so that the prompt's time drops out
GREEDY: dict[str, Any] = {"temperature": 0}
SAMPLED = {"temperature": 0.7, "top_p": 0.95, "top_k": 40}
# name: (requests, prompt tokens)
WORKLOADS = {
    "decode-1": (1, 128),
    "sampled-1": (1, 128),
    "decode-4": (4, 1024),
    "decode-8": (8, 1024),
    "decode-32": (32, 1024),
    "decode-1-at-32k": (1, 32768),
    "prefill-512": (1, 512),
    "prefill-2k": (1, 2048),
    "prefill-32k": (1, 32768),
    "chat-16": (16, 1024),
    "chat-64": (64, 1024),
    "chat-256": (256, 1024),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_arguments(parser)
    parser.add_argument(
        "--only", nargs="+", choices=WORKLOADS, help="these workloads (default on a CPU: two short ones)"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the best of this many runs counts (default: 3)")


def run(args: argparse.Namespace) -> None:
    import torch

    from latentserve.frontend.llm import LLM
    from latentserve.models.costs import count_costs
    from latentserve.models.source import ModelSource
    from latentserve.runner.startup.ceilings import measure_ceilings
    from latentserve.runner.startup.device import choose_device

    if args.repeats < 1:
        raise ConfigError(f"--repeats is {args.repeats}. Give at least 1.")
    options = flags.engine_options(args, skip_tokenizer_init=True)
    device, dtype, _ = choose_device(options)
    costs = count_costs(*ModelSource(options).build(torch.device("meta"), dtype))
    ceilings = measure_ceilings(device, dtype)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}: reads {ceilings.bytes_per_second / 1e9:.0f} GB/s, multiplies {ceilings.flops / 1e12:.3g} TFLOP/s")
    with LLM(**asdict(options)) as llm:
        bench = Bench(llm, costs, ceilings, args.repeats)
        print(f"{'workload':16} {'figure':>10} {'limit':>10} {'unit':10} share")
        for workload in args.only or (WORKLOADS if device.type == "cuda" else ("decode-1", "prefill-512")):
            print(f"{workload:16} {bench.row(workload)}", flush=True)


@dataclass
class Bench:
    llm: "LLM"
    costs: "Costs"
    ceilings: "Ceilings"
    repeats: int

    def row(self, workload: str) -> str:
        requests, prompt = WORKLOADS[workload]
        kind, sampling = workload.partition("-")[0], GREEDY
        if kind == "sampled":
            kind, sampling = "decode", SAMPLED
        new = {"decode": NEW_TOKENS + LEAD_IN, "prefill": 1, "chat": NEW_TOKENS}[kind]
        if prompt + new > self.llm._core.info.max_model_len:
            return f"skipped: it needs a max_model_len of {prompt + new}"
        seconds = self._best(requests, prompt, new, sampling)
        figure: Callable[[float], float]
        if kind == "decode":
            seconds -= self._best(requests, prompt, LEAD_IN, sampling)
            floor, unit, figure = self._decode_floor(requests, prompt), "ms a step", lambda s: s / NEW_TOKENS * 1e3
        elif kind == "prefill":
            floor, unit, figure = self._prompt_floor(requests, prompt), "ms", lambda s: s * 1e3
        else:
            floor = self._prompt_floor(requests, prompt) + self._decode_floor(requests, prompt)
            unit, figure = "tokens/s", lambda s: requests * NEW_TOKENS / s
        return f"{figure(seconds):10.2f} {figure(floor):10.2f} {unit:10} {floor / seconds:5.0%}"

    def _best(self, requests: int, prompt: int, new: int, sampling: dict[str, Any]) -> float:
        from latentserve.sampling_params import SamplingParams

        params = SamplingParams(max_tokens=new, ignore_eos=True, detokenize=False, **sampling)
        vocabulary, times = range(self.llm._core.info.vocab_size), []
        for _ in range(self.repeats):
            prompts = [{"prompt_token_ids": random.choices(vocabulary, k=prompt)} for _ in range(requests)]
            begun = time.perf_counter()
            self.llm.generate(prompts, params, use_tqdm=False)
            times.append(time.perf_counter() - begun)
        return min(times)

    def _decode_floor(self, requests: int, prompt: int) -> float:
        step_bytes = self.costs.step_bytes(requests, requests, prompt + NEW_TOKENS / 2)
        step_flops = requests * self.costs.token_flops
        return NEW_TOKENS * max(step_bytes / self.ceilings.bytes_per_second, step_flops / self.ceilings.flops)

    def _prompt_floor(self, requests: int, prompt: int) -> float:
        reading = self.costs.step_bytes(requests * prompt, requests, 0) / self.ceilings.bytes_per_second
        return max(reading, requests * self.costs.prompt_flops(prompt) / self.ceilings.flops)
