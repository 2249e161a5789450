"""Time and memory against context length, for one sequence and random weights at a published model's shape.

    python -m benchmarks.context_length kimi-linear-48b --longest 262144
    python -m benchmarks.context_length deepseek-v2-lite --longest 131072

The longest prompt is computed once. Decoding at shorter contexts starts from its cached prefix.
"""

import argparse
import random
import time
from unittest import mock

import torch

from benchmarks.shapes import SHAPES, write_shape
from latentserve import LLM, SamplingParams
from latentserve.protocol.request import Update

CONTEXTS = (128, 8192, 32768, 65536, 131072, 262144)
PROMPTS = (512, 32768, 65536)  # computed from nothing, as the longest is
LEAD_IN, TIMED_TOKENS = 8, 128


def start(model: str, longest: int, layers: int | None = None, **options: object) -> LLM:
    length = longest + LEAD_IN + TIMED_TOKENS
    return LLM(
        write_shape(model, layers), load_format="dummy", skip_tokenizer_init=True, max_model_len=length, **options
    )


def token_times(llm: LLM, prompt: list[int], new_tokens: int) -> list[float]:
    """When each new token arrived, in seconds after the request."""
    step, times, begun = llm._core.step, [], time.perf_counter()

    def timed_step() -> list[Update]:
        updates = step()
        times.extend(time.perf_counter() - begun for _ in updates)
        return updates

    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    with mock.patch.object(llm._core, "step", timed_step):
        llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return times


def report_prefill(llm: LLM, length: int) -> list[int]:
    """Returns the prompt."""
    prompt = random.choices(range(llm._core.info.vocab_size), k=length)
    torch.cuda.reset_peak_memory_stats()
    at_rest = torch.cuda.memory_allocated()
    (seconds,) = token_times(llm, prompt, 1)
    working = (torch.cuda.max_memory_allocated() - at_rest) / 2**20
    print(f"prompt  {length:7}: {seconds * 1e3:8.1f} ms, peak {working:.0f} MiB beyond weights and cache", flush=True)
    return prompt


def report_decode(llm: LLM, prompt: list[int], context: int) -> None:
    # With one token more, the prompt starts at the snapshot that a long prompt leaves every 8192 tokens.
    times = token_times(llm, prompt[: context + 1], LEAD_IN + TIMED_TOKENS)
    step = (times[-1] - times[LEAD_IN - 1]) / TIMED_TOKENS
    print(f"context {context:7}: {step * 1e3:8.3f} ms a token, the first after {times[0] * 1e3:.0f} ms", flush=True)


def measure(llm: LLM, longest: int) -> None:
    token_times(llm, [0] * min(512, longest), LEAD_IN)
    prompt = report_prefill(llm, longest)
    for context in CONTEXTS:
        if context <= longest:
            report_decode(llm, prompt, context)
    for length in PROMPTS:
        if length < longest:
            report_prefill(llm, length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=sorted(SHAPES))
    parser.add_argument("--longest", type=int, default=131072)
    parser.add_argument("--layers", type=int)
    args = parser.parse_args()
    print(f"{args.model} on {torch.cuda.get_device_name()}")
    with start(args.model, args.longest, args.layers) as llm:
        measure(llm, args.longest)


if __name__ == "__main__":
    main()
