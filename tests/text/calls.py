"""Random tools with random valid calls, and a model that says a given reply through the grammar and the parser."""

import json

import jsonschema
import numpy as np

from latentserve.text.chat.prompt import ChatRequest
from latentserve.text.tokenizer.detokenizer import Detokenizer
from latentserve.text.tools.tagged import TaggedFormat

KEYS = ["path", "pat", "paths", "limit", "name", "arguments", "type", "a/b", "größe", "名前", "x y", "id", "_", "0"]
WORDS = [
    "a",
    "Paris",
    "Zoë",
    "天气",
    "😀",
    " ",
    "\n",
    "\t",
    '"',
    "\\",
    "/",
    "</b>",
    "<div>",
    "2 < 3",
    ">",
    "{x}",
    "[WIP]",
]
WORDS += ["</think>", "<think>", "｜", "\x7f", "\x01", "```", "'", ",", ": ", "</", "1 2", "nul"]
STRINGS = [
    ({"pattern": r"^[a-z]+-\d{2}$"}, ["ab-12", "z-00"]),
    ({"pattern": r"^\S+$"}, ["Zoë/😀", 'a"b\\']),
    ({"pattern": "^x|y$"}, ["xé\n", "天y"]),
    ({"pattern": r"^[\u4e00-\u9fa5]{2}$"}, ["天气"]),
    ({"format": "date"}, ["2026-12-31"]),
    ({"format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"]),
    ({"minLength": 2, "maxLength": 3}, ["😀é", 'a"\n']),
    ({"enum": ["c", "cf", "Zoë", "a/b", ""]}, ["c", "cf", "Zoë", "a/b", ""]),
]
SCALARS = [
    ({"type": "integer"}, [0, -7, 10**20]),
    ({"type": "integer", "minimum": 1, "exclusiveMaximum": 50}, [1, 49]),
    ({"type": "integer", "multipleOf": 5}, [0, -15]),
    ({"type": "number"}, [0.5, -3, 1e-7, 2.5e30]),
    ({"type": "number", "minimum": 0, "maximum": 1}, [0, 0.25, 1, 1e-5, 2.5e-9]),
    ({"type": "boolean"}, [True, False]),
    (
        {"enum": [1, 2.5, None, "many", [1, "a"], {"k": 1, "j": None}]},
        [1, 2.5, None, "many", [1, "a"], {"j": None, "k": 1}],
    ),
    ({"const": True}, [True]),
    ({}, [None, 3, "[WIP] word", [1, {"a": []}], {"b": "c"}]),
]
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"type": "integer"}}, "required": ["n"]}


def random_text(rng):
    return "".join(rng.choices(WORDS, k=rng.randrange(6)))


def random_schema(rng, depth):
    """A schema, and a function that makes random values of it."""
    match rng.randrange(12 if depth else 6):
        case 0 | 1:
            return {"type": "string"}, lambda: random_text(rng)
        case 2:
            return {
                "type": "string",
                "minLength": 1,
                "maxLength": rng.choice([40, 8000]),
            }, lambda: random_text(rng) + "."
        case 3:
            schema, values = rng.choice(STRINGS)
            return {"type": "string"} | schema, lambda: rng.choice(values)
        case 4 | 5:
            schema, values = rng.choice(SCALARS)
            return schema, lambda: rng.choice(values)
        case 6:
            (schema, make), least = random_schema(rng, depth - 1), rng.randrange(2)
            array = {"type": "array", "items": schema, "minItems": least} | rng.choice([{}, {"maxItems": 3}])
            return array, lambda: [make() for _ in range(rng.randint(least, 3))]
        case 7:
            items = [random_schema(rng, depth - 1) for _ in range(2)]
            array = {"type": "array", "prefixItems": [schema for schema, _ in items], "items": False}
            return array, lambda: [make() for _, make in items[: rng.randrange(3)]]
        case 8:
            options = [
                random_schema(rng, depth - 1),
                rng.choice([({"type": "null"}, lambda: None), random_schema(rng, 1)]),
            ]
            return {"anyOf": [schema for schema, _ in options]}, lambda: rng.choice(options)[1]()
        case 9:
            return {"$ref": "#/$defs/node"}, lambda: rng.choice(
                [{"n": 1}, {"n": 2, "next": {"next": {"n": 4}, "n": 3}}]
            )
    return random_object(rng, depth - 1)


def random_object(rng, depth):
    properties = {key: random_schema(rng, depth) for key in rng.sample(KEYS, rng.randrange(6))}
    required = [key for key in properties if rng.random() < 0.4]
    schema = {
        "type": "object",
        "properties": {key: each for key, (each, _) in properties.items()},
        "required": required,
    }
    if (kind := rng.randrange(4)) == 0:
        schema["additionalProperties"] = False
    elif kind == 1:
        schema["additionalProperties"], _ = properties["limits"] = random_schema(rng, 0)

    def make():
        keys = [key for key in properties if key in required or rng.random() < 0.7]
        return {key: properties[key][1]() for key in rng.sample(keys, len(keys))}

    return schema, make


def random_calls(rng):
    """Tools, and valid calls of them."""
    tools, makers = [], {}
    for name in rng.sample(["get", "get_weather", "files.read", "mcp__a__b-c", "查询"], 3):
        schema, makers[name] = random_object(rng, 2)
        function = {"name": name, "parameters": schema | {"$defs": {"node": NODE}}, "strict": rng.random() < 0.3}
        tools.append({"type": "function", "function": function})
    calls = [(name, makers[name]()) for name in rng.choices([*makers], k=rng.randint(1, 3))]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    assert all(jsonschema.Draft202012Validator(schemas[name]).is_valid(arguments) for name, arguments in calls)
    return tools, calls


def allowed(matcher, size):
    row = np.full(-(-size // 32), -1, np.int32)
    matcher.fill_mask(row)
    return np.unpackbits(row.view(np.uint8), bitorder="little")


def say(prompt, compiler, tokenizer, pieces, stops=None):
    """A model that writes each piece if the grammar admits all its tokens, and otherwise goes on to the next.

    Returns the parsed reply, and the pieces that were refused. None stands for the end of the turn.
    """
    matcher, parser = compiler.compile(prompt.constraint.encode() or "{}"), prompt.new_parser(stops)
    detokenizer, refused = Detokenizer(tokenizer, keep_markers=True), []
    for piece in [*pieces, None]:
        tokens = [tokenizer.eos_id] if piece is None else tokenizer.encode_chat(piece)
        for count, token in enumerate(tokens):
            if not allowed(matcher, compiler.vocab_size)[token]:
                matcher.rollback(count)
                refused.append(piece)
                break
            assert matcher.accept(token), matcher.error
        else:
            if piece is None:
                break
            for token in tokens:
                parser.push(detokenizer.push(token), token)
    parser.finish()
    return parser.message(), refused


def check_random_calls(chat, compiler, tokenizer, rng):
    """The grammar admits every token of valid calls, and the parser returns the same calls."""
    tools, calls = random_calls(rng)
    request = ChatRequest([{"role": "user", "content": "Hi"}], tools, rng.choice(["auto", "required"]))
    request.chat_template_kwargs = {"thinking": rng.random() < 0.5}
    prompt = chat.prepare(request)
    shape, form = prompt.shape, prompt.shape.tool_format
    calls = calls if shape.tool_choice.parallel else calls[:1]
    written = calls
    if not isinstance(form, TaggedFormat):
        style = rng.choice([{}, {"ensure_ascii": False}, {"separators": (",", ":")}, {"indent": 2}])
        written = [(name, json.dumps(arguments, **style)) for name, arguments in calls]
    reasoning = "Is 2 <3, or <b>?\n" if shape.reasoning == "open" else ""
    content = "See <a>." if request.tool_choice == "auto" else ""
    channels = form.channels
    text = (reasoning and reasoning + channels.end_think + channels.answer) + content + channels.end_answer
    text += form.write(written) + channels.end
    reply, refused = say(prompt, compiler, tokenizer, [text])
    assert not refused, (text, tools)
    assert (reply.reasoning, reply.content) == (reasoning, content)
    parsed = [(made.name, json.loads(made.arguments)) for made in reply.calls]
    assert json.dumps(parsed) == json.dumps(calls), (text, tools)
