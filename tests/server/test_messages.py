"""Anthropic's Messages API, through the official client and against its types."""

import json
import re

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter

from latentserve.server.anthropic.bodies import CountTokensBody
from latentserve.server.turns.transcript import pack_reasoning
from tests.server.harness import HELLO, MODEL, wait_for
from tests.server.reciter import ANSWER, THOUGHT
from tests.server.turns import CITY, RULES, calls, chat_call, read_events
from tests.text.families import FAMILIES, load

WEATHER = {"name": "weather", "description": "Today's.", "input_schema": CITY}
EVENTS = TypeAdapter(RawMessageStreamEvent | ErrorResponse)
CACHED = {"cache_control": {"type": "ephemeral"}}


def client_of(server, key="secret"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=120)


def post(server, path="/v1/messages", **fields):
    return server.http.post(path, json={"model": MODEL, "max_tokens": 200, "messages": HELLO} | fields)


def reply(server, stream, **fields):
    """The message. If streamed, it is put together from the events, whose order is checked."""
    response = post(server, stream=stream, **fields)
    if not stream:
        Message.model_validate_json(response.text, strict=True)
        return response.json()
    events = read_events(response, EVENTS)
    order = " ".join(event["type"].removeprefix("content_block_") for event in events)
    assert re.fullmatch(r"message_start( start( delta)* stop)* message_delta message_stop", order)
    message = events[0]["message"]
    for event in events[1:-2]:
        message["content"] += [event["content_block"]] if "content_block" in event else []
        assert event["index"] == len(message["content"]) - 1
        block = message["content"][-1]
        block |= {key: block.get(key, "") + piece for key, piece in event.get("delta", {}).items() if key != "type"}
    return message | events[-2]["delta"] | {"usage": events[-2]["usage"]}


def summary(message):
    def value(block):
        if block["type"] == "tool_use":
            return json.loads(block["partial_json"]) if "partial_json" in block else block["input"]
        return block[block["type"]]

    return [(block.get("name", block["type"]), value(block)) for block in message["content"]]


def conversation(messages=HELLO, **fields):
    return CountTokensBody.model_validate({"messages": messages, **fields}).conversation()


def text(words):
    return {"type": "text", "text": words}


def use(id, name="weather", **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def result(id, content, **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def thought(words):
    return {"type": "thinking", "thinking": words, "signature": "another provider's"}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
@pytest.mark.parametrize("stream", [False, True])
def test_the_client_finishes_a_tool_loop_and_its_second_round_is_cached(reciter, stream, display):
    messages, replies = [{"role": "user", "content": f"Weather in Bern? {stream} {display}"}], []
    with client_of(reciter) as client:
        for number in range(2):
            system = [text(f"x-anthropic-billing-header: cc_version=2.1; cch={number};"), text(RULES) | CACHED]
            request = {"model": MODEL, "system": system, "messages": messages, "tools": [WEATHER]}
            request["thinking"] = {"type": "adaptive", "display": display}
            if stream:
                with client.messages.stream(**request, max_tokens=32000) as events:
                    message = events.get_final_message()
            else:
                message = client.messages.create(**request, max_tokens=32000)
            usage = message.usage
            count = client.messages.count_tokens(**request).input_tokens
            assert usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens == count
            replies.append((message, count))
            results = [result(block.id, "sunny") for block in message.content if block.type == "tool_use"]
            messages += [{"role": "assistant", "content": message.content}, turn("user", *results)]
    (first, first_count), (second, second_count) = replies
    thinking, call = first.content
    assert thinking.thinking == (THOUGHT if display == "summarized" else "") and thinking.signature
    assert (call.name, call.input, first.stop_reason) == ("weather", {"city": "Bern"}, "tool_use")
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    assert second.usage.cache_read_input_tokens > first_count - 64
    sent = {"role": "assistant", "reasoning": THOUGHT, "tool_calls": [chat_call(call.id, "weather", call.input)]}
    chat = [{"role": "system", "content": RULES}, messages[0], sent]
    chat.append({"role": "tool", "tool_call_id": call.id, "content": "sunny"})
    tools = [{"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": CITY}}]
    assert reciter.http.post("/tokenize", json={"messages": chat, "tools": tools}).json()["count"] == second_count


@pytest.mark.parametrize(("stream", "burst"), [(False, 1), (True, 1), (True, 7), (True, 999)])
def test_reasoning_text_and_calls_become_blocks(scripted, stream, burst):
    said = "Hm é.</think>One moment." + calls([("weather", {"city": 'B"ern'}), ("weather", {"city": "Zürich"})])
    message = reply(scripted, stream, tools=[WEATHER], **scripted.script(said, burst=burst, delay=0.002))
    asked = [("weather", {"city": 'B"ern'}), ("weather", {"city": "Zürich"})]
    assert summary(message) == [("thinking", "Hm é."), ("text", "One moment."), *asked]
    assert message["stop_reason"] == "tool_use" and len({block.get("id") for block in message["content"]}) == 3
    assert 0 < message["usage"]["output_tokens_details"]["thinking_tokens"] < 10 < message["usage"]["output_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_stop(scripted, server, stream):
    def ending(server, **fields):
        message = reply(server, stream, **fields)
        return summary(message), message["stop_reason"], message["stop_sequence"]

    script = scripted.script("#;</think>#$;%")
    assert ending(scripted, **script) == ([("thinking", "#;"), ("text", "#$;%")], "end_turn", None)
    assert ending(scripted, stop_sequences=[";"], **script) == (
        [("thinking", "#;"), ("text", "#$")],
        "stop_sequence",
        ";",
    )
    assert ending(scripted, max_tokens=1, **script) == ([("thinking", "#")], "max_tokens", None)
    assert ending(scripted, max_tokens=0, **script) == ([], "max_tokens", None)
    nearly_full = [{"role": "user", "content": "#" * 490}]
    assert ending(server, messages=nearly_full, ignore_eos=True)[1] == "model_context_window_exceeded"


def test_a_call_that_is_cut_short_keeps_its_complete_arguments(scripted):
    script = scripted.script("</think>" + calls([("weather", {"city": "Bern", "note": "#" * 99})]))
    tool = WEATHER | {"input_schema": {"type": "object"}}
    message = reply(scripted, False, tools=[tool], max_tokens=60, **script)
    assert (summary(message), message["stop_reason"]) == ([("weather", {"city": "Bern"})], "max_tokens")


def test_a_prefilled_reply_is_continued(scripted):
    messages = [*HELLO, {"role": "assistant", "content": "The answer is"}]
    assert load("glm")[0].prepare(conversation(messages)).text.endswith("assistant:The answer is")
    assert summary(reply(scripted, False, messages=messages, **scripted.script(" 4."))) == [("text", " 4.")]


def test_a_format_and_a_forced_tool_are_enforced(server):
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
    message = reply(server, False, output_config={"format": {"type": "json_schema", "schema": schema}}, seed=1)
    assert json.loads(message["content"][0]["text"]) == {"a": 1}
    for choice in ({"type": "any"}, {"type": "tool", "name": "f"}):
        message = reply(server, True, tools=[{"name": "f", "input_schema": schema}], tool_choice=choice, seed=1)
        assert summary(message) == [("f", {"a": 1})]


def test_a_thinking_budget_ends_the_reasoning(reciter):
    message = reply(reciter, False, tools=[WEATHER], thinking={"type": "enabled", "budget_tokens": 0})
    assert summary(message) == [("weather", {"city": "Bern"})]


def test_blocks_become_the_messages_of_a_chat():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    hidden = {"type": "thinking", "thinking": "", "signature": pack_reasoning("é")}
    messages = [
        turn("user", text("a") | CACHED, document),
        {"role": "user", "content": "b"},
        turn(
            "assistant",
            thought("hm"),
            {"type": "redacted_thinking", "data": "x"},
            hidden,
            text("c") | {"citations": None},
        ),
        turn("assistant", use("1", city="Bern"), use("2")),
        turn("user", text("d"), result("1", [text("e"), image]), result("2", "gone", is_error=True)),
    ]
    assert conversation(messages, system="x-anthropic-billing-header: cch=1;\nBe brief.").messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "a\nT\nD\nb"},
        {
            "role": "assistant",
            "content": "c",
            "reasoning": "hm\né",
            "tool_calls": [chat_call("1", "weather", {"city": "Bern"}), chat_call("2", "weather", {})],
        },
        {
            "role": "tool",
            "tool_call_id": "1",
            "content": "e\n[Content of the type image was left out: this model reads text only.]",
        },
        {"role": "tool", "tool_call_id": "2", "content": "Error: gone"},
        {"role": "user", "content": "d"},
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_prompt_of_an_agent_begins_with_the_one_before(family):
    """As Claude Code sends them: a changing first line, system messages and reminders, and a tool loaded on the way."""
    deferred = {"name": "fetch_page", "input_schema": CITY, "defer_loading": True}
    rounds = [
        [turn("user", text("Go.")), turn("system", text("# Environment"))],
        [
            turn("assistant", thought("hm"), use("1", city="a")),
            turn("user", result("1", [{"type": "tool_reference", "tool_name": "fetch_page"}]), text("Go on.")),
            {"role": "system", "content": "<total_tokens>9 tokens left</total_tokens>"},
        ],
        [
            turn("assistant", thought("so"), use("2", "fetch_page", city="b")),
            turn("user", result("2", "page"), text("<system-reminder>Plan.</system-reminder>")),
            turn("system", {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}),
        ],
    ]
    prompts, messages, keep = [], [], {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    for number, added in enumerate(rounds):
        messages += added
        fields = {"system": [text(f"x-anthropic-billing-header: cch={number};"), text("Rules.")]}
        fields |= {"tools": [WEATHER] + [deferred] * bool(number), "thinking": {"type": "adaptive"}}
        request = conversation(messages, context_management=keep, **fields)
        prompts.append(load(family)[0].prepare(request))
    first, second, third = (prompt.text.removesuffix("<think>") for prompt in prompts)
    if family == "plain":  # its cue ends in a line break that a reply's own start repeats
        first, second = first.rstrip(), second.rstrip()
    assert second.startswith(first) and third.startswith(second) and "billing" not in third
    assert [message["role"] for message in request.messages].count("system") == 1
    assert request.messages[-1]["role"] == "tool" and "Plan." in request.messages[-1]["content"]
    assert third.count('"name": "fetch_page", "parameters"') == 1
    callable_tools = [list(prompt.shape.tool_choice.tools) for prompt in prompts]
    assert callable_tools == [["weather"], ["weather", "fetch_page"], ["fetch_page"]]


def test_system_messages_define_tools_set_the_effort_and_expire():
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER}}
    brief = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    messages = [*HELLO, brief, turn("system", addition) | {"output_config": {"effort": "max"}}]
    request = conversation(messages, output_config={"effort": "low"})
    assert request.reasoning_effort == "max" and request.unlisted_tools == {"weather"}
    assert "Be brief." in request.messages[0]["content"] and '"Today\'s."' in request.messages[0]["content"]
    assert "Be brief." not in str(conversation([*messages, turn("assistant", text("a")), *HELLO]).messages)


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "abc"), ({"type": "thinking_turns", "value": 2}, "bc"), (None, "c")]
)
def test_context_management_says_which_reasoning_stays(keep, kept):
    messages = [each for words in "abc" for each in (*HELLO, turn("assistant", thought(words), text("!")))] + HELLO
    request = conversation(messages, context_management={"edits": [{"type": "clear_thinking_20251015", "keep": keep}]})
    assert "".join(message.get("reasoning", "") for message in request.messages) == kept
    assert request.chat_template_kwargs == {"clear_thinking": False}


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"max_tokens": None}, 400, "max_tokens: Field required"),
        ({"messages": []}, 400, "messages: "),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "messages.0: "),
        ({"messages": [turn("user", {"type": "image"})]}, 400, "content.0: The type 'image' is not supported"),
        ({"messages": [turn("user", {"type": "text"})]}, 400, "content.0.text.text: Field required"),
        ({"messages": [turn("user", result("1", [{"type": "tool_reference", "tool_name": "f"}]))]}, 400, "'f' not"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "'web_search_20250305' is a tool"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "f"}}, 400, "names 'f'"),
        ({"mcp_servers": [{"name": "a"}]}, 400, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, 400, "'compact_20260112' is not"),
        ({"output_config": {"task_budget": {"total": 9}}}, 400, "task_budget"),
        ({"response_format": {"type": "json_object"}}, 400, "belongs to /v1/chat/completions"),
        ({"temperature": -1}, 400, "temperature must be"),
        ({"messages": [{"role": "user", "content": "#" * 600}]}, 400, r"^prompt is too long: 6\d\d tokens > 511 max"),
        ({"messages": [{"role": "user", "content": "# " * 600_000}]}, 400, r"^prompt is too long: \d+ tokens > "),
        ({"model": "claude"}, 404, "Use `tiny`"),
    ],
)
def test_a_bad_request_names_its_cause_in_anthropics_shape(server, fields, status, words):
    response = post(server, stream=True, **fields)
    error = ErrorResponse.model_validate_json(response.text, strict=True).error
    assert response.status_code == status and re.search(words, error.message), error.message
    assert error.type == {400: "invalid_request_error", 404: "not_found_error"}[status]


def test_keys_models_and_unknown_routes_through_the_client(reciter):
    with client_of(reciter) as client:
        models = list(client.models.list())
        assert [model.id for model in models] == [MODEL, "alias"]
        card = ModelInfo.model_validate_json(client.models.with_raw_response.retrieve(MODEL).text(), strict=True)
        assert card.max_input_tokens == 4096
        with pytest.raises(anthropic.NotFoundError) as unknown:
            client.messages.batches.list()
        with pytest.raises(anthropic.AuthenticationError) as refused:
            client.with_options(api_key="wrong").messages.create(model=MODEL, max_tokens=1, messages=HELLO)
    both = {"Authorization": "Bearer another", "x-api-key": "secret"}
    assert reciter.http.get("/v1/models", headers=both).status_code == 200
    assert reciter.http.post("/v1/messages", headers=both, json={}).status_code == 400
    assert unknown.value.body["error"]["type"] == "not_found_error"
    assert refused.value.body["error"]["type"] == "authentication_error" and refused.value.request_id


def test_a_failure_in_a_stream_is_an_error_event(scripted):
    (event,) = read_events(post(scripted, stream=True, **scripted.script(fault="request")), EVENTS)
    assert event["error"] == {"type": "invalid_request_error", "message": "The grammar is too large."}


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_counted_and_frees_its_place(scripted, stream):
    before = scripted.metric("vllm:request_success_total", finished_reason="abort")
    body = {"messages": HELLO, "max_tokens": 99999, "ignore_eos": True, "stream": stream, **scripted.script(delay=0.01)}
    with scripted.send_only("/v1/messages", body):
        wait_for(lambda: scripted.load() == (1, 0))
    scripted.wait_until_idle()
    assert scripted.metric("vllm:request_success_total", finished_reason="abort") == before + 1
