"""The step loop runs with the cycle collector held back, and must not need it."""

import gc

import pytest
import torch

from latentserve import SamplingParams
from tests.support.checkpoints import random_prompts
from tests.support.tiny import KINDS, run, tiny_llm


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_steps_leave_no_tensor_in_a_cycle(kind, device):
    drafts = {"method": "ngram" if kind in ("grouped", "delta", "depth") else "mtp"}
    params = SamplingParams(max_tokens=4, top_p=0.9, logprobs=1, prompt_logprobs=1, presence_penalty=1)
    with tiny_llm(kind, device=device, speculative_config=drafts, async_scheduling=True) as llm:
        run(llm, random_prompts(20), params)  # imports leave cycles
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        try:
            run(llm, random_prompts(3, 260), params)
            gc.collect()
            assert not any(type(each) is torch.Tensor for each in gc.garbage)
        finally:
            gc.set_debug(0)
            gc.garbage.clear()


def test_a_large_batch_sets_off_no_collection(monkeypatch):
    params, thresholds = SamplingParams(max_tokens=8, ignore_eos=True), gc.get_threshold()
    with tiny_llm("grouped", max_num_seqs=256, num_gpu_blocks_override=256, async_scheduling=True) as llm:
        counts, step = [], llm._core.step
        gc.collect()
        monkeypatch.setattr(llm._core, "step", lambda: counts.append(gc.get_stats()) or step())
        run(llm, random_prompts(*[1] * 256), params)
    assert len(counts) >= 8 and counts[0] == counts[-1]
    assert gc.get_threshold() == thresholds
