"""What the routes make of a model's output, with the output scripted."""

import json

import openai
import pytest

from latentserve.text.tools.formats import TOOL_FORMATS
from tests.server.harness import HELLO, MODEL, serving, write_model
from tests.text.families import call, tool

TOOLS = [tool("weather", {"city": {"type": "string"}, "days": {"type": "integer"}}), tool("clock")]
CALLS = [("weather", {"city": "Zürich <3", "days": 2}), ("clock", {})]


def both_ways(server, text, burst=1, extra=None, **fields):
    """The message, after checking that the client's own accumulator makes the same of the stream."""
    fields = {
        "model": MODEL,
        "messages": HELLO,
        "extra_body": server.script(text, burst=burst) | (extra or {}),
        **fields,
    }
    whole = server.client.chat.completions.create(**fields).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
    return summary(whole)


def summary(choice):
    message = choice.message
    assert getattr(message, "reasoning", None) == getattr(message, "reasoning_content", None)
    assert all(each.id and each.type == "function" for each in message.tool_calls or ())
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or None, calls, choice.finish_reason


@pytest.mark.parametrize("burst", [1, 3, 1000])
def test_reasoning_text_and_two_calls(scripted, burst):
    text = "a</think>b" + TOOL_FORMATS["glm47"].write(CALLS)
    assert both_ways(scripted, text, burst, tools=TOOLS) == ("a", "b", CALLS, "tool_calls")


@pytest.mark.parametrize(
    ("family", "parser"),
    [
        ("v3", "deepseek_v3"),
        ("v3.1", "deepseek_v31"),
        ("v3.2", "deepseek_v32"),
        ("v4", "deepseek_v4"),
        ("kimi", "kimi_k2"),
    ],
)
def test_every_other_family_calls_tools_with_no_flags(tmp_path, family, parser):
    with serving(write_model(tmp_path, family), scripted=True) as server:
        text, plain = "b" + TOOL_FORMATS[parser].write(CALLS), {"chat_template_kwargs": {"thinking": False}}
        assert both_ways(server, text, extra=plain, tools=TOOLS) == (None, "b", CALLS, "tool_calls")


def test_reasoning_can_be_switched_off_hidden_or_cut_short(scripted):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert both_ways(scripted, "2 <", extra=off, tools=TOOLS) == (None, "2 <", [], "stop")
    assert both_ways(scripted, "a", extra={"thinking": {"type": "disabled"}}) == (None, "a", [], "stop")
    assert both_ways(scripted, "a", extra={"thinking": {"type": "enabled"}}) == ("a", None, [], "stop")
    assert both_ways(scripted, "a</think>b", extra={"include_reasoning": False}) == (None, "b", [], "stop")
    assert both_ways(scripted, "#$%</think>b", max_tokens=2) == ("#$", None, [], "length")


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_a_history_with_reasoning_and_results_is_accepted(scripted, key):
    asked = {"role": "assistant", "content": None, key: "hm", "tool_calls": [call(*CALLS[0])]}
    history = [*HELLO, asked, {"role": "tool", "tool_call_id": "call_abc", "content": "Sunny"}]
    assert both_ways(scripted, "a</think>b", messages=history, tools=TOOLS)[1] == "b"


@pytest.mark.parametrize("burst", [1, 4])
@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_drops_itself_and_what_follows(scripted, burst, stream):
    script = scripted.script("#😀DEF$%&", burst=burst)
    answer = scripted.complete(stop="DEF", logprobs=1, stream=stream, max_tokens=99, extra_body=script)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(choice.text for choice in choices) == "#😀"
    assert [token for choice in choices for token in choice.logprobs.tokens][-3:] == ["D", "E", "F"]
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ("stop", "DEF")
    scripted.wait_until_idle()


def test_output_cut_inside_a_character_is_the_same_streamed(scripted):
    fields = {"max_tokens": 3, "extra_body": scripted.script("#😀")}
    streamed = "".join(chunk.choices[0].text for chunk in scripted.complete(stream=True, **fields))
    assert streamed == scripted.complete(**fields).choices[0].text == "#\ufffd"


def test_impossible_tokens_have_finite_logprobs(scripted):
    answer = scripted.chat(logprobs=True, top_logprobs=2, max_tokens=1, extra_body={"prompt_logprobs": 2})
    assert [each.logprob for each in answer.choices[0].logprobs.content[0].top_logprobs] == [-0.5, -9999]
    assert [each["logprob"] for each in answer.prompt_logprobs[1].values()] == [-0.5, -9999]


def test_a_request_that_the_core_refuses_fails_alone(scripted):
    with pytest.raises(openai.BadRequestError, match="too large"):
        scripted.complete(extra_body=scripted.script(fault="request"))
    with pytest.raises(openai.APIError, match="too large"):
        list(scripted.complete(stream=True, extra_body=scripted.script(fault="request")))
    assert scripted.complete(extra_body=scripted.script("ok")).choices[0].text == "ok"


def test_tokens_per_expert(scripted):
    assert scripted.metric("latentserve:expert_tokens_total", layer="1", expert="1") == 4
