"""`LLM` with a model that reasons and calls tools, and the options that set a request's defaults."""

import json

import pytest

from latentserve import LLM, SamplingParams, StructuredOutputsParams
from latentserve.errors import ConfigError
from latentserve.frontend.generation import GenerationRequest
from latentserve.text.tokenizer.markers import REPLY_MARKERS
from latentserve.text.tools.formats import GLM
from tests.server.harness import HELLO, TINY, write_model
from tests.text.families import FAMILIES, tool, write_folder

FIM = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]
THINKS = {"chat_template_kwargs": {"thinking": True}, "use_tqdm": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("glm"), "glm")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 9}')
    config = json.loads((folder / "config.json").read_text())
    return write_folder(folder, FAMILIES["glm"][1], [*REPLY_MARKERS, *FIM], config, add_bos_token=True)


@pytest.fixture(scope="module")
def llm(folder):
    defaults = {"default_chat_template_kwargs": {"thinking": False}}
    with LLM(folder, **TINY, **defaults, override_generation_config={"top_k": 5, "max_new_tokens": 60}) as loaded:
        yield loaded


def favouring(llm, *pieces):
    """The earlier a piece, the more it is preferred. Each is one token."""
    encode = llm.get_tokenizer().encode
    return {encode(piece, add_special_tokens=False)[0]: 100 - 10 * index for index, piece in enumerate(pieces)}


def test_reasoning_is_closed_at_its_budget_and_the_answer_keeps_its_constraint(llm):
    choice = StructuredOutputsParams(choice=["yes"])
    params = SamplingParams(thinking_token_budget=3, logit_bias=favouring(llm, "#"), structured_outputs=choice)
    (output,) = llm.chat(HELLO, params, **THINKS)[0].outputs
    assert (output.text, output.reasoning, output.content, output.tool_calls) == ("###</think>yes", "###", "yes", None)
    params = SamplingParams(thinking_token_budget=2, logit_bias=favouring(llm, "#"), max_tokens=4)
    results = llm.generate(["<think>", "<think></think>"], params, use_tqdm=False)
    assert [result.outputs[0].token_ids.count(*favouring(llm, "#")) for result in results] == [3, 4]


def test_calls_come_parsed_beside_the_raw_text(llm):
    bias = favouring(llm, "</tool_call>", "<tool_call>")
    definition = tool("f") | {"function": {"name": "f", "strict": True}}
    params = SamplingParams(logit_bias=bias, max_tokens=3, bad_words=["</tool_call></tool_call>"])
    params.logit_bias |= dict.fromkeys(favouring(llm, "f"), 50)
    (output,) = llm.chat(HELLO, params, tools=[definition], use_tqdm=False)[0].outputs
    assert (output.text, output.content) == (GLM.write([("f", {})]), "")
    assert [call["function"] for call in output.tool_calls] == [{"name": "f", "arguments": "{}"}]


@pytest.mark.parametrize("include", [False, True])
def test_the_raw_text_ends_at_the_answers_stop_string(llm, include):
    params = SamplingParams(thinking_token_budget=3, logit_bias=favouring(llm, "#"), stop="##")
    params.include_stop_str_in_output = include
    (output,) = llm.chat(HELLO, params, **THINKS)[0].outputs
    assert (output.text, output.content, output.stop_reason) == ("###</think>" + "##" * include, "##" * include, "##")


def test_the_defaults_of_the_options(llm):
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.5, top_k=5, max_tokens=60)
    (result,) = llm.chat(HELLO, SamplingParams(max_tokens=99, ignore_eos=True), use_tqdm=False)
    assert result.prompt.endswith("</think>") and len(result.outputs[0].token_ids) == 60


@pytest.mark.parametrize("override", [{"num_beams": 2}, {"top_p": 2}, {"top_k": "a"}, [1]])
def test_a_bad_override_is_refused(folder, override):
    with pytest.raises(ConfigError, match="override_generation_config"):
        LLM(folder, **TINY, override_generation_config=override)


def test_a_suffix_goes_between_the_models_own_markers(llm):
    (choice,) = llm._frontend.generation(GenerationRequest(["a"], SamplingParams(), suffix="b")).choices
    assert llm.get_tokenizer().decode(choice.request.prompt) == "<｜begin▁of▁sentence｜>{}a{}b{}".format(*FIM)
