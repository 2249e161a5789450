"""`latentserve bench`: the standard workloads, each beside the least time that the device could take."""

import argparse
import random
import time
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from latentserve.cli import flags
from latentserve.errors import ConfigError

if TYPE_CHECKING:
    from latentserve.frontend.llm import LLM
    from latentserve.models.costs import Ceilings, Costs

LEAD_IN = 8  # a decode figure is the difference of two runs, so that the prompt's time drops out
SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_p": 0.95, "top_k": 40}


class Workload(NamedTuple):
    unit: Literal["ms a step", "ms", "tokens/s"]
    requests: int
    prompt: int
    new: int = 256
    history: int = 0  # tokens before each prompt, which are in the prefix cache
    sampled: bool = False

    def floor_seconds(self, costs: "Costs", ceilings: "Ceilings") -> float:
        prefill = costs.step_seconds(ceilings, self.requests, self.history, self.prompt)
        step = costs.step_seconds(ceilings, self.requests, self.history + self.prompt + self.new // 2, 1)
        return self.new * step if self.unit == "ms a step" else prefill + (self.new - 1) * step

    def figure(self, seconds: float) -> float:
        return self.requests * self.new / seconds if self.unit == "tokens/s" else seconds / self.new * 1e3


WORKLOADS = {
    "decode-1": Workload("ms a step", 1, 128),
    "sampled-1": Workload("ms a step", 1, 128, sampled=True),
    "decode-4": Workload("ms a step", 4, 1024),
    "decode-8": Workload("ms a step", 8, 1024),
    "decode-32": Workload("ms a step", 32, 1024),
    "decode-1-at-32k": Workload("ms a step", 1, 32768),
    "prefill-512": Workload("ms", 1, 512, new=1),
    "prefill-2k": Workload("ms", 1, 2048, new=1),
    "prefill-32k": Workload("ms", 1, 32768, new=1),
    "agent-turn": Workload("ms", 1, 300, new=1, history=24000),
    "chat-16": Workload("tokens/s", 16, 1024),
    "chat-64": Workload("tokens/s", 64, 1024),
    "chat-256": Workload("tokens/s", 256, 1024),
    "agents-8": Workload("tokens/s", 8, 300, new=128, history=24000),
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
    print(
        f"{name}: reads {ceilings.bytes_per_second / 1e9:.0f} GB/s, multiplies {ceilings.flops / 1e12:.3g} TFLOP/s, "
        f"and {ceilings.fp8_flops / 1e12:.4g} in eight bits"
    )
    with LLM(**asdict(options)) as llm:
        bench = Bench(llm, costs, ceilings, args.repeats)
        print(f"{'workload':16} {'figure':>10} {'limit':>10} {'unit':10} share")
        for workload in args.only or (WORKLOADS if device.type == "cuda" else ("decode-1", "prefill-512")):
            print(f"{workload:16} {bench.row(WORKLOADS[workload])}", flush=True)


@dataclass
class Bench:
    llm: "LLM"
    costs: "Costs"
    ceilings: "Ceilings"
    repeats: int

    def row(self, workload: Workload) -> str:
        info, lead_in = self.llm._core.info, LEAD_IN if workload.unit == "ms a step" else 0
        length = workload.history + workload.prompt + workload.new + lead_in
        if length > info.max_model_len:
            return f"skipped: it needs a max_model_len of {length}"
        if workload.history and workload.requests * length > info.cache_tokens:
            return f"skipped: it needs a cache of {workload.requests * length} tokens"
        seconds = self._best(workload, workload.new + lead_in) - (self._best(workload, lead_in) if lead_in else 0)
        floor = workload.floor_seconds(self.costs, self.ceilings)
        return (
            f"{workload.figure(seconds):10.2f} {workload.figure(floor):10.2f} {workload.unit:10} {floor / seconds:5.0%}"
        )

    def _best(self, workload: Workload, new: int) -> float:
        histories = [self._tokens(workload.history) for _ in range(workload.requests)]
        if workload.history:
            self._seconds(histories, 1, sampled=False)
        runs = ([history + self._tokens(workload.prompt) for history in histories] for _ in range(self.repeats))
        return min(self._seconds(prompts, new, workload.sampled) for prompts in runs)

    def _tokens(self, count: int) -> list[int]:
        return random.choices(range(self.llm._core.info.vocab_size), k=count)

    def _seconds(self, prompts: list[list[int]], new: int, sampled: bool) -> float:
        from latentserve.sampling_params import SamplingParams

        sampling = SAMPLED if sampled else {"temperature": 0}
        params = SamplingParams(max_tokens=new, ignore_eos=True, detokenize=False, **sampling)
        begun = time.perf_counter()
        self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return time.perf_counter() - begun
