"""Sparse MLA's shortcuts against its plain form, in which every token gathers the rows that it selected."""

import pytest
import torch

from benchmarks.shapes import write_shape
from latentserve import LLM, SamplingParams
from latentserve.layers.sparse_attention import SparseMLA
from latentserve.ops.sparse import widen
from tests.support.checkpoints import random_prompts
from tests.support.tiny import assert_same, run, tiny_llm

PARAMS = SamplingParams(temperature=0, max_tokens=8, logprobs=0, prompt_logprobs=0, ignore_eos=True)


@pytest.mark.parametrize("kind", ["sparse", "pooled"])
def test_a_mask_changes_no_logprob(kind, monkeypatch, poisoned_memory):
    prompts = random_prompts(3, 18, 90)
    with tiny_llm(kind, max_num_batched_tokens=50) as llm:
        expected = run(llm, prompts, PARAMS)
        monkeypatch.setattr(SparseMLA, "_masks", lambda *_: True)
        assert_same(run(llm, prompts, PARAMS), expected)


@pytest.mark.parametrize("kind", ["sparse", "pooled", "compressed"])
def test_widening_an_eight_bit_cache_changes_no_logprob(kind, monkeypatch, poisoned_memory):
    """With no room for a copy, with room for some of a step's contexts, and with room for all."""
    prompts, results = random_prompts(3, 18, 300, 40, 90), []
    with tiny_llm(kind, kv_cache_dtype="fp8", enable_prefix_caching=False, max_num_batched_tokens=120) as llm:
        for room in (0, 1 << 14, 1 << 29):
            monkeypatch.setattr(widen, "SCRATCH_BYTES", room)
            results.append(run(llm, prompts, PARAMS))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "heads", "cache"), [("deepseek-v3.2", 16, "fp8"), ("glm-5.3", 8, "auto"), ("glm-5.3-flash", 16, "auto")]
)
def test_a_ranks_shortcuts_stay_near_gathering_and_compile_nothing(name, heads, cache, monkeypatch):
    from triton import knobs

    def logprobs(llm):
        results = [run(llm, [prompt], PARAMS)[0] for prompt in prompts]
        return [torch.tensor([next(iter(each.values())).logprob for each in r.prompt_logprobs[1:]]) for r in results]

    # Masked, then gathered with splits; and a reply that leaves the graphs without an indexer after four tokens.
    prompts, compiled = random_prompts(8192 + 300, 2044), []
    overrides = {"num_attention_heads": heads, "num_key_value_heads": heads, "moe_intermediate_size": 256}
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 16384, "max_num_seqs": 4}
    options |= {"num_gpu_blocks_override": 512, "snapshot_memory_gb": 0.1, "hf_overrides": overrides}
    with LLM(write_shape(name, layers=4), kv_cache_dtype=cache, **options) as llm:
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook["repr"]))
        found, [reply] = logprobs(llm), run(llm, prompts[1:], PARAMS)
        assert not compiled
        monkeypatch.setattr(SparseMLA, "_masks", lambda *_: False)
        prompts[1] += reply.outputs[0].token_ids
        gathered = logprobs(llm)
    assert (found[0] - gathered[0])[2048:].abs().quantile(0.9) < 0.05
    decoded = torch.tensor([next(iter(each.values())).logprob for each in reply.outputs[0].logprobs])
    assert (decoded - gathered[1][-8:]).abs().max() < 0.2
