"""NaN in the model fails the requests that meet it, and no others."""

import pytest
import torch

from latentserve import LLM, SamplingParams, StructuredOutputsParams
from latentserve.errors import ModelError
from latentserve.protocol.request import CoreRequest
from tests.server.harness import TINY, write_model
from tests.speculation.scripts import speculative
from tests.support.tiny import tiny_llm

BAD = 7  # the token whose weights are broken


def decoder_of(llm):
    return llm._core.executor._started.runner.decoder


def outputs(core, prompts):
    tokens = {id: [] for id in prompts}
    for id, prompt in prompts.items():
        core.add(CoreRequest(id, prompt, 4))
    while core.has_work:
        for update in core.step():
            tokens[update.id] += ["failed"] if update.model_at_fault else update.token_ids
    return tokens


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "method"),
    [("grouped", "ngram"), ("latent", None), ("sparse", "mtp"), ("delta", None), ("compressed", None)],
)
def test_neighbours_and_those_who_share_its_prefix_are_unharmed(device, kind, method, caplog):
    stem = torch.randint(8, 256, (260,)).tolist()
    prompts = {0: [*stem, 9, BAD], 1: [*stem, 10], 2: [11, 12]}
    options = {"device": device, "async_scheduling": True, "speculative_config": method and speculative(method, 2)}
    with tiny_llm(kind, max_num_seqs=3, long_prefill_token_threshold=0, **options) as llm:
        core, sound = llm._core, {id: prompts[id] for id in (1, 2)}
        expected = outputs(core, sound)
        assert BAD not in expected[1] + expected[2]
        llm.reset_prefix_cache()
        with torch.inference_mode():
            decoder_of(llm).embedding[BAD] = torch.nan
        got = outputs(core, prompts)
        again = outputs(core, sound)  # in the slot and pages that held NaN
        assert got.pop(0) == ["failed"]
        if device == "cpu":
            assert got == again == expected
        assert not any("failed" in tokens for tokens in (*got.values(), *again.values()))
        assert (core.stats().non_finite, core.stats().cache_usage) == (1, 0)
    assert caplog.text.count("logits are NaN or infinite, with 262 tokens of prompt and 0 of output") == 1


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(write_model(tmp_path_factory.mktemp("model")), **TINY) as loaded:
        yield loaded


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0, "logprobs": 2},
        {"top_p": 0.5, "top_k": 3, "repetition_penalty": 2.0, "logit_bias": {BAD: -100}},
        {"min_tokens": 2, "stop_token_ids": [BAD]},
        {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])},
    ],
)
def test_no_stage_of_sampling_hides_one_broken_logit(llm, monkeypatch, fields, value):
    logits = decoder_of(llm).logits
    monkeypatch.setattr(decoder_of(llm), "logits", lambda rows: logits(rows).index_fill(1, torch.tensor(BAD), value))
    with pytest.raises(ModelError, match="NaN or infinite"):
        llm.generate("a", SamplingParams(max_tokens=2, **fields), use_tqdm=False)
    monkeypatch.undo()
    assert llm.generate("a", SamplingParams(max_tokens=2, **fields), use_tqdm=False)[0].outputs[0].token_ids


def test_prompt_logprobs_are_checked_too(llm, monkeypatch):
    logits = decoder_of(llm).logits
    monkeypatch.setattr(decoder_of(llm), "logits", lambda rows: logits(rows) * (torch.nan if len(rows) > 1 else 1))
    assert llm.generate([[1, 2, 3]], SamplingParams(max_tokens=2), use_tqdm=False)
    with pytest.raises(ModelError, match="NaN or infinite"):
        llm.generate([[1, 2, 3]], SamplingParams(max_tokens=2, prompt_logprobs=0), use_tqdm=False)
