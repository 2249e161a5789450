"""The time to the first token after a long prefix: computed, cached on the device, and fetched from host memory.

    python -m benchmarks.host_tier

The cache holds one such prompt, so fetching it also moves another to the host. The weights are dummies.
"""

import argparse
import random
import time

from benchmarks.shapes import SHAPES, write_shape
from latentserve import LLM, SamplingParams

QUESTION, ANSWER = 16, 16  # tokens after the prefix


def ask(llm: LLM, prompt: list[int], tokens: int) -> tuple[float, int, tuple[list[int], float]]:
    """Seconds, cached tokens and the output."""
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    begun = time.perf_counter()
    [result] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    output = result.outputs[0]
    return time.perf_counter() - begun, result.num_cached_tokens, (output.token_ids, output.cumulative_logprob)


def time_each_way(llm: LLM, prompt: list[int], other: list[int]) -> dict[str, float]:
    llm.reset_prefix_cache()
    times = {"computed": ask(llm, prompt, 1)[0], "on the device": ask(llm, prompt, 1)[0]}
    ask(llm, other, 1)
    return times | {"from the host": ask(llm, prompt, 1)[0]}


def compare(model: str, layers: int | None, prefix: int, size: float, repeats: int) -> None:
    length = prefix + QUESTION + ANSWER
    page_size = 256 if SHAPES[model]["model_type"] == "deepseek_v4" else 64
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 16, "max_model_len": length}
    options |= {"num_gpu_blocks_override": -(-length // page_size), "kv_offloading_size": size}
    with LLM(write_shape(model, layers), **options) as llm:
        first, second = (random.choices(range(llm._core.info.vocab_size), k=prefix + QUESTION) for _ in range(2))
        computed = ask(llm, first, ANSWER)[2]
        ask(llm, second, 1)
        _, cached, fetched = ask(llm, first, ANSWER)
        print(f"{cached} tokens fetched: {'the same' if fetched == computed else 'OTHER'} tokens and log-probabilities")
        rounds = [time_each_way(llm, first, second) for _ in range(repeats)]
        times = {name: min(each[name] for each in rounds) for name in rounds[0]}
        for name, seconds in times.items():
            print(f"{name}: {seconds * 1e3:.1f} ms, {times['computed'] / seconds:.1f} times as fast", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=sorted(SHAPES), default="deepseek-v2-lite")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--prefix", type=int, default=32768)
    parser.add_argument("--size", type=float, default=2, help="GiB of host memory")
    parser.add_argument("--repeats", type=int, default=3, help="the best of this many runs counts")
    compare(**vars(parser.parse_args()))
