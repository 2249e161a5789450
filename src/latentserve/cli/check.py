"""`latentserve check`: the built-in models on the kernels, against the same weights on the float32 references."""

import argparse
import logging
import math
import platform
import random
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentserve.errors import ConfigError
from latentserve.frontend.llm import LLM
from latentserve.frontend.outputs import RequestOutput
from latentserve.models.builtin import CONFIGS, write_checkpoint
from latentserve.sampling_params import SamplingParams
from latentserve.version import __version__


class Case(NamedTuple):
    config: dict[str, Any]
    options: dict[str, Any]
    limits: tuple[float, float, float]  # on the error of a logprob: median, 99th percentile, largest


# The limits are 2 to 3 times what the references show when they round as the kernels do. In bfloat16 that is 0.005
# at the median and 0.02 at 99%; past an indexer's top-k, where FP8 keys swap some selections, 0.017 and 0.11; with FP8
# activations, 0.045 and 0.19. The largest errors come from swapped experts. Attention that is lost costs 0.4 and 1.5.
DENSE, SELECTING, FP8 = (0.012, 0.06, 0.4), (0.03, 0.25, 0.6), (0.11, 0.45, 0.9)
CASES = {
    "mla": Case(CONFIGS["mla"], {}, DENSE),
    "sparse": Case(CONFIGS["sparse"], {}, SELECTING),
    "kda": Case(CONFIGS["kda"], {}, DENSE),
    "compressed": Case(CONFIGS["compressed"], {}, SELECTING),
    "gqa": Case(CONFIGS["gqa"], {}, DENSE),
    "mla-fp8": Case(CONFIGS["mla"], {"quantization": "fp8", "kv_cache_dtype": "fp8"}, FP8),
}
ENGINE = {"skip_tokenizer_init": True, "max_model_len": 1024, "max_num_seqs": 24, "max_num_batched_tokens": 512}
ENGINE |= {"num_gpu_blocks_override": 256, "enable_prefix_caching": False}
# Prompt lengths. Each batch size has its own GEMM kernels, and the long prompts pass the indexers' top-k.
BATCHES = [(700,), (1, 17, 600), tuple(range(5, 700, 35))]
NEW_TOKENS = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="these models (default: all)")


def run(args: argparse.Namespace) -> None:
    logging.getLogger("latentserve").setLevel(logging.WARNING)
    print(f"latentserve {__version__}, Python {platform.python_version()}, torch {torch.__version__}", flush=True)
    layout, failed = _use_all_gpus(), []
    print(
        f"\n{'error of logprobs':22}{'tokens':>6}", *(f"{f'{name} (limit)':>16}" for name in ("median", "99%", "max"))
    )
    for name in args.only:
        case = CASES[name]
        with TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), case.config)
            with LLM(folder, dtype="bfloat16", **ENGINE | case.options | layout) as llm:
                results = generate(llm, case.config["vocab_size"], BATCHES, NEW_TOKENS)
            prefill, decode = errors_from_float32(folder, case.options, results)
        if not all([report(f"{name} prefill", prefill, case.limits), report(f"{name} decode", decode, case.limits)]):
            failed.append(name)
    if failed:
        sys.exit(f"\nFAILED: {', '.join(failed)}. Do not trust such models on this machine, and report this output.")
    print("\nPASSED: the kernels agree with float32 to within rounding.")


def _use_all_gpus() -> dict[str, Any]:
    """Prints what the kernels will run on, and returns the options that give every GPU a rank."""
    if not torch.cuda.is_available():
        raise ConfigError("PyTorch finds no GPU, so nothing was checked. Check the driver, and that torch has CUDA.")
    driver = subprocess.getoutput("nvidia-smi --id=0 --query-gpu=driver_version --format=csv,noheader")
    print(f"Triton {version('triton')}, CUDA {torch.version.cuda}, driver {driver}")
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    for index, card in enumerate(cards):
        print(f"GPU {index}: {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB")
    tensor = math.gcd(len(cards), 8)
    return {"tensor_parallel_size": tensor, "data_parallel_size": len(cards) // tensor}


def generate(llm: LLM, vocab: int, batches: Sequence[Sequence[int]], new_tokens: int) -> list[RequestOutput]:
    tokens, results = random.Random(0), []
    params = SamplingParams(max_tokens=new_tokens, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    for lengths in batches:
        prompts = [tokens.choices(range(vocab), k=length) for length in lengths]
        results += llm.generate(prompts, params, use_tqdm=False)
    return results


def errors_from_float32(folder: str, options: dict[str, Any], results: list[RequestOutput]) -> tuple[Tensor, Tensor]:
    """How far the logprobs of prompt tokens, and of generated ones, are from those of a float32 prefill."""
    texts = [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results]
    with LLM(folder, dtype="float32", **ENGINE | options) as llm:
        exact = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    prefill, decode = [], []
    for text, result, scored in zip(texts, results, exact, strict=True):
        prompt, wanted = len(result.prompt_token_ids), scored.prompt_logprobs or []
        prefill += _differences(text, result.prompt_logprobs or [], wanted)
        decode += _differences(text[prompt:], result.outputs[0].logprobs or [], wanted[prompt:])
    return torch.tensor(prefill), torch.tensor(decode)


def _differences(tokens: list[int], found: Sequence[Any], wanted: Sequence[Any]) -> list[float]:
    """The first token of a prompt has no logprob."""
    return [abs(got[tokens[i]].logprob - wanted[i][tokens[i]].logprob) for i, got in enumerate(found) if got]


def report(label: str, errors: Tensor, limits: Sequence[float]) -> bool:
    """Prints a row of the table, and returns whether it passes. A NaN fails."""
    pairs = list(zip(errors.quantile(torch.tensor([0.5, 0.99, 1.0])).tolist(), limits, strict=True))
    passed = all(found <= limit for found, limit in pairs)
    cells = (f"{found:8.4f} ({limit:.3f})" for found, limit in pairs)
    print(f"{label:22}{len(errors):6}", *cells, " ok" if passed else " FAILED", flush=True)
    return passed
