"""Compares DSpark's first block of drafts with `draft` in a conformance checkpoint's expected.json.

Usage: check_drafts.py CHECKPOINT... [--options JSON]. In float32 the tokens must be equal, and with one rank also their
logprobs. In bfloat16, which needs one rank, near ties may flip, so only the logprobs' median error is judged.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch

from latentserve import LLM, SamplingParams
from latentserve.runner.block_drafter import BlockProposer
from latentserve.scheduler.scheduler import Scheduler

FLOAT32_MOST_ERROR, BFLOAT16_MEDIAN_ERROR = 1e-3, 0.3  # the conformance check's, for quantised models
OPTIONS = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "enforce_eager": True}
OPTIONS |= {"max_model_len": 2048, "max_num_seqs": 4, "num_gpu_blocks_override": 64, "snapshot_memory_gb": 0.1}


def first_block(llm: LLM, case: dict[str, Any]) -> tuple[list[int], list[float]]:
    """The drafts after the first output token, and the errors of their logprobs if the drafter is in this process.

    If so, each draft follows the expected ones, so that one that differs does not spoil the rest.
    """
    reported, own, errors, expected = [], [], [], case["draft"]
    finish, sample = Scheduler.finish, BlockProposer._sample

    def noted_finish(scheduler: Scheduler, step: Any, result: Any) -> Any:
        reported.extend(filter(None, result.drafts.values()))
        return finish(scheduler, step, result)

    def guided_sample(proposer: BlockProposer, logits: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        tokens, index = sample(proposer, logits, *rest), len(own)
        if index >= len(expected["tokens"]):
            return tokens
        own.append(int(tokens[0]))
        errors.append(abs(logits[0].log_softmax(0)[expected["tokens"][index]].item() - expected["logprobs"][index]))
        return torch.full_like(tokens, expected["tokens"][index])

    params = SamplingParams(temperature=0, max_tokens=7, ignore_eos=True, logit_bias={case["output"][0]: 99.0})
    with (
        mock.patch.object(Scheduler, "finish", noted_finish),
        mock.patch.object(BlockProposer, "_sample", guided_sample),
    ):
        llm.generate({"prompt_token_ids": case["prompt"]}, params, use_tqdm=False)
    return own or reported[0], errors


def check(folder: Path, options: dict[str, Any]) -> bool:
    equal: list[bool] = []
    errors: list[float] = []
    with LLM(str(folder), speculative_config={"method": "dspark", "back_off": False}, **options) as llm:
        for case in json.loads((folder / "expected.json").read_text()):
            drafts, own_errors = first_block(llm, case)
            equal += [got == wanted for got, wanted in zip(drafts, case["draft"]["tokens"], strict=True)]
            errors += own_errors
    if options["dtype"] == "float32":
        passed = all(equal) and all(error <= FLOAT32_MOST_ERROR for error in errors)
    else:
        passed = median(errors) <= BFLOAT16_MEDIAN_ERROR
    compared = f", largest error {max(errors):.1e}, median {median(errors):.1e}" if errors else ""
    print(f"{folder.name}: {sum(equal)} of {len(equal)} drafts equal{compared}: {'PASS' if passed else 'FAIL'}")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--options", type=json.loads, default={})
    args = parser.parse_args()
    sys.exit(sum(not check(folder, OPTIONS | args.options) for folder in args.checkpoints))
