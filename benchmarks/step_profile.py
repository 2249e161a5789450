"""Where the GPU's time goes in the workloads of `workloads.py`, by kernel.

    python -m benchmarks.step_profile FOLDER --rank-of 8 --layers 8 --only decode-1 prefill-2k

With PDL, and on a graph's second branch, kernels overlap. So each is charged only for the time after those that ended
before it, and the rows add up to the whole.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from benchmarks.workloads import DECODE, PREFILL, Bench, model_folder, tokens

STEPS = 8
DECODE = DECODE | {"decode-64": (64, 1024), "decode-8-at-24k": (8, 24000)}  # the steps of chat-64 and agents-8


def kernel_times(work: Callable[[], object]) -> tuple[Counter[str], Counter[str]]:
    """Microseconds and launches, by kernel and grid."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    kernels = [each for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    times, launches, clock = Counter[str](), Counter[str](), min(each["ts"] for each in kernels)
    for kernel in sorted(kernels, key=lambda each: each["ts"] + each["dur"]):
        name = f"{kernel['name'][:60]} {kernel['args'].get('grid', '')}"
        end = kernel["ts"] + kernel["dur"]
        times["idle"] += max(kernel["ts"] - clock, 0)
        times[name] += end - max(kernel["ts"], clock)
        launches[name] += 1
        clock = end
    return times, launches


def measure(bench: Bench, name: str) -> tuple[Counter[str], Counter[str]]:
    if name in DECODE:
        requests, length = DECODE[name]
        prompts = [tokens(length) for _ in range(requests)]
        bench.run(prompts, [2] * requests)
        short, long = (kernel_times(lambda new=new: bench.run(prompts, [new] * requests)) for new in (2, 2 + STEPS))
        times, launches = (
            Counter({key: value / STEPS for key, value in (more - fewer).items()})
            for more, fewer in zip(long, short, strict=True)
        )
        return times, launches
    history, length = (tokens(24000), 300) if name == "agent-turn" else ([], PREFILL[name])
    bench.run([history or tokens(length)], [1])
    return kernel_times(lambda: bench.run([history + tokens(length)], [1]))


def report(bench: Bench, name: str, rows: int) -> None:
    times, launches = measure(bench, name)
    print(f"{name}: {times.total():.0f} us")
    for kernel, time in times.most_common(rows):
        print(f"{time:10.1f} {time / times.total():4.0%} {launches[kernel]:5g} x {kernel}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*DECODE, *PREFILL, "agent-turn"], default=["decode-1"])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--rank-of", type=int, default=1)
    parser.add_argument("--rows", type=int, default=20, help="how many kernels to print")
    parser.add_argument("--options", type=json.loads, default={}, help="keywords for LLM")
    args = parser.parse_args()
    bench = Bench("latentserve", model_folder(args.model, args.layers, args.rank_of), 1, args.options)
    for name in args.only:
        report(bench, name, args.rows)


if __name__ == "__main__":
    main()
