"""What speculation costs and gains.

    python -m benchmarks.speculation steps    # a step with drafts against a plain one; dummy weights, on a GPU
    python -m benchmarks.speculation steps --model deepseek-v4-flash-0731 --rank-of 4    # DSpark on one rank
    python -m benchmarks.speculation ngram    # copying and editing a text with the default model, on one CPU thread

Dummy weights accept no drafts, so `steps` shows costs only. One rank of several computes as much as a real one, and
sends nothing.
"""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.shapes import SHAPES, write_shape
from benchmarks.workloads import model_folder
from latentserve import LLM, SamplingParams

LEAD_IN = 16  # a step's time is from the difference of two runs, so that the prompt and the last steps drop out
DRAFTS = {"mtp": (1, 3), "dspark": (2, 5, 7)}
TEXT = (
    "The harbour at Saltmarsh opens at six in the morning, when the first boats come back from the northern banks. "
    "Anna weighs each catch on the old brass scale and writes the figure in a green ledger. By eight o'clock the "
    "buyers have arrived from the city, and the auction begins under the iron roof. Prices are highest on Friday and "
    "lowest after a calm week, when every crew has done well. In the afternoon Anna checks the ice, pays the crews "
    "and telephones the weather station. If a storm is coming, she raises a red flag on the pier, and nobody sails "
    "until it has been taken down again."
)
TASKS = {
    "copy": f"Repeat the following text exactly, word for word.\n\n{TEXT}",
    "edit": f"Repeat the following text, but replace the name Anna with Maria.\n\n{TEXT}",
}


def step_seconds(llm: LLM, sequences: int, context: int, steps: int) -> float:
    vocabulary = range(llm._core.info.vocab_size)
    prompts = [{"prompt_token_ids": random.choices(vocabulary, k=context)} for _ in range(sequences)]

    def seconds(tokens: int) -> float:
        begun = time.perf_counter()
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False)
        return time.perf_counter() - begun

    short = min(seconds(LEAD_IN) for _ in range(3))
    return (seconds(LEAD_IN + steps) - short) / steps


def break_even(cost: float, drafts: int) -> float:
    """The chance of accepting each draft at which a step yields `cost` tokens: 1 + r + ... + r^drafts."""
    rates = np.linspace(0, 1, 1001)
    return float(np.interp(cost, sum(rates**power for power in range(drafts + 1)), rates, right=np.nan))


def compare_steps(
    model: str, layers: int | None, rank_of: int, drafts: list[int] | None, batches: list[int], context: int, steps: int
) -> None:
    """With the checkpoint's own drafter."""
    method = "dspark" if "dspark_block_size" in SHAPES[model] else "mtp"
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": max(batches)}
    options |= {"max_model_len": context + LEAD_IN + steps, "max_num_batched_tokens": 1024}
    options |= {"num_gpu_blocks_override": max(batches) * (options["max_model_len"] // 64 + 1)}
    if method == "dspark":
        # The rank's vocabulary is a share of the model's, but a real rank reads the whole Markov table.
        rank = SHAPES[model]["dspark_markov_rank"] * rank_of
        options["hf_overrides"] = {"dspark_markov_rank": rank, "dspark_noise_token_id": 2}
    folder, plain = model_folder(Path(write_shape(model, layers)), None, rank_of), {}
    for count in (0, *(drafts or DRAFTS[method])):
        config = {"method": method, "num_speculative_tokens": count, "back_off": False} if count else None
        with LLM(folder, speculative_config=config, **options) as llm:
            for batch in batches:
                seconds = step_seconds(llm, batch, context, steps)
                cost, stats = seconds / plain.setdefault(batch, seconds), llm._core.stats()
                line = f"{batch} sequences, {count} drafts: {seconds * 1e3:.3f} ms a step"
                if count:
                    line += f", {cost:.3f} plain steps, even at an acceptance rate of {break_even(cost, count):.2f}"
                    line += f" ({stats.accepted_draft_tokens} of {stats.draft_tokens} accepted)"
                print(line, flush=True)


def compare_ngram(drafts: int, repeats: int) -> None:
    """In the process's CPU time, prompt included, which other load on the machine disturbs least."""
    torch.set_num_threads(1)
    options = {"device": "cpu", "max_model_len": 1024, "num_gpu_blocks_override": 16, "enable_prefix_caching": False}
    config = {"method": "ngram", "num_speculative_tokens": drafts}
    engines = LLM(**options), LLM(speculative_config=config, **options)
    for task, request in TASKS.items():
        best, texts = [float("inf")] * 2, set()
        for _ in range(repeats):
            for index, llm in enumerate(engines):
                begun = time.process_time()
                [result] = llm.chat(
                    [{"role": "user", "content": request}], SamplingParams(temperature=0, max_tokens=160), False
                )
                best[index] = min(best[index], time.process_time() - begun)
                texts.add(result.outputs[0].text)
        print(
            f"{task}: {len(result.outputs[0].token_ids)} tokens in {best[0]:.2f} s plain and "
            f"{best[1]:.2f} s with ngram, {best[0] / best[1]:.2f} times as fast, "
            f"{'the same' if len(texts) == 1 else 'ANOTHER'} text",
            flush=True,
        )
    stats = engines[1]._core.stats()
    print(f"{stats.accepted_draft_tokens} of {stats.draft_tokens} drafts accepted")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    steps = commands.add_parser("steps")
    steps.add_argument("--model", choices=sorted(SHAPES), default="glm-4.7-flash")
    steps.add_argument("--layers", type=int)
    steps.add_argument("--rank-of", type=int, default=1, help="time one of this many tensor-parallel ranks")
    steps.add_argument("--drafts", type=int, nargs="+")
    steps.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    steps.add_argument("--context", type=int, default=128)
    steps.add_argument("--steps", type=int, default=128)
    steps.set_defaults(run=compare_steps)
    ngram = commands.add_parser("ngram")
    ngram.add_argument("--drafts", type=int, default=8)
    ngram.add_argument("--repeats", type=int, default=3)
    ngram.set_defaults(run=compare_ngram)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)
