"""A grammar may repair the form of a reply, and must never change its meaning. Grammar and parser run together."""

import json

import pytest

from latentserve.sampling_params import StructuredOutputsParams as Structured
from latentserve.text.tokenizer.markers import BREAK
from latentserve.text.tokenizer.stops import StopStrings
from latentserve.text.tools.formats import TOOL_FORMATS
from tests.text.calls import say
from tests.text.families import FAMILIES, compiler, prepare, strict, tool, user

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
READ = tool("read", {"path": STRING, "offset": INTEGER, "limit": INTEGER}, ["path"])
CALL = ("read", {"path": "a"})
EVERY_FAMILY = pytest.mark.parametrize("family", FAMILIES)
THINKERS = pytest.mark.parametrize("family", ["v3.1", "v3.2", "v4", "glm", "v4.1"])


def form_of(family):
    return prepare(family).shape.tool_format


def reply(family, *pieces, thinking=False, stops=None, **request):
    """The reasoning, the content and the calls; None if a piece, or the end of the turn, is refused."""
    prompt = prepare(family, **{"tools": [READ], "chat_template_kwargs": {"thinking": thinking}} | request)
    texts = [piece if isinstance(piece, str) else prompt.shape.tool_format.write([piece]) for piece in pieces]
    message, refused = say(prompt, *compiler(family), texts, stops)
    calls = [(made.name, json.loads(made.arguments)) for made in message.calls]
    return None if refused else (message.reasoning, message.content, calls)


def arrives(family, call, **request):
    found = reply(family, call, **request)
    assert found is None or json.dumps(found) == json.dumps(("", "", [call]))
    return found is not None


class Pairs(dict):
    """Arguments in which a key may come twice."""

    def __init__(self, *pairs):
        super().__init__(pairs)
        self.items = lambda: pairs


@EVERY_FAMILY
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_arguments_come_in_any_order_each_once_with_the_required_ones(family, choice):
    assert arrives(family, ("read", {"limit": 5, "offset": 2, "path": "a"}), tool_choice=choice)
    assert not arrives(family, ("read", {"limit": 5}), tool_choice=choice)
    assert not reply(family, ("read", Pairs(("limit", 5), ("path", "a"), ("limit", 6))), tool_choice=choice)


@pytest.mark.parametrize("family", ["kimi", "v4", "glm"])
@pytest.mark.parametrize(
    ("count", "required"), [(60, 0), (64, 64), (100, 3), pytest.param(2000, 0, marks=pytest.mark.slow)]
)
def test_a_wide_object_takes_any_order(family, count, required):
    keys = [f"k{index}" for index in range(count)]
    tools = [strict(tool("f", dict.fromkeys(keys, INTEGER), keys[:required]))]
    assert arrives(family, ("f", dict.fromkeys([*keys[:100][::-1]], 1)), tools=tools)
    assert not reply(family, ("f", Pairs(*((key, 1) for key in [*keys[:required], "k59", "k59"]))), tools=tools)


def test_more_required_keys_than_bits_all_arrive():
    keys = dict.fromkeys((f"k{index}" for index in range(70)), 1)
    tools = [tool("f", dict.fromkeys([*keys, "extra"], INTEGER), keys)]
    assert arrives("kimi", ("f", {"extra": 1} | keys), tools=tools)
    assert not arrives("kimi", ("f", dict([*keys.items()][:-1])), tools=tools)


def test_an_answer_keeps_the_order_of_its_required_keys_and_loses_no_optional_one():
    schema = tool("", {"note": STRING, "why": STRING, "hint": STRING, "n": INTEGER}, ["why", "n"])["function"]
    request = {"tools": None, "structured_outputs": Structured(json=schema["parameters"])}
    text = '{"hint": "a", "why": "Zo\\u00eb \\ud83d\\ude00 \\/", "n": 1, "note": "c"}'
    assert reply("glm", text, **request) == ("", text, [])
    assert not reply("glm", '{"n": 1, "why": "b"}', **request)
    assert reply("glm", '{"why": "b", "n": 1, "x": 2, "y": 3, "note": "c"}', **request)
    assert not reply("glm", '{"why": "b", "x": 2, "n": 1}', **request)


@EVERY_FAMILY
@pytest.mark.parametrize("call", [("delete_draft", {"id": 7}), ("rea", {}), ("read_all", {"x": [1]}), ("删除", {})])
def test_an_undeclared_name_is_kept_unless_the_request_holds_it(family, call):
    assert arrives(family, call)
    assert not arrives(family, call, tools=[strict(READ)])
    for choice in ("required", READ, {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [READ]}}):
        assert not arrives(family, call, tool_choice=choice)


@EVERY_FAMILY
def test_an_unlisted_argument_does_not_become_a_listed_one(family):
    call = ("read", {"path": "a", "lim": True, "limits": "b"})
    assert arrives(family, call)
    assert not arrives(family, call, tools=[strict(READ)]) and not arrives(family, call, tool_choice="required")
    assert not arrives(family, ("read", {"path": "a", "limit": "many"}))


def test_an_escape_does_not_smuggle_a_listed_key_in():
    assert not reply("kimi", ("read", '{"path": "a", "l\\u0069mit": "many"}'))


@EVERY_FAMILY
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(family, mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [READ]}}
    request = {"tools": [READ, tool("other")], "tool_choice": choice}
    assert arrives(family, CALL, **request) and not arrives(family, ("other", {}), **request)
    assert bool(reply(family, "Hello.", **request)) == (mode == "auto")
    assert prepare(family, **request).text == prepare(family, tools=request["tools"]).text


@THINKERS
@pytest.mark.parametrize(
    "request_", [{}, {"tool_choice": "required"}, {"structured_outputs": Structured(json_object=True)}]
)
def test_an_opener_ends_the_reasoning(family, request_):
    reasoning, content, calls = reply(family, "Hm.", CALL, thinking=True, **request_)
    assert (reasoning.strip(), content, calls) == ("Hm.", "", [CALL])


@THINKERS
def test_a_model_may_stop_while_it_reasons_or_close_its_reasoning_late(family):
    assert reply(family, "Hm.", thinking=True) == ("Hm.", "", [])
    assert reply(family, "Hm.", CALL, "</think>", thinking=True)[1:] == ("", [CALL])
    assert not reply(family, "Hm.", thinking=True, tool_choice="required")


def test_reasoning_that_the_model_opens_is_free_of_the_answers_constraint():
    request = {"tools": None, "structured_outputs": Structured(regex="[^b]+")}
    assert reply("v3", "<think>b</think>a", **request) == ("b", "a", [])
    assert not reply("v3", "<think>a</think>b", **request)


@pytest.mark.parametrize("family", ["v3", "v3.1", "v3.2", "v4", "kimi", "v4.1", "k3"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_counts_without_its_section(family, choice):
    form = form_of(family)
    whole = form.write([CALL, CALL]).lstrip()
    bare = whole.removeprefix(form.section_begin + form.pad)
    for text in (bare, *(each.removesuffix(form.pad + form.section_end) for each in (bare, whole))):
        assert reply(family, text, tool_choice=choice) == ("", "", [CALL, CALL])
    assert reply(family, "No.", form.section_begin + form.pad + form.section_end) == ("", "No.", [])


def test_a_related_models_section_counts():
    assert reply("v4", TOOL_FORMATS["deepseek_v32"].write([CALL])) == ("", "", [CALL])


@pytest.mark.parametrize("family", ["v3", "v4", "kimi", "glm"])
def test_text_after_a_call_stays_text(family):
    _, content, calls = reply(family, "First.", CALL, " Then.", CALL, "\n")
    assert (content.split(), calls) == (["First.", "Then."], [CALL, CALL])
    assert not reply(family, CALL, CALL, parallel_tool_calls=False)


def test_a_spelled_opener_opens_a_call_unless_it_may_be_a_quotation():
    text = form_of("glm").write([CALL]).replace("<tool_call>", f"<{BREAK}tool_call>")
    assert reply("glm", text) == ("", "", [CALL])
    assert not reply("glm", text, messages=[user("What is <tool_call>?")])


@pytest.mark.parametrize("family", ["v3", "v3.1", "v3.2", "v4", "kimi", "glm", "v4.1", "k3"])
@pytest.mark.parametrize("request_", [{"tools": None}, {"tool_choice": "none"}])
def test_markup_is_never_content_where_no_tool_may_be_called(family, request_):
    form = form_of(family)
    prompt = prepare(family, **{"tools": [READ], "chat_template_kwargs": {"thinking": False}} | request_)
    whole = form.write([CALL])
    for markup in (whole, whole[whole.index(form.call_begin) :], form.call_end, form.section_end):
        message, _ = say(prompt, *compiler(family), ["Let me see.", markup])
        assert (message.content, message.calls) == ("Let me see.", [])


def test_without_tools_a_reply_may_quote_the_markup_of_its_conversation():
    messages, text = [{"role": "system", "content": "Use <tool_call>."}, user("Hi")], form_of("glm").write([CALL])
    assert reply("glm", text, messages=messages, tools=None) == ("", text, [])


@pytest.mark.parametrize("family", ["kimi", "v4", "glm"])
def test_a_value_cannot_end_its_own_tag_or_call(family):
    form = form_of(family)
    end = getattr(form, "value_end", None)
    assert arrives(family, ("read", {"path": "if '</think>' in x: <think>"}))
    assert not end or not reply(family, ("read", {"path": f"a{end[0]}{BREAK}{end[1:]}b"}))


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({}, "[WIP] fix", "[WIP] fix"),
        ({"type": ["string", "object"]}, '{"a": 1} and more', '{"a": 1} and more'),
        ({"type": ["string", "integer"], "maximum": 3}, "7", "7"),
        ({"type": ["string", "integer"], "maximum": 3}, "2", 2),
        ({"type": ["string", "array"], "maxLength": 3}, "[1, 2, 3]", [1, 2, 3]),
        ({"type": "str"}, "12345", "12345"),
    ],
)
def test_a_glm_value_is_json_only_if_it_fits_as_json(schema, raw, value):
    assert reply("glm", ("f", {"x": raw}), tools=[tool("f", {"x": schema})])[2] == [("f", {"x": value})]


@THINKERS
def test_stop_strings_apply_to_the_content(family):
    stops = StopStrings(["Question:"])
    call = ("read", {"path": "Question:"})
    found = reply(family, "A Question: b</think>", "c", call, " d Question: e", thinking=True, stops=stops)
    assert (found[0], found[1].split(), found[2], stops.found) == ("A Question: b", ["c", "d"], [call], "Question:")


@pytest.mark.parametrize("family", ["kimi", "v4", "glm", "k3"])
@pytest.mark.parametrize("last", ["a", "é", "\n", "😀", "<"])
def test_a_long_limit_is_exact(family, last):
    request = {"tools": [tool("f", {"x": {"type": "string", "maxLength": 600}})]}
    assert prepare(family, **request).constraint.relaxed
    text = "the weather <b>in Paris\n" * 25
    assert arrives(family, ("f", {"x": text[:599] + last}), **request)
    assert not arrives(family, ("f", {"x": text[:600] + last}), **request)
