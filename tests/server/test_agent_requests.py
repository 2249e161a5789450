"""Requests as agents and their libraries send them: each gets its meaning, streamed or not."""

import json

import openai
import pytest

from latentserve.text.tools.formats import GLM
from tests.server.harness import HELLO
from tests.server.test_replies import CALLS, TOOLS, both_ways
from tests.text.families import strict, tool, user

OBJECT = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}


def post(server, path="/v1/chat/completions", **fields):
    body = {"max_tokens": 1} | ({"messages": HELLO} if "chat" in path else {}) | fields
    return server.http.post(path, content=json.dumps(body)).json()


def prompt_of(server, **fields):
    answer = post(server, return_token_ids=True, **fields)
    assert "error" not in answer, answer
    return post(server, "/detokenize", tokens=answer["prompt_token_ids"], max_tokens=None)["prompt"]


@pytest.mark.parametrize("burst", [1, 1000])
def test_a_call_inside_reasoning_and_text_after_it(scripted, burst):
    text = "a" + GLM.write(CALLS[:1]) + "b" + GLM.write([("undeclared", {"x": 1})])
    assert both_ways(scripted, text, burst, tools=TOOLS) == (
        "a",
        "b",
        [CALLS[0], ("undeclared", {"x": 1})],
        "tool_calls",
    )
    assert both_ways(scripted, "a</think>b" + GLM.write(CALLS), burst) == ("a", "b", [], "stop")


@pytest.mark.parametrize("burst", [1, 1000])
def test_a_stop_string_applies_to_the_answer_unless_it_is_markup(scripted, burst):
    text = "Q: a</think>b" + GLM.write([("weather", {"city": "Q:"})]) + "c Q: d"
    calls = [("weather", {"city": "Q:"})]
    assert both_ways(scripted, text, burst, tools=TOOLS, stop="Q:") == ("Q: a", "bc", calls, "tool_calls")
    assert both_ways(scripted, text, burst, tools=TOOLS, stop="</think>") == ("Q: a", None, [], "stop")
    assert both_ways(scripted, text, burst, tools=TOOLS, stop="</tool_call>") == ("Q: a", "b", calls, "tool_calls")


def test_a_reply_has_null_for_no_calls_and_counts_its_reasoning(scripted):
    fields = scripted.script("#$%</think>&") | {"max_tokens": 99, "n": 2}
    answer = post(scripted, **fields)
    assert answer["choices"][0]["message"]["tool_calls"] is None
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 6}
    *_, last = scripted.chat(stream=True, stream_options={"include_usage": True}, extra_body=fields)
    assert last.usage.completion_tokens_details.reasoning_tokens == 6


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"thinking": {"type": "adaptive"}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024, "clear_thinking": False}}, True),
        ({"thinking": {"type": "disabled", "keep": "all"}}, False),
        ({"enable_thinking": False}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"reasoning": {"effort": "none"}}, False),
    ],
)
def test_the_makers_switches(scripted, fields, thinks):
    assert prompt_of(scripted, **fields).endswith("<think>" if thinks else "</think>")


def test_half_an_emoji_becomes_the_replacement_character(scripted):
    assert "a\ufffd 😀 \\ud83c \ufffd" in prompt_of(scripted, messages=[user("a\ud83c 😀 \\ud83c \udf89")])
    assert (
        post(scripted, "/v1/completions", prompt="a\ud83c", echo=True, max_tokens=0)["choices"][0]["text"] == "a\ufffd"
    )


@pytest.mark.parametrize("fields", [{"messages": [user("#" * 600)]}, {"max_tokens": 510}])
def test_an_overflow_has_openais_words_and_code(server, fields):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 512 tokens\. However, you") as error:
        server.chat(**fields)
    assert error.value.code == "context_length_exceeded" and "reduce the length of the messages" in str(error.value)


def test_truncation_keeps_the_end(server):
    messages = [user("#" * 300_000)]
    assert prompt_of(server, messages=messages, truncate_prompt_tokens=20).endswith(
        "#<|im_end|>\n<|im_start|>assistant\n"
    )
    for kept, count in [(20, 20), (-1, 509)]:
        assert (
            post(server, messages=messages, truncate_prompt_tokens=kept, max_tokens=3)["usage"]["prompt_tokens"]
            == count
        )
    answer = post(server, "/v1/completions", prompt=["#$%", "&"], truncate_prompt_tokens=2, echo=True, max_tokens=0)
    assert [choice["text"] for choice in answer["choices"]] == ["$%", "&"]


def test_allowed_token_ids_and_bad_words(server):
    ids = post(server, "/tokenize", prompt="#$%", max_tokens=None)["tokens"]
    fields = {"allowed_token_ids": ids, "bad_words": ["%", "##"], "max_tokens": 40, "seed": 0}
    text = post(server, **fields)["choices"][0]["message"]["content"]
    assert len(text) == 40 and set(text) == {"#", "$"} and "##" not in text
    assert "No token is left" in post(server, allowed_token_ids=ids[:1], bad_words=["#"])["error"]["message"]


def test_an_answers_schema_is_refused_only_if_strict(server):
    def form(**fields):
        return {"type": "json_schema", "json_schema": {"schema": OBJECT | {"propertyNames": {}}, **fields}}

    compact = {"disable_any_whitespace": True}
    answer = post(server, response_format=form(), structured_outputs=compact, max_tokens=40)
    assert answer["choices"][0]["message"]["content"].replace(": ", ":") in ('{"a":true}', '{"a":false}')
    error = post(server, response_format=form(strict=True))["error"]
    assert error["param"] == "response_format" and "propertyNames" in error["message"]
    assert "'f', 'type'" in post(server, tools=[strict(tool("f", {"x": {"type": "int"}}))])["error"]["message"]


def test_a_structural_tag_in_each_of_its_places(server):
    content = {"type": "json_schema", "json_schema": OBJECT}
    tag = {"type": "structural_tag", "format": {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}}
    places = {"response_format": tag, "structured_outputs": {"structural_tag": json.dumps(tag)}, "structural_tag": tag}
    for name, value in places.items():
        text = post(server, max_tokens=400, seed=0, **{name: value})["choices"][0]["message"]["content"]
        assert json.loads(text.removeprefix("<f>").removesuffix("</f>")).keys() == {"a"} and text.startswith("<f>")


def test_a_suffix_needs_a_model_that_fills_in(server):
    assert "fill-in-the-middle" in post(server, "/v1/completions", prompt="a", suffix="b")["error"]["message"]
