"""Compares DSpark's first block of drafts with `draft` in a conformance checkpoint's expected.json.

Usage: check_drafts.py CHECKPOINT... [--options JSON]. In float32 the tokens must be equal, and with one rank also their
logprobs. In bfloat16 a near tie may part the two, so logprobs are compared up to the first token that differs.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from latentserve import LLM, SamplingParams
from latentserve.runner.block_drafter import BlockProposer
from latentserve.scheduler.scheduler import Scheduler

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.5}


def first_block(llm: LLM, prompt: list[int]) -> tuple[int, list[int], list[torch.Tensor]]:
    """The first output token, the drafts after it, and their logprobs if the drafter runs eagerly in this process."""
    drafts, logprobs, finish, sample = [], [], Scheduler.finish, BlockProposer._sample

    def noted_finish(scheduler: Scheduler, step: Any, result: Any) -> Any:
        drafts.extend(result.drafts.values())
        return finish(scheduler, step, result)

    def noted_sample(proposer: BlockProposer, logits: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        logprobs.append(logits[0].log_softmax(0))
        return sample(proposer, logits, *rest)

    with (
        mock.patch.object(Scheduler, "finish", noted_finish),
        mock.patch.object(BlockProposer, "_sample", noted_sample),
    ):
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
        [result] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return result.outputs[0].token_ids[0], drafts[0], logprobs


def check(folder: Path, options: dict[str, Any]) -> bool:
    defaults = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "max_model_len": 2048}
    options = defaults | {"max_num_seqs": 4, "num_gpu_blocks_override": 64, "snapshot_memory_gb": 0.1} | options
    equal, total, errors = 0, 0, []
    with LLM(str(folder), speculative_config={"method": "dspark", "back_off": False}, **options) as llm:
        for case in json.loads((folder / "expected.json").read_text()):
            anchor, drafts, logprobs = first_block(llm, case["prompt"])
            expected = case["draft"]
            total += len(expected["tokens"])
            for index, token in enumerate(expected["tokens"] if anchor == case["output"][0] else ()):
                if logprobs:
                    errors.append(abs(logprobs[index][token].item() - expected["logprobs"][index]))
                if drafts[index] != token:
                    break
                equal += 1
    needed = total if options["dtype"] == "float32" else total // 2
    passed = equal >= needed and all(error <= TOLERANCES[options["dtype"]] for error in errors)
    compared = f", logprobs within {max(errors):.1e}" if errors else ""
    print(f"{folder.name}: {equal} of {total} drafts equal{compared}: {'PASS' if passed else 'FAIL'}")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--options", type=json.loads, default={})
    args = parser.parse_args()
    sys.exit(sum(not check(folder, args.options) for folder in args.checkpoints))
