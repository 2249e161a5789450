"""OpenAI's Responses API, through the official client and against its types."""

import json
import re

import hypothesis
import openai
import pytest
from hypothesis import strategies
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from latentserve.server.responses.bodies import ResponseBody
from latentserve.server.responses.store import Entry, Store
from latentserve.server.responses.tools import InputReader
from latentserve.server.turns.transcript import pack_reasoning
from latentserve.text.json_input import well_formed
from tests.server.harness import MODEL
from tests.server.reciter import ANSWER, THOUGHT
from tests.server.turns import CITY, RULES, calls, chat_call, read_events

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}}
SKY = {"type": "namespace", "name": "sky", "description": "Above us.", "tools": [WEATHER]}
EVENTS = TypeAdapter(ResponseStreamEvent)


def post(server, **fields):
    return server.http.post("/v1/responses", json={"model": MODEL, "input": "Hello"} | fields)


def reply(server, stream, **fields):
    """The response. If streamed, the events must be in order and add up to it."""
    response = post(server, stream=stream, **fields)
    if not stream:
        Response.model_validate_json(response.text, strict=True)
        return response.json()
    events = read_events(response, EVENTS)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    order = " ".join(event["type"].removeprefix("response.") for event in events)
    growth = r"( \w+\.delta)* \w+\.done"
    item = rf" output_item.added({growth}| \w+_part.added{growth} \w+_part.done) output_item.done"
    assert re.fullmatch(rf"created in_progress({item})* (completed|incomplete)", order)
    final = events[-1]["response"]
    assert events[0]["response"]["output"] == [] and events[-1]["type"] == f"response.{final['status']}"
    for index, (item, (_, whole)) in enumerate(zip(final["output"], summary(final), strict=True)):
        own = [event for event in events if event.get("output_index") == index]
        assert own[-1]["item"] == item and {event["item_id"] for event in own[1:-1]} == {item["id"]}
        assert "".join(event.get("delta", "") for event in own) == whole
    return final


def summary(response):
    def value(item):
        parts = item.get("content") or item.get("summary")
        return parts[0]["text"] if parts else item.get("arguments", item.get("input"))

    return [(item.get("name", item["type"]), value(item)) for item in response["output"]]


def conversation(store=None, **fields):
    return ResponseBody.model_validate(fields).to_request({}, store or Store()).source


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_finishes_a_tool_loop_however_it_sends_the_history(reciter, stream):
    def create(**fields):
        fields |= {"model": MODEL, "instructions": RULES, "tools": [WEATHER]}
        if not stream:
            return reciter.client.responses.create(**fields)
        with reciter.client.responses.stream(**fields) as events:
            return events.get_final_response()

    question = {"role": "user", "content": f"Weather in Bern? {stream}"}
    first = create(input=[question], include=["reasoning.encrypted_content"])
    reasoning, call = first.output
    assert (reasoning.content[0].text, call.name, json.loads(call.arguments)) == (THOUGHT, "weather", {"city": "Bern"})
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    opaque = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    references = [{"type": "item_reference", "id": reasoning.id}, {"id": call.id}]
    seconds = [create(input=[question, *items, output]) for items in (first.output, [opaque, call], references)]
    seconds.append(create(input=[output], previous_response_id=first.id))
    sent = {
        "role": "assistant",
        "reasoning": THOUGHT,
        "tool_calls": [chat_call(call.call_id, "weather", call.arguments)],
    }
    chat = [{"role": "system", "content": RULES}, question, sent]
    chat.append({"role": "tool", "tool_call_id": call.call_id, "content": "sunny"})
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    count = reciter.http.post("/tokenize", json={"messages": chat, "tools": tools}).json()["count"]
    for second in seconds:
        assert (second.output_text, second.status, second.usage.input_tokens) == (ANSWER, "completed", count)
        assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 64


@pytest.mark.parametrize(("stream", "burst"), [(False, 1), (True, 1), (True, 7), (True, 999)])
def test_reasoning_text_and_each_kind_of_call_become_items(scripted, stream, burst):
    patch = '*** a "b"\n\\ é😀'
    written = calls([("weather", {"city": "Bern"}), ("sky__weather", {"city": "Zug"}), ("patch", {"input": patch})])
    script = scripted.script(f"Hm.</think>One moment.{written}", burst=burst, delay=0.002)
    response = reply(scripted, stream, tools=[WEATHER, SKY, PATCH], metadata={"a": "b"}, **script)
    asked = [("weather", '{"city": "Bern"}'), ("weather", '{"city": "Zug"}'), ("patch", patch)]
    assert summary(response) == [("reasoning", "Hm."), ("message", "One moment."), *asked]
    kinds = [(item["type"], item.get("namespace")) for item in response["output"][2:]]
    assert kinds == [("function_call", None), ("function_call", "sky"), ("custom_tool_call", None)]
    assert response["metadata"] == {"a": "b"} and 0 < response["usage"]["output_tokens_details"]["reasoning_tokens"] < 6
    assert scripted.http.get(f"/v1/responses/{response['id']}").json() == response
    sent_back = conversation(input=response["output"]).messages[0]["tool_calls"]
    assert [call["function"]["name"] for call in sent_back] == ["weather", "sky__weather", "patch"]
    assert sent_back[2]["function"]["arguments"] == {"input": patch}


@pytest.mark.parametrize("stream", [False, True])
def test_a_summary_holds_the_reasoning_and_a_cut_reply_is_incomplete(scripted, stream):
    script = scripted.script("#</think>$%&")
    response = reply(scripted, stream, reasoning={"summary": "auto"}, store=False, max_output_tokens=3, **script)
    assert response["output"][0]["summary"] == [{"type": "summary_text", "text": "#"}]
    assert response["output"][0]["encrypted_content"] == pack_reasoning("#")
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})


def test_a_format_a_forced_tool_and_a_custom_tools_regex_are_enforced(server):
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
    form = {"type": "json_schema", "name": "a", "schema": schema, "strict": True}
    assert json.loads(summary(reply(server, True, text={"format": form}, seed=1))[0][1]) == {"a": 1}
    tool = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "regex", "definition": "a|b[0-9]"}}
    named = {"type": "custom", "name": "f"}
    for choice in ("required", named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        ((name, value),) = summary(reply(server, True, tools=[tool], tool_choice=choice, seed=1))
        assert name == "f" and re.fullmatch("a|b[0-9]", value)


def test_items_become_the_messages_of_a_chat():
    def parts(*texts, kind="input_text"):
        return [{"type": kind, "text": text} for text in texts]

    items = [
        {"type": "message", "id": "msg_1", "role": "developer", "content": parts("b", "c")},
        {"role": "user", "content": "d"},
        {"type": "reasoning", "summary": parts("short", kind="summary_text"), "encrypted_content": pack_reasoning("e")},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "another provider's"},
        {"role": "assistant", "content": parts("f", kind="output_text"), "phase": "commentary"},
        {"type": "function_call", "call_id": "1", "name": "g", "arguments": '{"cut'},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": "data:"}]},
        {"role": "developer", "content": "h"},
    ]
    request = conversation(instructions="a", input=items, text={"verbosity": "low"}, tools=[SKY, PATCH])
    note = "[Content of the type input_image was left out: this model reads text only.]"
    assert request.messages == [
        {"role": "system", "content": "a\n\nKeep your answers short.\n\nb\nc"},
        {"role": "user", "content": "d"},
        {"role": "assistant", "content": "f", "reasoning": "e", "tool_calls": [chat_call("1", "g", '{"cut')]},
        {"role": "tool", "content": note, "tool_call_id": "1"},
        {"role": "system", "content": "h"},
    ]
    assert "Above us." in str(request.tools[0]) and 'start: "a"' in str(request.tools[1])


def test_a_chain_outlives_its_start_and_does_not_carry_instructions(scripted):
    responses, script = scripted.client.responses, scripted.script("</think>#")
    first = responses.create(model=MODEL, input="a", instructions="$" * 99, extra_body=script)
    second = responses.create(model=MODEL, input="b", previous_response_id=first.id, extra_body=script)
    responses.delete(first.id)
    third = responses.create(model=MODEL, input="c", previous_response_id=second.id, store=False, extra_body=script)
    talk = [{"role": ("user", "assistant")[text == "#"], "content": text} for text in "a#b#c"]
    assert third.usage.input_tokens == scripted.http.post("/tokenize", json={"messages": talk}).json()["count"]
    assert responses.retrieve(second.id) == second
    for gone in (first, third):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError) as refused:
            responses.create(model=MODEL, input="d", previous_response_id=gone.id)
        assert refused.value.code == "previous_response_not_found"


def test_the_store_forgets_the_least_recently_used_and_refuses_the_huge():
    entry = Entry(b"#" * 1000, (b"{}",), b"")
    store = Store(3 * entry.size)
    for name in "abc":
        store.add(f"resp_{name}", entry)
    assert store.item("msg_a_0") == b"{}" and not any(map(store.item, ["msg_a_1", "msg_a_-1", "msg_a_²", "a", ""]))
    store.add("resp_d", entry)
    store.add("resp_e", entry._replace(input=b"#" * 9000))
    assert store.remove("resp_c") and not store.remove("resp_c")
    store.add("resp_f", entry)
    assert [name for name in "abcdef" if store.get(f"resp_{name}")] == ["a", "d", "f"]


@hypothesis.settings(derandomize=True, deadline=None, max_examples=300)
@hypothesis.given(
    strategies.lists(strategies.sampled_from([*'a"\\\nu:}é😀', "\ud83d", "\ude00"])), strategies.integers(1, 9)
)
def test_a_custom_input_is_the_same_however_it_is_cut(characters, step):
    text, reader = "".join(characters), InputReader()
    arguments = json.dumps({"input": text}, indent=step % 2 or None)
    assert "".join(reader.push(arguments[at : at + step]) for at in range(0, len(arguments), step)) == well_formed(text)


@pytest.mark.parametrize(
    ("fields", "words", "code"),
    [
        ({"input": []}, "input is empty", None),
        ({"input": [{"role": "user"}]}, "input.0.message.content: Field required", None),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image' is not supported", None),
        ({"input": [{"type": "web_search_call"}]}, "input.0: The type 'web_search_call'", None),
        ({"input": [{"id": "msg_a_0"}]}, "'msg_a_0' not found", None),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools.1: The type 'web_search' is a tool that OpenAI", None),
        ({"tools": [SKY, WEATHER | {"name": "sky__weather"}]}, "Two different tools", None),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' is a tool that OpenAI", None),
        ({"background": True}, "background is not supported", None),
        ({"conversation": "a"}, "Use previous_response_id", None),
        ({"max_tokens": 5}, "Use max_output_tokens", None),
        ({"include": ["message.output_text.logprobs"]}, "for logprobs", None),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}, "strict": True}}}, "text.format", None),
        ({"input": "#" * 600, "truncation": "auto"}, "maximum context length is 512", "context_length_exceeded"),
    ],
)
def test_a_bad_request_names_its_cause(server, fields, words, code):
    response = post(server, stream=True, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["code"]) == (400, "invalid_request_error", code)
    assert words in error["message"]


def test_a_failure_in_a_stream_raises_in_the_client_and_ends_the_response(scripted):
    script = scripted.script(fault="request")
    events = read_events(post(scripted, stream=True, **script), EVENTS)
    assert [event["type"] for event in events] == [
        "response.created",
        "response.in_progress",
        "error",
        "response.failed",
    ]
    with pytest.raises(openai.APIError, match="grammar is too large"):
        list(scripted.client.responses.create(model=MODEL, input="a", stream=True, extra_body=script))
