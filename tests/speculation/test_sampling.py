"""Drafts change neither what is sampled nor how a request ends."""

import json
from collections import Counter

import pytest
import torch

from latentserve import LLM, SamplingParams, StructuredOutputsParams
from tests.speculation.scripts import speculative
from tests.support.checkpoints import random_prompts
from tests.support.tiny import assert_same, run, tiny_folder, tiny_llm
from tests.text.families import write_folder

every_path = pytest.mark.parametrize(
    ("method", "overlap_scheduling"), [("ngram", False), ("ngram", True), ("mtp", False), ("mtp", True)]
)


@every_path
def test_every_sampling_setting(scripts, method, overlap_scheduling):
    [prompt] = random_prompts(20)
    few = dict.fromkeys(range(5), 6.0)  # so that tokens repeat within a span, which the penalties must see
    settings = [
        {"temperature": 0.8, "top_p": 0.9, "top_k": 30, "min_p": 0.01, "logprobs": 3},
        {"temperature": 0, "logit_bias": few, "frequency_penalty": 0.3, "logprobs": 1},
        {"logit_bias": few, "presence_penalty": 1.5, "repetition_penalty": 1.3},
        {"logit_bias": few, "stop_token_ids": [2], "logprobs": 0},
        {"prompt_logprobs": 1, "logprobs": 0},
        *({"logit_bias": {7: 50.0}, "stop_token_ids": [7], "min_tokens": least} for least in range(3, 11)),
    ]
    params = [SamplingParams(max_tokens=24, seed=seed, **keys) for seed, keys in enumerate(settings)]
    plain = run(tiny_llm("latent"), [prompt] * len(params), params)
    for seed, result in enumerate(plain):
        scripts.add(seed, result, (5, 2, 4)[seed % 3])
    llm = tiny_llm("latent", speculative_config=speculative(method, 3), async_scheduling=overlap_scheduling)
    results = run(llm, [prompt] * len(params), params)

    assert_same(results, plain)
    assert [len(result.outputs[0].token_ids) for result in results[5:]] == list(range(4, 12))
    assert [each.keys() for each in results[4].prompt_logprobs[1:]] == [
        each.keys() for each in plain[4].prompt_logprobs[1:]
    ]
    assert scripts.accept_counts == {0, 1, 2, 3}


@pytest.fixture(scope="module")
def with_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    with open(f"{tiny_folder('latent')}/config.json") as file:
        write_folder(folder, config=json.load(file) | {"vocab_size": 512})
    return lambda **options: LLM(
        folder, load_format="dummy", device="cpu", max_model_len=256, max_num_seqs=8, **options
    )


@every_path
def test_grammars_and_stop_strings(scripts, with_tokenizer, method, overlap_scheduling):
    def constrained(seed, **keys):
        pattern = StructuredOutputsParams(regex=r"[a-c]{3}-[0-9]{4}(x|yz){3}")
        return SamplingParams(max_tokens=30, seed=seed, logprobs=0, structured_outputs=pattern, **keys)

    params = [constrained(0), constrained(1), constrained(2, ignore_eos=True), constrained(3, stop="-")]
    plain = with_tokenizer(num_gpu_blocks_override=8).generate(["Paris"] * 4, params, use_tqdm=False)
    for seed, result in enumerate(plain):
        scripts.add(seed, result, (1, 3, 99, 99)[seed], vocab=512)
    llm = with_tokenizer(
        speculative_config=speculative(method, 4), async_scheduling=overlap_scheduling, num_gpu_blocks_override=8
    )
    assert_same(llm.generate(["Paris"] * 4, params, use_tqdm=False), plain)
    assert all(result.outputs[0].finish_reason == "stop" for result in plain)
    assert max(scripts.accept_counts) == 4 and min(scripts.accept_counts) < 2


def test_the_distribution_is_the_targets():
    """A chi-squared test of three-token outputs over three tokens, against the target's own probabilities."""
    allowed, samples, prompt = (5, 6, 7), 800, [5, 6, 7, 7, 5]
    plain, expected = tiny_llm("grouped"), {(): 1.0}
    for _ in range(3):
        scored = SamplingParams(max_tokens=1, prompt_logprobs=0)
        for head, share in [expected.popitem() for _ in range(len(expected))]:
            results = run(plain, [[*prompt, *head, token] for token in allowed], scored)
            logits = [result.prompt_logprobs[-1][token].logprob for result, token in zip(results, allowed, strict=True)]
            odds = (torch.tensor(logits) / 8).softmax(0).tolist()
            expected |= {(*head, token): share * each for token, each in zip(allowed, odds, strict=True)}

    llm = tiny_llm("grouped", speculative_config=speculative("ngram", 2, prompt_lookup_min=1))
    params = SamplingParams(
        n=samples, max_tokens=3, seed=1, temperature=8, top_k=3, logit_bias=dict.fromkeys(allowed, 90.0)
    )
    seen = Counter(tuple(output.token_ids) for output in run(llm, [prompt], params)[0].outputs)
    stats = llm._core.stats()
    assert 0.1 < stats.accepted_draft_tokens / stats.draft_tokens < 0.9 and stats.drafts >= samples
    assert seen.keys() <= expected.keys() and min(expected.values()) * samples > 5
    statistic = sum((seen[tokens] - share * samples) ** 2 / (share * samples) for tokens, share in expected.items())
    assert statistic < 54.05  # the 99.9th percentile at 26 degrees of freedom
