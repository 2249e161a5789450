"""Each family against transformers, in the published config dialect and in the one that transformers saves."""

import pytest
import torch
import transformers

from benchmarks.shapes import shape
from latentserve import LLM, SamplingParams
from latentserve.models.raw_config import RawConfig
from latentserve.models.registry import read_architecture
from latentserve.options import DEFAULT_MODEL
from tests.support.checkpoints import errors, generate, random_prompts, write_checkpoint
from tests.support.families import FAMILIES


@pytest.mark.parametrize("published", [True, False], ids=["published", "saved"])
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_transformers(tmp_path, family, published):
    checkpoint = write_checkpoint(tmp_path, FAMILIES[family], published)
    with checkpoint.llm(max_num_batched_tokens=50) as llm:
        prompts = random_prompts(1, 17, 140)
        checkpoint.assert_matches(generate(llm, prompts, prompt_logprobs=0))
        again = generate(llm, prompts)
        checkpoint.assert_matches(again)
        assert [result.num_cached_tokens for result in again] == [0, 0, 128]


@pytest.mark.parametrize("family", ["glm-4.7-flash", "smollm2"])
def test_bfloat16_on_the_cpu_is_close(tmp_path, family):
    checkpoint = write_checkpoint(tmp_path, FAMILIES[family])
    with checkpoint.llm(dtype="bfloat16") as llm:
        (result,) = generate(llm, random_prompts(70), prompt_logprobs=0)
    assert errors(result, checkpoint.logprobs([*result.prompt_token_ids, *result.outputs[0].token_ids])).median() < 0.05


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the engine's own tests run the kernels")
@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize("family", ["deepseek-v3", "smollm2"])
def test_a_whole_model_on_interpreted_kernels(tmp_path, family):
    pytest.importorskip("triton")
    checkpoint = write_checkpoint(tmp_path, FAMILIES[family])
    with checkpoint.llm(max_num_batched_tokens=20) as llm:
        llm._core.executor._started.runner.kernels = True
        checkpoint.assert_matches(generate(llm, random_prompts(22), max_tokens=1))


@pytest.mark.parametrize(
    ("name", "scale"),
    [("deepseek-v2-lite", 0.1147214), ("deepseek-v3", 0.1352338), ("kimi-k2", 0.1308608), ("glm-4.7-flash", 0.0625)],
)
def test_softmax_scale_of_the_published_models(name, scale):
    attention = read_architecture(RawConfig(shape(name))).attention
    assert attention.scale == pytest.approx(scale, abs=1e-7) and attention.rope.magnitude == 1


def test_the_default_model_writes_what_transformers_writes():
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    with LLM(dtype="float32", max_model_len=256, num_gpu_blocks_override=8) as llm:
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    expected = oracle.generate(**inputs, do_sample=False, max_new_tokens=24)[0].tolist()
    assert [*result.prompt_token_ids, *result.outputs[0].token_ids] == expected
    assert result.outputs[0].text == tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
