"""On the GPU, bfloat16 is as close to transformers' float32 as transformers' own bfloat16 is."""

import pytest
import torch
import transformers

from benchmarks.shapes import shape
from tests.support.checkpoints import Checkpoint, errors, generate, random_oracle, random_prompts


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["deepseek-v2-lite", "glm-4.7-flash", "smollm2-135m"])
def test_three_layers_at_real_widths(tmp_path, name):
    config = shape(name, layers=3) | {"vocab_size": 4096, "num_nextn_predict_layers": 0, "pad_token_id": None}
    random_oracle(config, "cuda").bfloat16().save_pretrained(tmp_path)
    torch.cuda.empty_cache()
    with Checkpoint(tmp_path, None).llm(device="cuda", dtype="bfloat16", max_num_batched_tokens=256) as llm:
        prompts = random_prompts(1, 70, 200, 380, vocab=4096)
        results = generate(llm, prompts, max_tokens=128, prompt_logprobs=0)
        results += generate(llm, prompts[2:3], max_tokens=300, prompt_logprobs=0)

    def logprobs(dtype):
        oracle = Checkpoint(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).cuda())
        return [oracle.logprobs([*result.prompt_token_ids, *result.outputs[0].token_ids]) for result in results]

    exact, rounded, ours, theirs = logprobs(torch.float32), logprobs(torch.bfloat16), [], []
    for result, want, peer in zip(results, exact, rounded, strict=True):
        following = torch.tensor([*result.prompt_token_ids[1:], *result.outputs[0].token_ids])[:, None]
        ours.append(errors(result, want))
        theirs.append((peer - want)[:-1].gather(1, following)[:, 0].abs())
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    for statistic in (torch.median, torch.mean):
        print(f"{name}: {statistic.__name__} error {statistic(ours):.4f}, transformers' {statistic(theirs):.4f}")
        assert statistic(ours) <= statistic(theirs)
