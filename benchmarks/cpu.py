"""The default model on the CPU in float32, beside transformers' `generate`.

python -m benchmarks.cpu
"""

import time
from collections.abc import Callable

import torch
import transformers

from latentserve import LLM, SamplingParams
from latentserve.options import DEFAULT_MODEL

CASES = [(1, 32, 32), (1, 512, 16), (8, 32, 16)]  # requests, prompt tokens, new tokens


def seconds(work: Callable[..., object], *args: object, **kwargs: object) -> float:
    begun = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - begun


def main() -> None:
    peer = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    with LLM(device="cpu", dtype="float32") as llm:
        for requests, prompt, new in CASES:
            params, times = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True), []
            for _ in range(3):
                ids = torch.randint(1000, 30000, (requests, prompt))
                ours = seconds(
                    llm.generate, [{"prompt_token_ids": row} for row in ids.tolist()], params, use_tqdm=False
                )
                options = {"attention_mask": torch.ones_like(ids), "min_new_tokens": new, "max_new_tokens": new}
                times.append((ours, seconds(peer.generate, ids, do_sample=False, **options)))
            ours, theirs = map(min, zip(*times, strict=True))
            print(f"{requests} x ({prompt} + {new}) tokens: {ours:.2f} s, transformers {theirs:.2f} s")


if __name__ == "__main__":
    main()
