"""How much FP8 weights and eight-bit caches change a model's perplexity.

    python benchmarks/perplexity.py [MODEL]

The text is prose from the Python Language Reference (Python Software Foundation), which comes with Python. On a CPU the
products run in float32, so one more row rounds their inputs as the FP8 kernels do on a GPU.
"""

import argparse
import math
import platform
from contextlib import AbstractContextManager, nullcontext
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import torch

from latentserve import LLM, SamplingParams
from latentserve.ops.gemm.reference import linear
from latentserve.ops.quant.reference import quantise_input
from latentserve.ops.weight import Quantised, Weight
from latentserve.options import DEFAULT_MODEL

TOPICS = ("objects", "execmodel", "types", "import")
WINDOW = 1024


def perplexity(model: str, **options: Any) -> tuple[float, int]:
    """Over the start of each topic. Also returns the number of tokens scored."""
    llm = LLM(model, max_model_len=WINDOW + 1, max_num_seqs=len(TOPICS), **options)
    prompts = [llm.get_tokenizer().encode(" ".join(topics[topic].split()))[:WINDOW] for topic in TOPICS]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    llm.close()
    logprobs = [
        scores[token].logprob
        for prompt, result in zip(prompts, results, strict=True)
        for token, scores in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(-sum(logprobs) / len(logprobs)), len(logprobs)


def rounding_inputs() -> AbstractContextManager[object]:
    exact = linear.reference

    def rounded(x: torch.Tensor, weight: Weight, *, norm: Any = None, normed: Any = None, **rest: Any) -> torch.Tensor:
        if not isinstance(weight, Quantised):
            return exact(x, weight, norm=norm, normed=normed, **rest)
        values, scales = quantise_input.reference(x, weight, norm, normed)
        return exact(values.float() * scales.repeat_interleave(weight.block[1], 1)[:, : weight.columns], weight, **rest)

    return patch.object(linear, "reference", rounded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    baseline, tokens = perplexity(model)
    print(f"{model}, {tokens} tokens of the reference of Python {platform.python_version()}")
    print(f"{'unquantised':32} {baseline:8.3f}", flush=True)
    cases = [
        ("FP8 weights", {"quantization": "fp8"}, nullcontext()),
        ("FP8 cache", {"kv_cache_dtype": "fp8"}, nullcontext()),
        ("INT8 cache", {"kv_cache_dtype": "int8"}, nullcontext()),
    ]
    if not torch.cuda.is_available():
        cases.append(("FP8 weights and activations", {"quantization": "fp8"}, rounding_inputs()))
    for name, options, context in cases:
        with context:
            value, _ = perplexity(model, **options)
        print(f"{name:32} {value:8.3f} {value / baseline - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()
