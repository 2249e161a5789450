"""Kimi K3's replies through the three APIs and their official clients."""

import json

import anthropic
import pytest

from tests.server.harness import HELLO, MODEL, serving, write_model
from tests.text.families import strict, tool

WEATHER = tool("weather", {"city": {"type": "string"}, "days": {"type": "integer"}})
ARGUMENTS = {"city": "Zürich", "days": 2}
REPLY = (
    "Hm.<|close|>think<|sep|><|open|>response<|sep|>One moment.<|close|>response<|sep|><|open|>tools<|sep|>"
    '<|open|>call tool="weather" index="1"<|sep|><|open|>argument key="city" type="string"<|sep|>Zürich'
    '<|close|>argument<|sep|><|open|>argument key="days" type="number"<|sep|>2<|close|>argument<|sep|>'
    "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>"
)


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    flags = ["--tool-call-parser=kimi_k3", "--reasoning-parser=kimi_k3", "--tokenizer-mode=kimi_k3"]
    with serving(write_model(tmp_path_factory.mktemp("k3"), "k3"), *flags, scripted=True) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.mark.parametrize("burst", [1, 7])
def test_a_streamed_reply_goes_back_as_the_model_wrote_it(k3, burst):
    request = {
        "model": MODEL,
        "messages": HELLO,
        "tools": [strict(WEATHER)],
        "extra_body": k3.script(REPLY, burst=burst),
    }
    with k3.client.chat.completions.stream(**request) as stream:
        (choice,) = stream.get_final_completion().choices
    message, (made,) = choice.message, choice.message.tool_calls
    assert (message.reasoning, message.content, choice.finish_reason) == ("Hm.", "One moment.", "tool_calls")
    assert json.loads(made.function.arguments) == ARGUMENTS
    history = [*HELLO, message.to_dict(), {"role": "tool", "tool_call_id": made.id, "content": "Rain"}]
    tokens = k3.http.post("/tokenize", json={"messages": history}).json()["tokens"]
    prompt = k3.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert f'<|open|>think<|sep|>{REPLY}<|end_of_msg|><|open|>message role="tool" tool="weather"' in prompt


def test_reasoning_tokens_leave_the_tags_out(k3):
    assert k3.chat(extra_body=k3.script(REPLY)).usage.completion_tokens_details.reasoning_tokens == len("Hm.")


def test_responses(k3):
    tools = [{"type": "function", **WEATHER["function"]}]
    with k3.client.responses.stream(model=MODEL, input="Hi", tools=tools, extra_body=k3.script(REPLY)) as stream:
        thought, said, made = stream.get_final_response().output
    assert (thought.content[0].text, said.content[0].text) == ("Hm.", "One moment.")
    assert (made.name, json.loads(made.arguments)) == ("weather", ARGUMENTS)


def test_messages(k3):
    tools = [{"name": "weather", "input_schema": WEATHER["function"]["parameters"]}]
    request = {"model": MODEL, "messages": HELLO, "tools": tools, "max_tokens": 500, "extra_body": k3.script(REPLY)}
    with anthropic.Anthropic(base_url=k3.url, api_key="none") as client, client.messages.stream(**request) as stream:
        thought, said, made = stream.get_final_message().content
    assert (thought.thinking, said.text, made.name, made.input) == ("Hm.", "One moment.", "weather", ARGUMENTS)
