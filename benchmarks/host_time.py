"""The host's time in a decode step of 256 sequences.

python -m benchmarks.host_time           # scheduling and packing alone, with long queues and many cached prefixes
python -m benchmarks.host_time FOLDER    # on a GPU: the whole step loop, against its wait for the device
"""

import argparse
import itertools
import random
import statistics
import time
from unittest import mock

from latentserve import LLM, SamplingParams
from latentserve.engine.interpreter import rare_collections
from latentserve.options import EngineOptions
from latentserve.protocol.request import CoreRequest
from latentserve.protocol.step import Capacity, StepResult
from latentserve.runner.inputs import StepInputs
from latentserve.runner.results import PendingResult
from latentserve.scheduler.scheduler import Scheduler

SEQUENCES, PROMPT, STEPS, PAGE = 256, 1024, 256, 64


def random_prompt() -> list[int]:
    return random.choices(range(1000, 30000), k=PROMPT)


def step_without_device(scheduler: Scheduler) -> float:
    begun = time.perf_counter()
    step = scheduler.schedule()
    inputs = StepInputs(step.plan.work)
    inputs.pack(inputs.shape)
    scheduler.finish(step, StepResult({work.slot: [1] for work in inputs.sampled_work}))
    return time.perf_counter() - begun


@rare_collections()
def scheduling_seconds(waiting: int, cached_prompts: int) -> float:
    """The cached prompts fill the cache, so that a new page evicts one of theirs."""
    pages = max(cached_prompts * PROMPT, SEQUENCES * (PROMPT + 2 * STEPS)) // PAGE
    scheduler = Scheduler(Capacity(PAGE, pages, SEQUENCES), SEQUENCES * PROMPT, False, EngineOptions())
    for id in range(cached_prompts):
        scheduler.add(CoreRequest(id, random_prompt(), 1))
        step_without_device(scheduler)
    for id in range(SEQUENCES + waiting):
        scheduler.add(CoreRequest(id, random_prompt(), 2 * STEPS))
    step_without_device(scheduler)
    return statistics.mean(step_without_device(scheduler) for _ in range(STEPS))


def time_step_loop(folder: str) -> None:
    """The host is hidden as long as it has to wait for the device in every step."""
    spans: list[tuple[float, float]] = []  # of each wait for a step in which every sequence sampled
    wait = PendingResult.wait

    def timed_wait(pending: PendingResult) -> StepResult:
        begun = time.perf_counter()
        pending.done.synchronize()
        if len(pending.slots) == SEQUENCES:
            spans.append((begun, time.perf_counter()))
        return wait(pending)

    prompts = [{"prompt_token_ids": random_prompt()} for _ in range(SEQUENCES)]
    params = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, detokenize=False)
    with (
        LLM(folder, device="cuda", load_format="dummy", skip_tokenizer_init=True, max_model_len=2048) as llm,
        mock.patch.object(PendingResult, "wait", timed_wait),
    ):
        llm.generate(prompts, params, use_tqdm=False)
    busy = [begun - ended for (_, ended), (begun, _) in itertools.pairwise(spans)]
    waits = [ended - begun for begun, ended in spans]
    print(
        f"{len(spans)} steps. The host works {statistics.median(busy) * 1e3:.2f} ms (at most {max(busy) * 1e3:.2f}), "
        f"and waits {statistics.median(waits) * 1e3:.2f} ms (at least {min(waits) * 1e3:.2f})."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    if folder := parser.parse_args().folder:
        return time_step_loop(folder)
    for waiting, cached_prompts in [(0, 0), (10_000, 0), (0, 10_000), (10_000, 10_000)]:
        seconds = min(scheduling_seconds(waiting, cached_prompts) for _ in range(3))
        print(f"{waiting:6} waiting, {cached_prompts:6} cached prompts: {seconds * 1e3:.2f} ms a step", flush=True)
    return None


if __name__ == "__main__":
    main()
