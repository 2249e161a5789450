"""A 131,072-token prompt, and a decode step at that context and at 4096, for the models with sparse attention.

python -m benchmarks.long_context [deepseek-v3.2] [deepseek-v4-flash]

The first layers of each model run at their real width and in their published formats, with dummy weights. The
floors are those of `latentserve bench`, from the card's rates, which are measured first.
"""

import argparse
import json
import random
import time

import torch

from benchmarks.shapes import write_shape
from latentserve import LLM, SamplingParams
from latentserve.models.costs import Ceilings, count_costs
from latentserve.models.source import ModelSource
from latentserve.options import EngineOptions
from latentserve.runner.startup.ceilings import measure_ceilings

LAYERS = {"deepseek-v3.2": 6, "deepseek-v4-flash": 12}
SHORT, LONG = 4096, 131072
STEPS = 200


def seconds_for(llm: LLM, prompt: list[int], new: int) -> float:
    params = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    (result,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
    assert len(result.outputs[0].token_ids) == new
    return time.perf_counter() - start


def step_seconds(llm: LLM, prompt: list[int]) -> float:
    """The prompt is in the prefix cache, and what remains of its cost cancels out."""
    few, many = (min(seconds_for(llm, prompt, new) for _ in range(2)) for new in (8, 8 + STEPS))
    return (many - few) / STEPS


def start(name: str) -> LLM:
    folder = write_shape(name, LAYERS[name])
    return LLM(folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=LONG + 1024, max_num_seqs=4)


def measure(llm: LLM, name: str, card: Ceilings) -> None:
    source = ModelSource(EngineOptions(write_shape(name, LAYERS[name]), load_format="dummy"))
    costs, steps = count_costs(*source.build(torch.device("meta"), torch.bfloat16)), []

    def report(workload: str, seconds: float, floor: float) -> None:
        figures = {"ms": round(seconds * 1e3, 3), "floor_ms": round(floor * 1e3, 3), "share": round(floor / seconds, 2)}
        print(json.dumps({"model": name, "layers": LAYERS[name], "workload": workload} | figures), flush=True)

    seconds_for(llm, [0] * 512, 8)  # libraries set themselves up on first use
    for context in (SHORT, LONG):
        prompt = random.Random(context).choices(range(1000, 100_000), k=context)
        report(f"prompt-{context}", seconds_for(llm, prompt, 1), costs.step_seconds(card, 1, 0, context))
        steps.append(step_seconds(llm, prompt))
        report(f"decode-at-{context}", steps[-1], costs.step_seconds(card, 1, context, 1))
    print(json.dumps({"model": name, "long_step_over_short": round(steps[1] / steps[0], 3)}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(LAYERS))
    models = parser.parse_args().models
    if unknown := set(models) - set(LAYERS):
        parser.error(f"no such model: {', '.join(unknown)}. Use {' or '.join(LAYERS)}.")
    card = measure_ceilings(torch.device("cuda"), torch.bfloat16)
    print(json.dumps({"card": torch.cuda.get_device_name()} | {k: f"{v:.3e}" for k, v in card._asdict().items()}))
    for name in models:
        with start(name) as llm:
            measure(llm, name, card)


if __name__ == "__main__":
    main()
