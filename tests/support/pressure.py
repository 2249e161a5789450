"""A model with compressed attention on the GPU, in too small a cache that starts out full of NaN."""

import torch

from tests.support.checkpoints import errors, generate, random_prompts


def errors_under_pressure(checkpoint, options, monkeypatch):
    """Each request's logprob errors, through graphs, preemption and a prefix hit. Nothing may compile meanwhile."""
    from triton import knobs

    on_gpu = {"device": "cuda", "dtype": "bfloat16", "max_num_batched_tokens": 100, "snapshot_memory_gb": 0.01}
    with checkpoint.llm(**on_gpu, **options, num_gpu_blocks_override=4) as llm:
        cache, compiled = llm._core.executor._started.runner.cache, []
        for tensor in cache.paged + cache.slotted:
            tensor.view(torch.uint8).fill_(255)
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook["repr"]))
        prompts = random_prompts(1, 230, 120, 300)
        results = generate(llm, prompts, 60, prompt_logprobs=0) + generate(llm, prompts[::-1], 60)
        assert llm._core.stats().preemptions > 0 and results[4].num_cached_tokens == 256 and not compiled
    return [errors(each, checkpoint.logprobs([*each.prompt_token_ids, *each.outputs[0].token_ids])) for each in results]
