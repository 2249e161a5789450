"""What is enforced of a schema, and what becomes of the rest."""

import json
import random

import jsonschema
import pytest

from latentserve.errors import RequestError
from latentserve.sampling_params import StructuredOutputsParams as Structured
from latentserve.text.chat.constraints import structured_grammar
from latentserve.text.grammar import lark
from latentserve.text.grammar.lark import is_sentence
from tests.text.calls import NODE, allowed, random_schema, say
from tests.text.families import compiler, prepare, strict, tool

INTEGER = {"type": "integer"}
ABC = {"type": "object", "properties": dict.fromkeys("abc", INTEGER), "additionalProperties": False}
SHAPES = [
    {"properties": {"kind": {"const": kind}, size: INTEGER}, "required": ["kind", size], "type": "object"}
    for kind, size in (("circle", "r"), ("square", "side"))
]


def grammar(**params):
    return structured_grammar(Structured(**params), {})


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (ABC | {"minProperties": 1, "maxProperties": 2}, [{}, {"c": 1}, {"c": 1, "a": 1}, {"a": 1, "b": 1, "c": 1}]),
        (ABC | {"required": ["b"], "maxProperties": 2}, [{"a": 1, "b": 1}, {"a": 1, "c": 1}, {"b": 1, "a": 1, "c": 1}]),
        ({"type": "object", "minProperties": 2, "maxProperties": 2}, [{}, {"x": 1}, {"x": 1, "y": 2}]),
        (
            ABC | {"patternProperties": {"^x-": {"type": "string"}, "^a": {"minimum": 5}}},
            [{"x-é": "s", "a": 5}, {"x-a": 1}, {"a": 4}, {"ab": 6}, {"d": 1}],
        ),
        ({"oneOf": SHAPES}, [{"kind": "square", "side": 1}, {"kind": "square", "r": 1}]),
        ({"allOf": [{"anyOf": SHAPES}] * 2}, [{"kind": "circle", "r": 1}, {"kind": 1, "r": 1, "side": 1}]),
        ({"prefixItems": [INTEGER, {"type": "null"}], "items": {"const": "z"}, "minItems": 1, "maxItems": 3},
         [[], [1], [1, None, "z"], [1, None, "z", "z"], [1, 1]]),
        ({"type": "array", "minItems": 3, "maxItems": 10**9}, [[1, 2], [1, 2, 3], [1] * 40]),
        ({"enum": ["ab", "b", 3, 9, True], "minLength": 2, "maximum": 5}, ["ab", "b", 3, 9, True, 1]),
        ({"enum": ["ab", "b", 4, 3], "pattern": "^a", "multipleOf": 2}, ["ab", "b", 4, 3]),
        ({"type": "number", "minimum": 1e-6, "maximum": 1e-5}, [1e-6, 2.5e-6, 1e-5, 2e-5, 9e-7, -1e-6]),
        ({"type": "string", "pattern": r"^[^/\\\d]+$", "maxLength": 3}, ["é😀", '"\n', "a/", "\\", "1", "abcd"]),
        ({"type": "string", "pattern": "(?i)^é.$"}, ["Éa", "é\t", "e.", "é\n!"]),
        ({"type": "string", "pattern": r"^[\w\-\]]+\.(a|b)$|-&~"}, ["a-].b", "a.c", "x-&~y", "-&"]),
        ({"$defs": {"a": {"$anchor": "n", "type": "integer"}}, "items": {"$ref": "#n"}}, [[1], ["a"]]),
        ({"properties": {"a": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"type": "object", "required": ["x"],
          "properties": {"x": False}}}}, [{}, {"a": {}}, {"a": {"x": 1}}]),
    ],
)  # fmt: skip
def test_a_grammar_agrees_with_a_validator(schema, values):
    source, validator = grammar(json=schema).grammar, jsonschema.Draft202012Validator(schema)
    assert {validator.is_valid(value) for value in values} == {True, False}
    for value in values:
        for escaped in (True, False):
            assert is_sentence(source, json.dumps(value, ensure_ascii=escaped)) == validator.is_valid(value), value


@pytest.mark.parametrize("count", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_walk_under_a_random_schema_ends_in_a_valid_value(count):
    rng, (grammars, tokenizer) = random.Random(0), compiler()
    closers = [tokenizer.eos_id, *(tokenizer.encode(mark)[0] for mark in '"]},')]
    for _ in range(count):
        schema = random_schema(rng, 3)[0] | {"$defs": {"node": NODE}}
        matcher, tokens = grammars.compile(grammar(json=schema).encode()), []
        while tokenizer.eos_id not in tokens[-1:]:
            mask = allowed(matcher, grammars.vocab_size)
            wishes = [token for token in closers if mask[token] and rng.random() < 0.2]
            tokens.append(rng.choice(wishes or mask.nonzero()[0].tolist()))
            assert matcher.accept(tokens[-1]) and not matcher.error and len(tokens) < 5000, schema
        jsonschema.validate(json.loads(tokenizer.decode(tokens[:-1])), schema)


LOOSE = [
    ({"type": "object", "required": None}, "required", {"a": 1}),
    ({"type": "string", "required": True}, "required", "a"),
    ({"type": "int"}, "type", 3),
    ({"type": None}, "type", [1]),
    ({"$ref": "#/components/schemas/Item"}, r"\$ref", {"a": 1}),
    ({"type": "string", "enum": []}, "enum", "a"),
    ({"type": "integer", "enum": ["a"]}, "type' with 'enum", "a"),
    ({"type": "integer", "maximum": 1e20}, "maximum", 3),
    ({"type": "number", "minimum": -1.7976931348623157e308}, "minimum", 3),
    ({"type": "integer", "minimum": 5, "maximum": 1}, "type' with 'minimum' with 'maximum", 3),
    ({"type": "string", "minLength": 5_000_000}, "minLength", "a"),
    ({"type": "string", "maxLength": "9"}, "maxLength", "a"),
    ({"type": "string", "pattern": "^(?!x)"}, "pattern", "a"),
    ({"type": "string", "format": "path"}, "format", "a"),
    ({"type": "array", "uniqueItems": True}, "uniqueItems", [1]),
    ({"type": "array", "items": "string"}, "items", ["a"]),
    ({"type": "object", "propertyNames": {"type": "string"}}, "propertyNames", {"a": "b"}),
    ({"type": "object", "properties": {"a": "string"}}, "properties", {"a": "b"}),
    ({"type": "object", "patternProperties": {"(?=a)": {}}, "additionalProperties": False}, "patternProp", {"a": 1}),
    ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1.5),
    ({"anyOf": []}, "anyOf", 1),
]


@pytest.mark.parametrize("family", ["kimi", "v4", "glm"])
@pytest.mark.parametrize(("schema", "keyword", "value"), LOOSE)
def test_a_loose_part_of_a_tool_is_free_and_the_rest_holds(family, schema, keyword, value):
    loose = tool("loose", {"x": schema, "n": INTEGER}, ["x", "n"])
    prompt = prepare(family, tools=[tool("tidy"), loose], chat_template_kwargs={"thinking": False})
    good, bad = (prompt.shape.tool_format.write([("loose", {"x": value, "n": n})]) for n in (1, "one"))
    message, refused = say(prompt, *compiler(family), [bad, good])
    assert refused == [bad] and json.loads(message.calls[0].arguments) == {"x": value, "n": 1}
    with pytest.raises(RequestError, match=f"tool 'loose', '{keyword}.* cannot be enforced"):
        prepare(family, tools=[tool("tidy"), strict(loose)])


@pytest.mark.parametrize(("schema", "keyword", "value"), LOOSE)
def test_the_same_holds_for_an_answer(schema, keyword, value):
    assert is_sentence(grammar(json={"items": schema}, strict=False).grammar, json.dumps([value]))
    with pytest.raises(RequestError, match=f"'response_format', '{keyword}") as error:
        grammar(json={"type": "array", "items": schema, "minItems": 1}, source="response_format")
    assert error.value.param == "response_format"


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "dict", "properties": {"x": INTEGER}},
        {"type": "array"},
        "none",
        {"properties": {"x": {"$ref": "#/properties/x"}}},
        {"properties": {"x": False}, "required": ["x"]},
        {"properties": {f"k{index}": {} for index in range(2001)}},
        {"allOf": [{"anyOf": [{"required": [f"{a}{b}"]} for b in range(9)]} for a in range(9)]},
    ],
)
def test_a_tool_that_is_not_strict_is_never_refused(parameters):
    prompt = prepare("kimi", tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}])
    assert not say(prompt, *compiler("kimi"), [prompt.shape.tool_format.write([("f", {"x": 1})])])[1]


def test_openapi_nullable_allows_null():
    source = grammar(json={"type": "string", "enum": ["a"], "nullable": True}, strict=False).grammar
    assert [is_sentence(source, text) for text in ("null", '"a"', '"b"')] == [True, True, False]


def test_disable_any_whitespace():
    source = grammar(json_object=True, disable_any_whitespace=True).grammar
    texts = ['{"a":[1,2]}', '{"a": [1, 2]}', '{ "a":1}', '{"a":\n1}', '{"a" :1}']
    assert [is_sentence(source, text) for text in texts] == [True, True, False, False, False]


def _tag(name, **content):
    return {"begin": f"<function={name}>", "end": "</function>", **content}


_JSON, _TEXT = {"type": "json_schema", "json_schema": ABC}, {"type": "any_text"}
_F = '<function=f>{"a": 1}</function>'


@pytest.mark.parametrize(
    ("tag", "good", "bad"),
    [
        (
            {"structures": [_tag("f", schema=ABC), _tag("g", schema={})], "triggers": ["<function="]},
            ["", "1 <func", f"a {_F} b <function=g>[]</function>{_F}"],
            ["<function=h>", '<function=f>{"d": 1}</function>', _F[:-1]],
        ),
        (
            {"format": {"type": "triggered_tags", "triggers": ["<function="], "tags": [_tag("f", content=_JSON)],
                        "at_least_one": True, "stop_after_first": True}},
            [_F], ["", f"a{_F}", _F * 2],
        ),
        (
            {"format": {"type": "tags_with_separator", "separator": ",", "tags": [_tag("f", content=_TEXT)]}},
            ["", f"{_F},<function=f>a</b></function>"], [_F * 2, f"{_F},"],
        ),
        (
            {"format": {"type": "sequence", "elements": [
                _TEXT, {"type": "const_string", "value": "Answer: "},
                {"type": "or", "elements": [{"type": "regex", "pattern": r"\d+"}, _JSON]}]}},
            ["Ans. Answer: 12", "Answer: {}"], ["12", "Answer: a Answer: 1"],
        ),
        (
            {"format": {"type": "sequence", "elements": [_TEXT, {"type": "tag", **_tag("f", content=_JSON)}]}},
            [f"a{_F}"], ["a", f"{_F}a"],
        ),
    ],
)  # fmt: skip
def test_structural_tags(tag, good, bad):
    source = grammar(structural_tag=json.dumps({"type": "structural_tag", **tag})).grammar
    assert [text for text in good + bad if is_sentence(source, text)] == good


def test_a_structural_tag_may_be_made_of_marker_tokens():
    tag = {"structures": [{"begin": "<tool_call>f", "schema": ABC, "end": "</tool_call>"}], "triggers": ["<tool_call>"]}
    prompt, text = prepare("plain", structured_outputs=Structured(structural_tag=tag)), "a<tool_call>f{}</tool_call>b"
    message, refused = say(prompt, *compiler(), ["<tool_call>g", text])
    assert (message.content, refused) == (text, ["<tool_call>g"])


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ({}, "structures"),
        ({"structures": [_tag("f")], "triggers": ["<tool"]}, "trigger"),
        ({"format": {"type": "qwen_xml_parameter"}}, "not supported"),
        ({"format": {"type": "or", "elements": []}}, "one or more"),
        ({"format": {"type": "regex", "pattern": "("}}, "unclosed"),
    ],
)
def test_a_bad_structural_tag_is_refused(tag, cause):
    with pytest.raises(RequestError, match=cause):
        grammar(structural_tag=tag)


@pytest.mark.parametrize("family", ["kimi", "glm"])
def test_tools_that_outgrow_one_grammar_are_held_in_part(family, monkeypatch):
    monkeypatch.setattr(lark, "MAX_GRAMMAR_CHARACTERS", 30_000)
    tools = [tool(f"f{i}", {f"k{i}_{j}": {"enum": [i, j]} for j in range(20)}) for i in range(16)]
    prompt = prepare(family, tools=[*tools[:-1], strict(tools[-1])], reasoning_effort="none")
    calls = [prompt.shape.tool_format.write([(f"f{i}", {f"k{i}_0": "word"})]) for i in (0, 14, 15)]
    message, refused = say(prompt, *compiler(family), calls)
    assert refused == calls[::2] and [json.loads(made.arguments) for made in message.calls] == [{"k14_0": "word"}]
    with pytest.raises(RequestError, match="'tools' is too large"):
        prepare(family, tools=[*map(strict, tools)])


@pytest.mark.slow
def test_more_rules_than_llguidance_has_symbols():
    tools = [tool(f"f{i}", {f"k{j}": dict(ABC) for j in range(4)}) for i in range(1024)]
    prompt = prepare("kimi", tools=tools)
    assert not say(prompt, *compiler("kimi"), [prompt.shape.tool_format.write([("f9", {"k0": {"a": 1}})])])[1]
