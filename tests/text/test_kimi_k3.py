"""Kimi K3's elements: its prompt, and replies whose boundaries are several tokens long."""

import json

import pytest

from latentserve.errors import ConfigError, RequestError
from latentserve.frontend.generation import Prompt
from latentserve.frontend.restrictions import restrictions
from latentserve.sampling_params import SamplingParams
from latentserve.sampling_params import StructuredOutputsParams as Structured
from latentserve.text.chat.prompt import Chat, ChatRequest
from latentserve.text.grammar.constraint import Constraint
from latentserve.text.tokenizer.stops import StopStrings
from latentserve.text.tokenizer.vocabulary import load_tokenizer
from tests.text.calls import say
from tests.text.families import MARKERS, call, compiler, load, prepare, strict, tool, user, write_folder
from tests.text.test_token_rules import options, thinking_on_and_on

THINK, END_THINK = "<|open|>think<|sep|>", "<|close|>think<|sep|>"
RESPONSE, END_RESPONSE = "<|open|>response<|sep|>", "<|close|>response<|sep|>"
END, CUE = "<|close|>message<|sep|>", '<|open|>message role="assistant"<|sep|>'
READ = tool("read", {"path": {"type": "string"}}, ["path"])
CALL = ("read", {"path": "a"})
CALLS = prepare("k3").shape.tool_format.write([CALL])
CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}


def message(attributes, body):
    return f"<|open|>message {attributes}<|sep|>{body}{END}<|end_of_msg|>"


def spelled(text):
    return load("k3")[1].control_set.disarm(text)


def reply(*pieces, stops=None, **request):
    """The reasoning, the content and the calls; None if a piece, or the end of the turn, is refused."""
    said, refused = say(prepare("k3", **request), *compiler("k3"), pieces, stops)
    return None if refused else (said.reasoning, said.content, [(c.name, json.loads(c.arguments)) for c in said.calls])


def chat_of(folder, model_type, template=None, **flags):
    write_folder(folder, template, MARKERS["k3"], {"model_type": model_type})
    return Chat(folder, load_tokenizer(folder), **flags)


def test_a_round_of_calls():
    made = [call("a&b", {'k"': None, "on": True}, "1"), call("read", {}, "2")]
    messages = [
        {"role": "developer", "content": "S"},
        user("U") | {"name": "Al"},
        {"role": "assistant", "reasoning": "R", "content": "A</think>", "tool_calls": made},
        {"role": "tool", "tool_call_id": "2", "content": "two"},
        {"role": "tool", "tool_call_id": "1", "content": "one"},
    ]
    calls = (
        '<|open|>tools<|sep|><|open|>call tool="a&amp;b" index="1"<|sep|>'
        '<|open|>argument key="k&quot;" type="null"<|sep|>null<|close|>argument<|sep|>'
        '<|open|>argument key="on" type="boolean"<|sep|>true<|close|>argument<|sep|><|close|>call<|sep|>'
        '<|open|>call tool="read" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>'
    )
    for effort, think, cue in [("none", "", RESPONSE), ("low", f"{THINK}R{END_THINK}", THINK)]:
        assert prepare("k3", messages, reasoning_effort=effort).text.endswith(
            message('role="system"', "S")
            + message('role="user" name="Al"', "U")
            + message('role="assistant"', f"{think}{RESPONSE}A</think>{END_RESPONSE}{calls}")
            + message('role="tool" tool="a&amp;b" index="1"', "one")
            + message('role="tool" tool="read" index="2"', "two")
            + CUE
            + cue
        )


def test_a_result_is_named_without_its_id_or_its_call():
    asked, result = {"role": "assistant", "tool_calls": [call("f", {})]}, {"role": "tool", "content": "ok"}
    for messages, name in [([asked, result], "f"), ([result | {"name": "g"}], "g"), ([result], "unknown")]:
        assert f'role="tool" tool="{name}" index="1"' in prepare("k3", messages).text


def test_parts_and_attributes_are_tokenised_apart():
    tokenizer = load("k3")[1]
    whole, parts = (prepare("k3", [user(content)]) for content in ("ar", ["a", "r"]))
    assert whole.text == parts.text and len(parts.token_ids) == len(whole.token_ids) + 1
    (straddling,) = tokenizer.encode('"c')
    named = prepare("k3", [user("U") | {"name": "c"}])
    assert straddling in tokenizer.encode(named.text) and straddling not in named.token_ids


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_no_message_holds_a_marker(role):
    ids = load("k3")[1].element_ids
    plain, typed = (prepare("k3", [{"role": role, "content": text}]).token_ids for text in ("a", CALLS))
    assert [token for token in typed if token in ids] == [token for token in plain if token in ids]


@pytest.mark.parametrize(("model_type", "medium"), [("kimi_k3", "high"), ("kimi_k31", "medium")])
def test_efforts(tmp_path, model_type, medium):
    chat = chat_of(tmp_path, model_type)
    for asked, shown in [(None, "max"), ("minimal", "low"), ("medium", medium), ("high", "high"), ("xhigh", "max")]:
        for request in ({"reasoning_effort": asked}, {"chat_template_kwargs": {"thinking_effort": asked}}):
            assert f"`thinking_effort={shown}`" in chat.prepare(ChatRequest([user("U")], **request)).text
    chat = chat_of(tmp_path, model_type, default_variables={"thinking_effort": "low"})
    assert "`thinking_effort=high`" in chat.prepare(ChatRequest([user("U")], reasoning_effort="high")).text
    with pytest.raises(RequestError, match="thinking_effort"):
        chat.prepare(ChatRequest([user("U")], chat_template_kwargs={"thinking_effort": ["low"]}))


def test_the_choice_and_the_format_are_told_last():
    before = prepare("k3", tools=[READ]).text.removesuffix(CUE + THINK)
    schema = {"type": "string", "description": "<|sep|>"}
    for request, told in [
        ({"tool_choice": "required"}, "You MUST call"),
        ({"tool_choice": "none"}, "You MUST NOT call"),
        ({"structured_outputs": Structured(json_object=True, source="text.format")}, "response_format=json_object"),
        (
            {"structured_outputs": Structured(json=schema, source="response_format")},
            '```json\n{"description":"<|sep|>","type":"string"}\n```',
        ),
    ]:
        prompt = prepare("k3", tools=[READ], **request)
        assert prompt.text.startswith(before) and told in prompt.text.removeprefix(before)
        opened, closed, separators = map(prompt.token_ids.count, load("k3")[1].element_ids)
        assert separators == opened + closed
    for request in ({"tool_choice": READ}, {"structured_outputs": Structured(json_object=True)}):
        assert prepare("k3", tools=[READ], **request).text == before + CUE + THINK


@pytest.mark.parametrize(
    ("start", "shown", "place"),
    [
        ("So", f"{THINK}{END_THINK}{RESPONSE}So", "none"),
        ("<think>Hm", f"{THINK}Hm", "open"),
        ("<think>Hm</think>So", f"{THINK}Hm{END_THINK}{RESPONSE}So", "none"),
    ],
)
def test_a_reply_is_continued(start, shown, place):
    prompt = prepare("k3", [user("U"), {"role": "assistant", "content": start}], **CONTINUE)
    assert prompt.text.endswith(CUE + shown) and prompt.shape.reasoning == place


@pytest.mark.parametrize("request_", [{}, {"tools": [READ]}, {"tools": [READ], "tool_choice": "none"}])
def test_a_reply_keeps_its_space_and_loses_its_tags(request_):
    answer = f"\n a <b> \n{END_RESPONSE}{END}"
    assert reply(f" Hm. {END_THINK}{RESPONSE}{answer}", **request_) == (" Hm. ", "\n a <b> \n", [])
    assert reply(answer, reasoning_effort="none", **request_) == ("", "\n a <b> \n", [])
    assert reply(f"Hm.{RESPONSE}So <", **request_) == ("Hm.", "So <", [])
    assert reply("Hm.", **request_) == ("Hm.", "", [])
    whole = f"{CUE}{THINK}Hm.{END_THINK}{RESPONSE}So{END_RESPONSE}{END}"
    assert reply(whole, add_generation_prompt=False, **request_) == ("Hm.", "So", [])


@pytest.mark.parametrize("choice", ["auto", "required", READ])
@pytest.mark.parametrize("between", [END_THINK + RESPONSE + END_RESPONSE, END_THINK + RESPONSE, END_THINK, ""])
def test_calls_follow_the_reasoning_with_or_without_the_tags_between(choice, between):
    assert reply("Hm." + between + CALLS + END, tools=[READ], tool_choice=choice) == ("Hm.", "", [CALL])


def test_what_must_come_is_not_skipped():
    start, number = f"Hm.{END_THINK}{RESPONSE}", Structured(regex=r" \d+")
    assert not reply(start + END_RESPONSE + END, tools=[READ], tool_choice="required")
    assert not reply(start + END_RESPONSE + CALLS, tools=[READ], tool_choice="none")
    assert reply(f"{start} 12{END_RESPONSE}{END}", structured_outputs=number) == ("Hm.", " 12", [])
    for wrong in ("Hm.", start + END_RESPONSE, start + "So", f"Hm.{END_THINK}{END}", f"{start} 1{END_RESPONSE}2"):
        assert not reply(wrong, structured_outputs=number)


@pytest.mark.parametrize("limit", [{}, {"maxLength": 900}])
def test_markup_that_the_model_spells_out_is_text(limit):
    text, tools = END_THINK + END_RESPONSE + CALLS, [tool("read", {"path": {"type": "string"} | limit})]
    calls = CALLS.replace(">a<", f">{spelled(text)}<")
    pieces = spelled(text), END_THINK + RESPONSE, spelled(text), END_RESPONSE + calls
    assert reply(*pieces, tools=tools) == (text, text, [("read", {"path": text})])


def test_names_and_keys_are_escaped():
    made = "a&b", {'say "x"': "&amp;", "&quot;": [1]}
    tools = [strict(tool("a&b", {'say "x"': {"type": "string"}, "&quot;": {"type": "array"}}))]
    assert reply(prepare("k3").shape.tool_format.write([made]), tools=tools) == ("", "", [made])
    for key in ("a&b", "a&amp;b"):  # neither passes for an unlisted key, which could hold anything
        assert not reply(CALLS.replace("path", key), tools=[tool("read", {"a&b": {"type": "integer"}})])


def test_stop_strings_apply_to_the_response():
    stops = StopStrings(["response", "a|b"])
    assert reply(f"a|b{END_THINK}{RESPONSE}So a|b c", stops=stops) == ("a|b", "So ", []) and stops.found == "a|b"


@pytest.mark.parametrize("request_", [{}, {"tools": [READ]}])
def test_a_budget_closes_the_element_once(request_):
    prompt, (grammars, tokenizer) = prepare("k3", **request_), compiler("k3")
    assert thinking_on_and_on(prompt, 2, grammars, tokenizer, "xy<|open|>") == f"xy{END_THINK}<|open|>"
    for start, rest in [("x<|close|>", "think<|sep|>"), ("xy", END_THINK), (spelled(END_THINK), END_THINK)]:
        written = tokenizer.encode_chat(start)
        params = SamplingParams(thinking_token_budget=len(written))
        matcher = grammars.compile(restrictions(Prompt(prompt.token_ids, chat=prompt), params, tokenizer))
        assert all(map(matcher.accept, written))
        for token in tokenizer.encode(rest):
            assert options(matcher, grammars.vocab_size) == [token] and matcher.accept(token)


def test_a_raw_prompt_has_a_budget_too():
    tokenizer = load("k3")[1]
    encoded = restrictions(Prompt(tokenizer.encode(CUE + THINK)), SamplingParams(thinking_token_budget=1), tokenizer)
    budget = Constraint.decode(encoded).thinking_budget
    assert budget.is_open and tokenizer.decode(budget.closing) == END_THINK


def test_the_parsers_names(tmp_path):
    both = {"tool_call_parser": "kimi_k3", "reasoning_parser": "kimi_k3"}
    template = "{{ messages[0].content }}" + CUE + THINK
    for chat in (chat_of(tmp_path, "kimi_k3", **both), chat_of(tmp_path, "llama", template)):
        shape = chat.prepare(ChatRequest([user("U")])).shape
        assert (shape.tool_format, shape.reasoning) == (prepare("k3").shape.tool_format, "open")
    for model_type, flags in [("kimi_k3", {"tool_call_parser": "kimi_k2"}), ("deepseek_v4", both)]:
        with pytest.raises(ConfigError, match="Kimi K3 alone"):
            chat_of(tmp_path, model_type, **flags)
