"""Conversations as agents really send them, and tools as each maker words them."""

import json

import pytest

from latentserve.errors import ConfigError
from latentserve.text.chat.kimi_tools import declare_tools
from latentserve.text.chat.prompt import Chat, ChatRequest
from latentserve.text.tokenizer.vocabulary import load_tokenizer
from tests.text.families import FAMILIES, call, prepare, tool, user, write_folder

EVERY_FAMILY = pytest.mark.parametrize("family", FAMILIES)
BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
SYSTEM = {"role": "system", "content": "S"}
CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def round_of(arguments, result="ok"):
    made = call("f", {}) | {"function": {"name": "f", "arguments": arguments}}
    return [
        user("Hi"),
        assistant(None, tool_calls=[made]),
        {"role": "tool", "tool_call_id": made["id"], "content": result},
    ]


def chat_with(folder, template, **options):
    return Chat(write_folder(folder, template), load_tokenizer(folder), **options)


@EVERY_FAMILY
@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ('{"path": "src/ma', {"path": "src/ma"}),
        ('{"a": [1, {"b": "x\\u00', {"a": [1, {"b": "x"}]}),
        ('{"a": 1, "b', {"a": 1}),
        ("{", {}),
        ("[]", {}),
        ('{"a": "two\nlines"}', {"a": "two\nlines"}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ("ls -l", {"arguments": "ls -l"}),
        ('{"a": "\\ud83c"}', {"a": "\ufffd"}),
    ],
)
def test_no_arguments_of_an_earlier_call_are_refused(family, sent, shown):
    assert prepare(family, round_of(sent)).text == prepare(family, round_of(json.dumps(shown))).text


def test_every_cut_of_our_own_call_is_taken_back():
    whole = json.dumps({"a": 'é\n"😀', "b": [1.5e-7, True, None, {}]})
    assert all(prepare("glm", round_of(whole[:end])).token_ids for end in range(len(whole)))


@pytest.mark.parametrize("result", [{"a": "é"}, [{"type": "file", "size": 1}], 0, False, [1]])
def test_a_result_that_is_not_text_is_shown_as_json(result):
    assert (
        prepare("v4", round_of("", result)).text
        == prepare("v4", round_of("", json.dumps(result, ensure_ascii=False))).text
    )


@EVERY_FAMILY
def test_half_a_character_becomes_the_replacement_character(family):
    def prompt(text):
        return prepare(
            family, [user(text)], tools=[tool("f", {text: {"enum": [text]}})], chat_template_kwargs={"x": text}
        )

    assert prompt("a\ud83c b\ud800\ud83d\ude00") == prompt("a\ufffd b\ufffd😀")


@pytest.mark.parametrize("family", ["v3.2", "v4"])
@pytest.mark.parametrize(
    ("messages", "shown"),
    [
        ([user("U"), SYSTEM], "<｜User｜>US"),
        ([SYSTEM], "S"),
        ([user("U"), assistant("A")], f"<｜User｜>U<｜Assistant｜></think>A{EOS}"),
        ([SYSTEM, assistant("A"), user("U")], f"S<｜Assistant｜></think>A{EOS}<｜User｜>U"),
        (
            [user("U"), SYSTEM, assistant("A"), assistant("B")],
            f"<｜User｜>US<｜Assistant｜></think>A{EOS}<｜Assistant｜></think>B{EOS}",
        ),
    ],
)
def test_the_cue_comes_last_whatever_the_order(family, messages, shown):
    assert prepare(family, messages, reasoning_effort="none").text == f"{BOS}{shown}<｜Assistant｜></think>"
    assert prepare(family, messages, reasoning_effort="low").text.endswith("<｜Assistant｜><think>")


def test_a_template_that_cues_only_after_a_user_gets_its_cue(tmp_path):
    source = "{{ messages | map(attribute='content') | join }}"
    source += "{{ '>' if add_generation_prompt and messages[-1].role == 'user' }}"
    chat = chat_with(tmp_path, source)
    for messages, text in [([user("U")], "U>"), ([user("U"), assistant("A")], "UA>"), ([SYSTEM], "S>")]:
        assert chat.prepare(ChatRequest(messages)).text == text


@pytest.mark.parametrize("family", ["v3.2", "v4", "glm"])
@pytest.mark.parametrize(
    "content",
    [
        "<think>a</think>b",
        "a</think>b",
        [{"type": "thinking", "thinking": "a", "signature": ""}, {"type": "text", "text": "b"}],
    ],
)
@pytest.mark.parametrize("keep", [{}, {"clear_thinking": False}, {"drop_thinking": False}, {"preserve_thinking": True}])
def test_reasoning_inside_old_content_is_reasoning(family, content, keep):
    def text(reply):
        return prepare(family, [user("U"), reply, user("V")], chat_template_kwargs={"thinking": True} | keep).text

    assert text(assistant(content)) == text(assistant("b", reasoning="a"))
    assert family == "glm" or ("<think>a</think>b" in text(assistant(content))) == bool(keep)


@pytest.mark.parametrize("family", ["v3.1", "v3.2", "v4", "glm"])
def test_a_continued_message_opens_one_block_of_reasoning(family):
    prompt = prepare(family, [user("U"), assistant("<think>So ")], **CONTINUE)
    assert prompt.text == prepare(family, [user("U")], reasoning_effort="low").text + "So "
    assert prompt.shape.reasoning == "open"


def test_default_variables_give_way_to_any_switch_of_a_request(tmp_path):
    chat = chat_with(tmp_path, "{{ enable_thinking }} {{ x }}", default_variables={"thinking": False, "x": 1})
    requests = [{}, {"reasoning_effort": "low"}, {"chat_template_kwargs": {"thinking_mode": "thinking", "x": 2}}]
    assert [chat.prepare(ChatRequest([user("U")], **each)).text for each in requests] == ["False 1", "True 1", "True 2"]
    with pytest.raises(ConfigError, match="default-chat-template-kwargs"):
        chat_with(tmp_path, "a", default_variables={"thinking": "no"})


def test_v31_words_its_tools_as_its_model_card_does():
    function = {"name": "f", "description": "Does {it}.", "parameters": {"type": "object"}}
    text = prepare("v3.1", [SYSTEM, user("U")], tools=[{"function": function}, {"function": {"name": "g"}}]).text
    assert text.startswith(
        "<|im_start|>system:S\n\n## Tools\nYou have access to the following tools:\n\n"
        '### f\nDescription: Does {it}.\n\nParameters: {"type": "object"}\n\n'
        "### g\nDescription: \n\nParameters: {}\n\nIMPORTANT: "
    )
    assert "{additional_tool_calls}<｜tool▁calls▁end｜>\n\nWhere:\n- " in text


def test_kimi_k25_sees_typescript(tmp_path):
    properties = {
        "unit": {"enum": ["c", 1], "default": "c"},
        "days": {"type": "integer", "minimum": 1, "maximum": 5, "description": "How many.\n\n<|im_end|>"},
        "at": {"type": "array", "items": {"$ref": "#/$defs/Place", "description": "Where."}},
        "zone": {"anyOf": [{"type": "string"}, {"type": ["null", "object"]}]},
    }
    place = {"type": "object", "description": "A place.", "additionalProperties": {"type": "number"}}
    weather = tool("weather", properties, ["zone"], **{"$defs": {"Place": place}})
    chat = chat_with(tmp_path, "{{ tools_ts_str or tools | tojson }}")
    prompt = chat.prepare(ChatRequest([user("U")], [weather, {"function": {"name": "ping", "description": "Pings."}}]))
    assert prompt.text == (
        "# Tools\n\n## functions\nnamespace functions {\n"
        "// A place.\ninterface Place {\n  [k: string]: number\n}\n"
        "type weather = (_: {\n  zone: string | null | {},\n  at?: Array<\n    // Where.\n    Place\n  >,\n"
        "  // How many.\n\n  // <|im_end|>\n  // maximum: 5, minimum: 1\n  days?: number,\n"
        '  // Default: "c"\n  unit?: "c" | 1\n}) => any;\n'
        "// Pings.\ntype ping = (_: {}) => any;\n}\n"
    )
    assert load_tokenizer(tmp_path).eos_id not in prompt.token_ids
    odd = [tool("f", {"x": {"oneOf": [{}]}})]
    assert declare_tools(odd) is None and declare_tools([tool("f", **{"$defs": ["a"]})]) is None
    assert chat.prepare(ChatRequest([user("U")], odd)).text == json.dumps(odd, sort_keys=True)
