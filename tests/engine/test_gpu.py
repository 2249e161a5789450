"""What only a GPU shows: graphs, steps that overlap, and kernels compiled ahead."""

import pytest
import torch

from latentserve import SamplingParams
from tests.support.checkpoints import errors, generate, random_prompts, write_checkpoint
from tests.support.families import FAMILIES

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "max_num_batched_tokens": 100}


@pytest.fixture(scope="module", params=["glm-4.7-flash", "llama3"])
def checkpoint(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), FAMILIES[request.param])


def pages_of(llm):
    """Each layer's cache, as [pages, tokens, width]."""
    return [
        tensor.view(torch.bfloat16).unflatten(1, (64, -1)) for tensor in llm._core.executor._started.runner.cache.paged
    ]


def test_preempted_overlapped_and_padded_steps_on_unwritten_memory(checkpoint):
    with checkpoint.llm(**ON_GPU, num_gpu_blocks_override=9) as llm:
        for tensor in pages_of(llm):
            tensor.fill_(torch.nan)
        prompts = random_prompts(1, 17, 60, 64, 129, 5, 190)
        for result in generate(llm, prompts, 80, prompt_logprobs=0) + generate(llm, prompts[::-1], 20):
            found = errors(result, checkpoint.logprobs([*result.prompt_token_ids, *result.outputs[0].token_ids]))
            assert found.isfinite().all() and found.median() < 0.05
        assert llm._core.stats().preemptions > 0


def test_graphs_and_overlap_change_no_bit(checkpoint):
    prompts, outputs = random_prompts(9, 70, 3, 16), []
    for options in ({}, {"enforce_eager": True, "async_scheduling": False}):
        with checkpoint.llm(**ON_GPU, **options) as llm:
            results = generate(llm, prompts, 70, temperature=1.0, seed=3)
            outputs.append([(result.outputs[0].token_ids, result.outputs[0].cumulative_logprob) for result in results])
    assert outputs[0] == outputs[1]


def test_three_requests_in_a_graph_of_four_change_no_other_byte(checkpoint):
    with checkpoint.llm(**ON_GPU, num_gpu_blocks_override=3) as llm:
        for tensor in pages_of(llm):
            tensor.fill_(7.0)
        generate(llm, random_prompts(5, 5, 5), max_tokens=4)
        for tensor in pages_of(llm):
            assert (tensor[:, 8:] == 7).all() and (tensor[:, :8] != 7).any(-1).all()


def test_nothing_compiles_after_the_start(checkpoint, monkeypatch):
    from triton import knobs

    with checkpoint.llm(**ON_GPU) as llm:
        compiled = []
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(hook["repr"]))
        params = [
            SamplingParams(max_tokens=5, top_k=9, top_p=0.9, min_p=0.01, n=3),
            SamplingParams(max_tokens=9, repetition_penalty=1.2, logit_bias={3: 1.0}, min_tokens=2, stop_token_ids=[4]),
            SamplingParams(max_tokens=3, temperature=0, logprobs=3, prompt_logprobs=2),
        ]
        for lengths in ([1, 2, 3], [16, 17, 300], [33, 99, 101], [2, 500, 7]):
            prompts = [{"prompt_token_ids": prompt} for prompt in random_prompts(*lengths)]
            llm.generate(prompts, params, use_tqdm=False)
            llm.generate(prompts[1], params[2], use_tqdm=False)
        assert not compiled


def test_float32_on_the_gpu_is_exact(checkpoint):
    with checkpoint.llm(device="cuda") as llm:
        checkpoint.assert_matches(generate(llm, random_prompts(1, 70), prompt_logprobs=0))
