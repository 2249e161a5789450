"""`LLM` on a tiny model with random weights."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from latentserve import LLM, SamplingParams, StructuredOutputsParams
from tests.server.harness import ENVIRONMENT, HELLO, TINY, write_model

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "max_new_tokens": 5}')
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **TINY) as loaded:
        yield loaded


@pytest.fixture(autouse=True)
def ends_clean(llm):
    yield
    assert not llm._core.has_work and llm._core.stats().cache_usage == 0


def first(results):
    return results[0].outputs[0]


def test_arguments_of_vllm_pass_only_if_they_ask_for_nothing(llm):
    assert first(llm.generate("a", GREEDY, lora_request=None)) == first(llm.generate("a", GREEDY))
    assert llm.chat(HELLO, GREEDY, chat_template_content_format="auto", tokenization_kwargs=None)
    for name, value in (("lora_request", object()), ("use_tdqm", None)):
        with pytest.raises(ValueError, match=f"{name} is not supported"):
            llm.generate("a", GREEDY, **{name: value})


def test_priorities_order_the_prompts_only_under_their_policy(llm, folder, monkeypatch):
    assert llm.generate("a", GREEDY, priority=[0])
    with pytest.raises(ValueError, match="--scheduling-policy priority"):
        llm.generate("a", GREEDY, priority=[1])
    with LLM(folder, **TINY | {"max_num_seqs": 1, "scheduling_policy": "priority"}) as ordered:
        begun, forward = [], ordered._core.executor.forward
        monkeypatch.setattr(ordered._core.executor, "forward", lambda plan: (begun.append(plan.work[0]), forward(plan)))
        results = ordered.generate([[5], [6], [7]], GREEDY, priority=[3, 0, -2])
        assert [work.token_ids for work in begun if not work.start] == [[7], [6], [5]]
        assert [result.prompt_token_ids for result in results] == [[5], [6], [7]]
        for bad in (1, [1, 2], [0.5], [2**63]):
            with pytest.raises(ValueError, match="priority must be"):
                ordered.generate("a", GREEDY, priority=bad)


def test_every_form_of_prompt_gives_the_same_result(llm):
    ids = llm.get_tokenizer().encode("Hello")
    forms = ["Hello", {"prompt": "Hello"}, {"prompt_token_ids": ids}, {"prompt_token_ids": np.array(ids)}, ids]
    results = llm.generate(forms, GREEDY) + [llm.generate(form, GREEDY, use_tqdm=False)[0] for form in forms]
    assert all(result.prompt_token_ids == ids and result.outputs == results[0].outputs for result in results)
    assert [result.prompt for result in results[:3]] == ["Hello", "Hello", None]
    assert len({result.request_id for result in results}) == 10 and llm.generate([]) == []
    output = first(results)
    assert output.text == llm.get_tokenizer().decode(output.token_ids, skip_special_tokens=True)
    assert (output.finish_reason, output.logprobs, results[0].prompt_logprobs) == ("length", None, None)


def test_logprobs_have_vllms_shape(llm):
    (result,) = llm.generate("Hello", SamplingParams(n=2, seed=1, logprobs=2, prompt_logprobs=0, max_tokens=4))
    assert result.prompt_logprobs[0] is None
    assert [list(table) for table in result.prompt_logprobs[1:]] == [[token] for token in result.prompt_token_ids[1:]]
    for output in result.outputs:
        chosen = [table[token] for table, token in zip(output.logprobs, output.token_ids, strict=True)]
        assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
        for table, entry in zip(output.logprobs, chosen, strict=True):
            assert {each.rank for each in table.values()} == {1, 2, entry.rank}
            assert isinstance(entry.decoded_token, str)


def test_choice_i_of_a_seed_is_the_request_with_that_seed_plus_i(llm):
    together = llm.generate("Hello", SamplingParams(n=3, seed=7))[0].outputs
    apart = llm.generate(["Hello"] * 3, [SamplingParams(seed=seed) for seed in (7, 8, 9)])
    assert [output.token_ids for output in together] == [result.outputs[0].token_ids for result in apart]
    assert [output.index for output in together] == [0, 1, 2]


def test_the_engines_seed_decides_unseeded_requests(folder):
    def tokens():
        with LLM(folder, **TINY, seed=3) as fresh:
            return [result.outputs[0].token_ids for result in fresh.generate(["a", "a"], SamplingParams())]

    once = tokens()
    assert once == tokens() and once[0] != once[1]


@pytest.mark.parametrize(("include", "text"), [(False, ""), (True, "##")])
def test_a_stop_string_ends_the_sequence(llm, include, text):
    (token,) = llm.get_tokenizer().encode("#")
    params = SamplingParams(logit_bias={token: 100}, stop="##", include_stop_str_in_output=include, logprobs=0)
    output = first(llm.generate("a", params))
    assert (output.text, output.token_ids, len(output.logprobs)) == (text, [token] * 2, 2)
    assert (output.finish_reason, output.stop_reason) == ("stop", "##")


def test_the_end_token_stops_unless_ignored(llm):
    bias = {llm.get_tokenizer().eos_token_id: 100}
    stopped = first(llm.generate("a", SamplingParams(logit_bias=bias)))
    assert (stopped.text, len(stopped.token_ids), stopped.finish_reason, stopped.stop_reason) == ("", 1, "stop", None)
    params = SamplingParams(logit_bias=bias, ignore_eos=True, max_tokens=2, skip_special_tokens=False)
    assert first(llm.generate("a", params)).text == llm.get_tokenizer().eos_token * 2


def test_output_is_cut_where_the_context_ends(llm):
    for max_tokens in (None, 1000):
        output = first(llm.generate([1] * 509, SamplingParams(max_tokens=max_tokens, ignore_eos=True)))
        assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_the_models_defaults_apply_when_no_parameters_are_given(llm):
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.6, max_tokens=5)
    assert max(len(result.outputs[0].token_ids) for result in llm.generate(["a"] * 8)) == 5


def test_cached_tokens_and_their_reset(llm):
    def cached(**extra):
        return llm.generate({"prompt_token_ids": list(range(100)), **extra}, GREEDY)[0].num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="other")] == [0, 64, 0]
    assert llm.reset_prefix_cache() and cached() == 0


def test_chat_is_generation_from_the_rendered_prompt(llm):
    text = llm.get_tokenizer().apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    one, two = llm.chat([HELLO, HELLO], GREEDY)
    assert one.prompt == text and one.outputs[0].token_ids == first(llm.generate(text, GREEDY)).token_ids
    assert two.outputs == llm.chat(HELLO, GREEDY)[0].outputs
    assert llm.chat(HELLO, GREEDY, chat_template="{{ messages[0].content }}!")[0].prompt == "Hello!"


def test_structured_outputs(llm):
    params = SamplingParams(n=4, structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    for result in (*llm.generate("a", params), *llm.chat(HELLO, params)):
        assert {output.text for output in result.outputs} <= {"yes", "no"}


@pytest.mark.parametrize(
    ("prompt", "fields", "words"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"prompt_token_ids": [384]}, {}, "outside the vocabulary"),
        ({"prompt_token_ids": [5, 2**70]}, {}, "outside the vocabulary"),
        ({"prompt_token_ids": [384, 5]}, {"truncate_prompt_tokens": 1}, "384 in prompt_token_ids is outside"),
        ({"prompt_token_ids": [torch.tensor(5)]}, {}, "integer token ids"),
        ({"prompt_token_ids": [1.0]}, {}, "integer"),
        ({"prompt_token_ids": [1] * 512}, {}, "maximum context length is 512"),
        ({"prompt": "a", "multi_modal_data": {}}, {}, "multi_modal_data"),
        (None, {}, "not NoneType"),
        ("a", {"logprobs": 21}, "max_logprobs"),
        ("a", {"logit_bias": {-1: 1}}, "outside the vocabulary"),
    ],
)
def test_one_bad_prompt_runs_nothing(llm, prompt, fields, words):
    queried = llm._core.stats().prefix_queried_tokens
    with pytest.raises(ValueError, match=words):
        llm.generate(["good", prompt], [GREEDY, SamplingParams(**fields)])
    assert llm._core.stats().prefix_queried_tokens == queried


def test_parameters_are_checked_again_and_must_match_the_prompts(llm):
    params = SamplingParams()
    params.top_p = 2
    with pytest.raises(ValueError, match="top_p"):
        llm.generate("a", params)
    with pytest.raises(ValueError, match="each of the 2 prompts"):
        llm.generate(["a", "b"], [GREEDY])


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_waits_for_the_step_and_leaves_the_engine_usable(llm, monkeypatch, ctrl_c):
    expected, step, finished = first(llm.generate("a", GREEDY)), llm._core.step, []

    def interrupted_step():
        if len(finished) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        finished.append(step())
        return finished[-1]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._core, "step", interrupted_step)
        llm.generate(["a"] * 20, GREEDY)
    assert len(finished) == 3 and not llm._core.has_work
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert first(llm.generate("a", GREEDY)) == expected


def test_without_a_tokenizer_then_closed(folder):
    with LLM(folder, **TINY, skip_tokenizer_init=True, trust_remote_code=True, quantization=None) as bare:
        output = first(bare.generate([1, 2], SamplingParams(logprobs=0, max_tokens=1)))
        assert output.text == "" and output.logprobs[0][output.token_ids[0]].decoded_token is None
        assert first(bare.generate([1], SamplingParams(allowed_token_ids=[7], max_tokens=2))).token_ids == [7, 7]
        for attempt in (lambda: bare.generate("a"), lambda: bare.generate([1], SamplingParams(stop="a"))):
            with pytest.raises(ValueError, match="skip_tokenizer_init"):
                attempt()
    bare.close()
    with pytest.raises(RuntimeError, match="closed"):
        bare.generate([1])


def test_an_unknown_option_is_refused_with_a_hint(folder):
    with pytest.raises(ValueError, match="Did you mean max_model_len"):
        LLM(folder, max_model_length=5)
    with pytest.raises(ValueError, match="enable_lora is not supported"):
        LLM(folder, enable_lora=True)


def test_a_bad_default_is_blamed_on_the_model(tmp_path):
    (write_model(tmp_path) / "generation_config.json").write_text('{"top_p": 2}')
    with pytest.raises(ValueError, match=r"generation_config\.json, top_p"):
        LLM(tmp_path, **TINY)
    with LLM(tmp_path, **TINY, generation_config="vllm", tokenizer=str(tmp_path)) as loaded:
        assert loaded.get_default_sampling_params() == SamplingParams()


def test_imports_stay_apart(folder):
    program = f"""
import sys, latentserve
assert not {{"torch", "tokenizers"}} & sys.modules.keys()
latentserve.LLM({str(folder)!r}, **{TINY}).chat({HELLO})
assert not {{"fastapi", "uvicorn", "msgspec", "pydantic", "prometheus_client", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=ENVIRONMENT)
    program = "import sys, latentserve.cli.serve, latentserve.server.http; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, env=ENVIRONMENT)
