import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.sampling_params import StructuredOutputsParams
from latentserve.text.tokenizer.markers import ELEMENT_MARKERS, ELEMENTS, REPLY_MARKERS
from tests.text.families import FAMILIES, call, prepare, tool, user

TOOLS = [
    tool("ping"),
    tool("save", {"arguments": {"type": "string"}, "n": {"type": "number"}, "tags": {"type": "array"}}),
]
SAVE = {"arguments": '12 "a" \\ {\n2 < 3', "n": 12, "tags": ["</arg_value>", {"]": '"}<|tool_call_end|>\\'}]}
_JSON, _TAGS, _RAW = json.dumps(SAVE), json.dumps(SAVE["tags"]), SAVE["arguments"]


def _dsml(section):
    return (
        f'\n\n<｜DSML｜{section}>\n<｜DSML｜invoke name="save">\n'
        f'<｜DSML｜parameter name="arguments" string="true">{_RAW}</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="n" string="false">12</｜DSML｜parameter>\n'
        f'<｜DSML｜parameter name="tags" string="false">{_TAGS}</｜DSML｜parameter>\n'
        f'</｜DSML｜invoke>\n<｜DSML｜invoke name="ping">\n\n</｜DSML｜invoke>\n</｜DSML｜{section}>'
    )


# The same two calls as each family writes them.
WIRE = {
    "v3": "<｜tool▁calls▁begin｜>"
    f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>save\n```json\n{_JSON}\n```<｜tool▁call▁end｜>\n"
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>ping\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "v3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>save<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>ping<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "v3.2": _dsml("function_calls"),
    "v4": _dsml("tool_calls"),
    "kimi": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.save:0<|tool_call_argument_begin|>{_JSON}"
    "<|tool_call_end|><|tool_call_begin|>functions.ping:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "glm": f"<tool_call>save<arg_key>arguments</arg_key><arg_value>{_RAW}</arg_value><arg_key>n</arg_key>"
    f"<arg_value>12</arg_value><arg_key>tags</arg_key><arg_value>{_TAGS}</arg_value></tool_call>"
    "<tool_call>ping</tool_call>",
    "plain": f'<tool_call>\n{{"name": "save", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>',
    "v4.1": _dsml("calls").replace("｜DSML｜", "｜DSML｜ "),
    "k3": '<|open|>tools<|sep|><|open|>call tool="save" index="1"<|sep|>'
    f'<|open|>argument key="arguments" type="string"<|sep|>{_RAW}<|close|>argument<|sep|>'
    '<|open|>argument key="n" type="number"<|sep|>12<|close|>argument<|sep|>'
    f'<|open|>argument key="tags" type="array"<|sep|>{_TAGS}<|close|>argument<|sep|><|close|>call<|sep|>'
    '<|open|>call tool="ping" index="2"<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
}
PROMPTS = {family: prepare(family, tools=TOOLS, chat_template_kwargs={"thinking": False}) for family in FAMILIES}
EVERY_FAMILY = pytest.mark.parametrize("family", FAMILIES)


def parse(prompt, pieces):
    """Joins the deltas as a client does."""
    parser = prompt.new_parser()
    reasoning, content, calls = "", "", []
    for piece in [*pieces, None]:
        parser.finish() if piece is None else parser.push(piece)
        delta = parser.read()
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for part in delta.calls:
            assert (part.id is not None) == (part.name is not None) == (part.index == len(calls))
            if part.id:
                calls.append([part.name, ""])
            calls[part.index][1] += part.arguments
    whole = parser.message()
    assert (reasoning, content, calls) == (whole.reasoning, whole.content, [[c.name, c.arguments] for c in whole.calls])
    assert len({made.id for made in whole.calls}) == len(calls) and parser.has_calls == bool(calls)
    return reasoning, content, calls


@EVERY_FAMILY
def test_text_and_two_calls_split_at_every_point(family):
    prompt, text = PROMPTS[family], "One  moment." + WIRE[family]
    expected = ("", "One  moment.", [["save", _JSON], ["ping", "{}"]])
    assert parse(prompt, text) == expected
    for cut in range(len(text)):
        assert parse(prompt, [text[:cut], text[cut:]]) == expected


@EVERY_FAMILY
def test_history_is_written_as_the_model_writes(family):
    assert PROMPTS[family].shape.tool_format.write([("save", SAVE), ("ping", {})]) == WIRE[family]


@EVERY_FAMILY
def test_a_reply_cut_short_gives_the_start_of_its_calls(family):
    prompt, text = PROMPTS[family], WIRE[family]
    opened = text.index(prompt.shape.tool_format.opener) + len(prompt.shape.tool_format.opener)
    for end in range(opened, text.index("ping")):
        _, content, calls = parse(prompt, [text[:end]])
        assert all(name == "save" and _JSON.startswith(arguments) for name, arguments in calls)
        assert not content


@EVERY_FAMILY
def test_long_arguments_stream_before_the_call_ends(family):
    arguments = {"arguments": "line é\n" * 2000}
    text, parser = PROMPTS[family].shape.tool_format.write([("save", arguments)]), PROMPTS[family].new_parser()
    for start in range(0, 10_000, 5):
        parser.push(text[start : start + 5])
    assert len(parser.message().calls[0].arguments) > 8192
    parser.push(text[10_000:])
    assert json.loads(parser.message().calls[0].arguments) == arguments


@EVERY_FAMILY
@pytest.mark.parametrize("text", ["1 < 2 and 2 <", "<thin", "a\n\n", " ", ""])
def test_text_that_only_begins_like_a_marker_is_not_lost(family, text):
    assert parse(PROMPTS[family], text) == ("", text, [])


@pytest.mark.parametrize(
    ("family", "thinking", "text", "expected"),
    [
        ("glm", True, "a</think>b", ("a", "b")),
        ("glm", True, "<think>a</think>b</think>", ("a", "b</think>")),
        ("glm", True, "a</thi", ("a</thi", "")),
        ("glm", False, "<think>a</think>b", ("", "<think>a</think>b")),
        ("v3", None, "<think>a</think>b", ("a", "b")),
        ("v3", None, "a<think>b", ("", "a<think>b")),
        ("plain", None, "<think>a</think>b", ("", "<think>a</think>b")),
    ],
)
def test_reasoning(family, thinking, text, expected):
    prompt = prepare(family, chat_template_kwargs={"thinking": thinking})
    assert parse(prompt, text) == parse(prompt, [text]) == (*expected, [])


@EVERY_FAMILY
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(data=st.data())
def test_any_text_parses_the_same_for_any_split(family, data):
    wire = WIRE[family]
    markers = [*ELEMENT_MARKERS, *vars(ELEMENTS).values()] if family == "k3" else REPLY_MARKERS
    fragments = st.tuples(st.integers(0, len(wire)), st.integers(0, 200)).map(lambda at: wire[at[0] :][: at[1]])
    words = st.sampled_from([*markers, wire, wire[:90], " ", "\\", '"']) | fragments
    text = "".join(data.draw(st.lists(words, max_size=8)))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6))), len(text)]
    pieces = [text[cuts[index] : cuts[index + 1]] for index in range(len(cuts) - 1)]
    assert parse(PROMPTS[family], pieces) == parse(PROMPTS[family], text) == parse(PROMPTS[family], [text])


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "integer"}, "12", 12),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "2026-01-01", "2026-01-01"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, "[1]", [1]),
    ],
)
def test_glm_types_values_by_the_schema(schema, raw, value):
    prompt = prepare("glm", tools=[tool("f", {"x": schema})])
    _, _, [[_, arguments]] = parse(
        prompt, f"</think><tool_call>f<arg_key>x</arg_key><arg_value>{raw}</arg_value></tool_call>"
    )
    assert json.loads(arguments) == {"x": value}


def test_kimi_numbers_new_calls_after_the_earlier_ones():
    history = [user("Hi"), {"role": "assistant", "tool_calls": [call("ping", {})]}, {"role": "tool", "content": "ok"}]
    parser = prepare("kimi", history, tools=TOOLS).new_parser()
    parser.push(WIRE["kimi"])
    assert [made.id for made in parser.read().calls] == ["functions.save:1", "functions.ping:2"]


def test_a_structured_answer_may_spell_a_marker():
    prompt = prepare("plain", tools=TOOLS, structured_outputs=StructuredOutputsParams(json_object=True))
    assert parse(prompt, '{"a": "<tool_call>"}') == ("", '{"a": "<tool_call>"}', [])
