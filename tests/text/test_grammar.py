import json
import random
import re

import jsonschema
import numpy as np
import pytest

from latentserve.errors import RequestError
from latentserve.sampling_params import StructuredOutputsParams as Structured
from latentserve.text.chat import constraints
from latentserve.text.grammar.matcher import GrammarCompiler
from latentserve.text.tokenizer.detokenizer import Detokenizer
from tests.text.calls import check_random_calls
from tests.text.families import FAMILIES, SPARE_IDS, compiler, load, prepare, tool

POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "next": {"$ref": "#/$defs/point"}}}
TOOLS = [
    tool("get"),
    tool(
        "get_weather",
        {
            "city": {"type": "string", "minLength": 1, "maxLength": 6},
            "unit": {"enum": ["c", "cf", 3, None]},
            "days": {"type": "integer", "minimum": 1, "maximum": 5},
            "code": {"type": "string", "pattern": "^[A-C]{2}\\d$"},
        },
        ["city", "days"],
    ),
    tool(
        "files.write",
        {
            "arguments": {"type": "string"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "size": {"type": ["string", "integer"], "maximum": 3},
            "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
            "mode": {"allOf": [{"$ref": "#/$defs/mode"}]},
            "anything": {},
            "never": False,
        },
        ["arguments", "size", "unlisted"],
        **{"$defs": {"point": POINT | {"additionalProperties": False}, "mode": {"enum": ["a", "true"]}}},
    ),
    tool("tally", {"n": {"type": "boolean"}}, additionalProperties={"type": "integer"}),
    tool(
        "either", {"a": {"type": "integer"}, "b": {"type": "string"}}, anyOf=[{"required": ["a"]}, {"required": ["b"]}]
    ),
]
VALIDATORS = {t["function"]["name"]: jsonschema.Draft202012Validator(t["function"]["parameters"]) for t in TOOLS}
ANY_OBJECT = jsonschema.Draft202012Validator({"type": "object"})
ANSWER = {"type": "object", "properties": {"s": {"type": "string"}}, "required": ["s"], "additionalProperties": False}
EVERY_VOCABULARY = pytest.mark.parametrize("as_tokens", [True, False], ids=["marker tokens", "marker text"])


def structured_grammar(params):
    return constraints.structured_grammar(params, {}).encode()


def allowed(matcher, size):
    row = np.full(-(-size // 32), -1, np.int32)
    matcher.fill_mask(row)
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def walk(prompt, family, as_tokens, rng):
    """Samples allowed tokens until the stop id. Half the time it tries to write a marker, in or out of place.

    Returns the message, and how many openers were spelled in ordinary tokens where only K3's own tokens are markup.
    """
    grammars, tokenizer = compiler(family, as_tokens)
    matcher, form = grammars.compile(prompt.constraint.encode()), prompt.shape.tool_format
    phrases = [
        form.opener,
        form.call_end,
        form.section_end,
        getattr(form, "value_end", "}"),
        *vars(form.channels).values(),
    ]
    phrases = [phrase for phrase in phrases if phrase] + ['"', "]", "}", "null", "2", "\n\n", "<|im_end|>"]
    detokenizer, parser, wish = Detokenizer(tokenizer, keep_markers=True), prompt.new_parser(), []
    elements, spelled = prompt.shape.element_ids, ""
    for _ in range(20_000):
        options = allowed(matcher, tokenizer.size + SPARE_IDS)
        assert options and options[-1] < tokenizer.size and matcher.error is None, parser.message()
        if not wish and rng.random() < 0.5:
            phrase = rng.choice(phrases)
            wish = tokenizer.encode_chat(tokenizer.control_set.disarm(phrase) if rng.random() < 0.2 else phrase)
        token = wish.pop(0) if wish else None
        if token not in options:
            token, wish = rng.choice(options), []
        assert matcher.accept(token)
        if token == tokenizer.eos_id:
            parser.push(detokenizer.finish())
            parser.finish()
            return parser.message(), spelled.count(form.opener)
        parser.push(text := detokenizer.push(token), token)
        spelled += text if elements and token not in elements else "\0"
    raise AssertionError(f"the walk did not end: {parser.message()}")


def check_walks(family, as_tokens, count, **request):
    rng = random.Random(0)
    prompts = [
        prepare(family, None, as_tokens, tools=TOOLS, chat_template_kwargs={"thinking": thinks}, **request)
        for thinks in (False, True)
    ]
    walks = [walk(prompts[index % 2], family, as_tokens, rng) for index in range(count)]
    for message, spelled in walks:
        assert message.content.count(prompts[0].shape.tool_format.opener) <= spelled or "structured_outputs" in request
        for made in message.calls:
            assert made.name in VALIDATORS or "tool_choice" not in request
            VALIDATORS.get(made.name, ANY_OBJECT).validate(json.loads(made.arguments))
    return [message for message, _ in walks]


@EVERY_VOCABULARY
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_every_walk_makes_valid_calls(family, as_tokens, count):
    required = check_walks(family, as_tokens, count, tool_choice="required")
    assert all(message.calls and not message.content for message in required)
    assert family != "plain" or all(len(message.calls) == 1 for message in required)
    auto = check_walks(family, as_tokens, count + 4)
    assert {bool(message.calls) for message in auto} == {True, False}


@EVERY_VOCABULARY
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("count", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_every_valid_call_is_admitted_and_returned(family, as_tokens, count):
    rng = random.Random(f"{family} {as_tokens}")
    for _ in range(count):
        check_random_calls(load(family, as_tokens)[0], *compiler(family, as_tokens), rng)


@EVERY_VOCABULARY
@pytest.mark.parametrize("family", FAMILIES)
def test_a_named_choice_makes_that_call_once(family, as_tokens):
    choice = {"type": "function", "function": {"name": "get_weather"}}
    for message in check_walks(family, as_tokens, 4, tool_choice=choice):
        assert [made.name for made in message.calls] == ["get_weather"]


@EVERY_VOCABULARY
@pytest.mark.parametrize("family", ["v3", "v4", "glm", "plain", "k3"])
def test_tools_with_a_schema_give_calls_or_an_answer(family, as_tokens):
    messages = check_walks(family, as_tokens, 14, structured_outputs=Structured(json=ANSWER), parallel_tool_calls=False)
    assert {len(message.calls) for message in messages} == {0, 1}
    for message in messages:
        assert not message.content if message.calls else json.loads(message.content).keys() == {"s"}


def test_no_call_opens_under_the_choice_none():
    assert not any(message.calls for message in check_walks("glm", True, 6, tool_choice="none"))


@pytest.mark.parametrize("family", FAMILIES)
@EVERY_VOCABULARY
def test_calls_as_the_model_writes_them_are_allowed(family, as_tokens):
    template = "{{ tools }}" if family == "plain" else None  # one that knows tools gets parallel calls
    prompt = prepare(
        family, None, as_tokens, tools=TOOLS, chat_template=template, chat_template_kwargs={"thinking": False}
    )
    arguments = {"arguments": 'a < "b"\n', "note": None, "size": 2, "points": [{"x": 1, "next": {}}], "unlisted": ""}
    calls = [("get", {}), ("files.write", arguments), ("tally", {"n": True, "nn": 4})]
    grammars, tokenizer = compiler(family, as_tokens)
    matcher = grammars.compile(prompt.constraint.encode())
    for token in [*tokenizer.encode("One moment. " + prompt.shape.tool_format.write(calls)), tokenizer.eos_id]:
        assert token in allowed(matcher, tokenizer.size + SPARE_IDS)
        assert matcher.accept(token)


@EVERY_VOCABULARY
@pytest.mark.parametrize("family", ["v4", "glm"])
def test_a_generous_length_limit_does_not_exhaust_the_lexer(family, as_tokens):
    tools = [tool("f", {"x": {"type": ["string", "array", "null"], "maxLength": 100_000}})]
    prompt = prepare(family, None, as_tokens, tools=tools, chat_template_kwargs={"thinking": False})
    grammars, tokenizer = compiler(family, as_tokens)
    matcher, form = grammars.compile(prompt.constraint.encode()), prompt.shape.tool_format
    for token in tokenizer.encode(form.write([("f", {"x": "null " + form.value_end[:-1]})])):
        assert token in allowed(matcher, tokenizer.size + SPARE_IDS) and matcher.accept(token)


@EVERY_VOCABULARY
@pytest.mark.parametrize(
    ("params", "pattern"),
    [
        (Structured(json=json.dumps(ANSWER)), r'\{\s*"s"\s*:\s*".*"\s*\}'),
        (Structured(json_object=True), r"\{.*\}"),
        (Structured(regex=r"\d{2}/[ab]+"), "[0-9]{2}/[ab]+"),
        (Structured(choice=["yes", "yes!", "<|im_end|>", '"é"']), r'yes!?|<\|im_end\|>|"é"'),
        (Structured(grammar='start: "(" NUMBER ")"\nNUMBER: /[1-3]/'), r"\([1-3]\)"),
        (Structured(grammar='root ::= item ("," item)?\nitem ::= [a-c]'), "[a-c](,[a-c])?"),
    ],
)
def test_a_constraint_applies_after_the_reasoning(params, pattern, as_tokens):
    prompt, rng = prepare("glm", None, as_tokens, structured_outputs=params), random.Random(1)
    messages = [walk(prompt, "glm", as_tokens, rng)[0] for _ in range(4)]
    assert any(message.reasoning for message in messages)
    assert all(re.fullmatch(pattern, message.content, re.DOTALL) for message in messages)


def test_stop_ids_are_allowed_exactly_where_the_grammar_may_end():
    tokenizer = load("plain")[1]
    (a,), (b,), (c,) = (tokenizer.encode(text) for text in "xyz")
    stops = [c, tokenizer.eos_id]  # one of them is also ordinary text
    matcher = GrammarCompiler(tokenizer, tokenizer.size, stops).compile(structured_grammar(Structured(regex="[xz]y?")))
    assert allowed(matcher, tokenizer.size) == [a]
    assert not matcher.accept(b) and not matcher.accept(c) and not matcher.accept(10**6)
    assert matcher.accept(a) and not matcher.finished
    assert allowed(matcher, tokenizer.size) == [b, *stops]
    assert matcher.accept(b) and matcher.finished
    assert allowed(matcher, tokenizer.size) == stops
    assert not matcher.accept(a) and matcher.accept(c) and matcher.error is None
    matcher.rollback(2)
    assert not matcher.finished and allowed(matcher, tokenizer.size) == [b, *stops]
    assert matcher.accept(c) and matcher.finished and not matcher.accept(b)


@EVERY_VOCABULARY
@pytest.mark.parametrize("family", ["v3", "v4", "glm"])
def test_rollback_restores_every_mask(family, as_tokens):
    prompt = prepare(family, None, as_tokens, tools=TOOLS, chat_template_kwargs={"thinking": False})
    grammars, tokenizer = compiler(family, as_tokens)
    text = "So " + prompt.shape.tool_format.write([("get_weather", {"city": "Paris", "days": 2})])
    tokens, size = [*tokenizer.encode(text), tokenizer.eos_id], tokenizer.size + SPARE_IDS
    plain, drafting = grammars.compile(prompt.constraint.encode()), grammars.compile(prompt.constraint.encode())
    for index, token in enumerate(tokens):
        drafts = tokens[index : index + 4]
        for draft in drafts:
            assert drafting.accept(draft) and allowed(drafting, size)
        drafting.rollback(len(drafts))
        assert allowed(drafting, size) == allowed(plain, size)
        assert plain.accept(token) and drafting.accept(token)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"regex": "a("}, "unclosed group"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choice": []}, "choice"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[" * 100_000}, "not valid JSON"),
        ({"json": "[]"}, "JSON schema"),
        ({"json": {"type": "thing"}}, "thing"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": nested(70)}, "nested more than 64"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "GBNF"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_cause(params, cause):
    with pytest.raises(RequestError, match=cause):
        structured_grammar(Structured(**params))


def test_the_deepest_schema_compiles():
    grammars, _ = compiler()
    assert not grammars.compile(structured_grammar(Structured(json=nested(62)))).finished


def reference_chain(length, depth):
    def wrapped(schema, depth):
        return {"type": "array", "items": wrapped(schema, depth - 1)} if depth else schema

    links = {str(index): wrapped({"$ref": f"#/$defs/{index + 1}"}, depth) for index in range(length)}
    return {"json": {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}}


def rule_chain(length, depth):
    rules = [f"a{index}: {'(' * depth}a{index + 1}{')' * depth}" for index in range(length)]
    return {"grammar": "\n".join(["start: a0", *rules, f'a{length}: "a"'])}


@pytest.mark.parametrize(
    ("chain", "longest", "depth"),
    [(reference_chain, 333, 0), (reference_chain, 18, 50), (rule_chain, 1498, 0), (rule_chain, 136, 10)],
)
def test_long_chains_are_refused_before_they_overflow_the_stack(chain, longest, depth):
    assert compiler()[0].compile(structured_grammar(Structured(**chain(longest, depth)))).error is None
    with pytest.raises(RequestError, match="too large"):
        structured_grammar(Structured(**chain(longest + 1, depth)))


def test_compiling_refuses_what_is_no_grammar():
    with pytest.raises(RequestError, match="cannot be enforced"):
        compiler()[0].compile("{")


def allows_argument(family, schema, value):
    prompt = prepare(family, tools=[tool("f", {"x": schema})], chat_template_kwargs={"thinking": False})
    grammars, tokenizer = compiler(family)
    tokens = tokenizer.encode(prompt.shape.tool_format.write([("f", {"x": value})]))
    return all(map(grammars.compile(prompt.constraint.encode()).accept, tokens))


@pytest.mark.parametrize("family", ["kimi", "v4", "glm"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date"}, "2026-12-31", "2026-11-31"),
        ({"format": "date-time"}, "2026-02-03T23:59:00.5+01:00", "2026-02-03 23:59"),
        ({"format": "email"}, "a.b@example.org", "a@"),
        ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ({"pattern": "b+c"}, "abbcd", "acb"),
        ({"minLength": 2, "maxLength": 2}, "天气", "天"),
        ({"allOf": [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}]}, "b", "a"),
    ],
)
def test_a_string_argument_follows_its_schema(family, schema, good, bad):
    schema = {"type": "string"} | schema
    assert allows_argument(family, schema, good) and not allows_argument(family, schema, bad)


def test_a_strict_tool_is_refused_for_what_tags_cannot_enforce():
    for definition in [tool("f", {"x": {"type": "string", "format": "ipv4"}}), tool("f", {'a" string="b': {}})]:
        assert prepare("v4", tools=[definition]).constraint.grammar
        definition["function"]["strict"] = True
        with pytest.raises(RequestError, match="cannot be enforced"):
            prepare("v4", tools=[definition])
