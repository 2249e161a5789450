"""The official client against the real engine."""

import json
import re

import jsonschema
import openai
import pytest

import latentserve
from tests.server.harness import HELLO, MODEL
from tests.text.families import tool

GREEDY = {"temperature": 0, "max_tokens": 12}
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}, "exact": {"type": "boolean"}},
    "required": ["unit", "exact"],
    "additionalProperties": False,
}


def texts(chunks, count=1):
    joined = [""] * count
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        joined[choice.index] += choice.text if hasattr(choice, "text") else choice.delta.content or ""
    return joined


def test_models_health_and_version(server):
    models = server.client.models.list().data
    assert [(model.id, model.max_model_len) for model in models] == [(MODEL, 512), ("alias", 512)]
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/version").json() == {"version": latentserve.__version__}
    assert server.client.completions.create(model="alias", prompt="a", max_tokens=1).model == "alias"
    with pytest.raises(openai.NotFoundError, match="`other` does not exist"):
        server.client.completions.create(model="other", prompt="a")


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_a_stream_adds_up_to_the_whole_answer(server, route):
    fields = {"n": 3, "seed": 5, "max_tokens": 30, "extra_body": {"top_k": 50, "min_p": 0.01, "ignore_eos": True}}
    whole = getattr(server, route)(**fields)
    chunks = list(getattr(server, route)(**fields, stream=True, stream_options={"include_usage": True}))
    expected = [choice.text if route == "complete" else choice.message.content for choice in whole.choices]
    assert texts(chunks, 3) == expected and len(set(expected)) == 3
    assert chunks[-1].choices == [] and chunks[-1].usage == whole.usage
    assert whole.usage.completion_tokens == 90 and all(chunk.usage is None for chunk in chunks[:-1])
    ends = [(c.index, c.finish_reason) for chunk in chunks for c in chunk.choices if c.finish_reason]
    assert sorted(ends) == [(0, "length"), (1, "length"), (2, "length")]
    assert len({chunk.id for chunk in chunks}) == 1


def test_requests_without_a_seed_differ(server):
    assert len({server.complete(max_tokens=20, extra_body={"ignore_eos": True}).choices[0].text for _ in range(3)}) == 3


def test_content_parts_and_max_completion_tokens(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    answer = server.chat(parts, temperature=0, max_completion_tokens=12, max_tokens=2)
    assert answer.choices[0].message.content == server.chat(**GREEDY).choices[0].message.content
    assert answer.usage.completion_tokens == 12


def test_batched_and_token_id_prompts(server):
    prompts = ["Hello", "The weather in"]
    ids = [server.http.post("/tokenize", json={"prompt": prompt}).json()["tokens"] for prompt in prompts]
    alone = [server.complete(prompt, **GREEDY).choices[0].text for prompt in prompts]
    assert server.complete(ids[1], **GREEDY).choices[0].text == alone[1]
    for batch in (prompts, ids):
        answer = server.complete(batch, n=2, **GREEDY)
        assert [(c.index, c.text) for c in answer.choices] == list(enumerate([alone[0]] * 2 + [alone[1]] * 2))
        assert answer.usage.prompt_tokens == len(ids[0]) + len(ids[1])


def test_echo_scores_a_prompt_as_generation_scored_it(server):
    made = server.complete([5, 6, 7], logprobs=2, extra_body={"return_token_ids": True}, **GREEDY).choices[0]
    answer = server.complete(made.prompt_token_ids + made.token_ids, echo=True, logprobs=2, max_tokens=0)
    echoed = answer.choices[0].logprobs
    assert echoed.token_logprobs[0] is None and echoed.top_logprobs[0] is None
    assert echoed.tokens[3:] == made.logprobs.tokens and answer.usage.completion_tokens == 0
    assert echoed.token_logprobs[3:] == pytest.approx(made.logprobs.token_logprobs, abs=1e-4)
    assert [max(top.values()) for top in echoed.top_logprobs[3:]] == echoed.token_logprobs[3:]
    assert echoed.text_offset == [len("".join(echoed.tokens[:i])) for i in range(15)]


def test_a_streamed_echo_gives_every_choice_the_prompts_scores(server):
    fields = {"echo": True, "logprobs": 1, "n": 2, **GREEDY}
    whole, chunks = (
        server.complete("The weather", **fields),
        list(server.complete("The weather", stream=True, **fields)),
    )
    assert texts(chunks, 2) == [choice.text for choice in whole.choices]
    for choice in whole.choices:
        parts = [each.logprobs for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert [token for part in parts for token in part.tokens] == choice.logprobs.tokens
        assert [offset for part in parts for offset in part.text_offset] == choice.logprobs.text_offset
        assert choice.text.startswith("The weather")


def test_a_full_length_prompt_can_be_scored(server):
    choice = server.complete([9] * 511, echo=True, logprobs=20, max_tokens=1).choices[0]
    assert len(choice.logprobs.token_logprobs) == 512 and choice.finish_reason in ("length", "stop")


def test_chat_logprobs_and_prompt_logprobs(server):
    answer = server.chat(logprobs=True, top_logprobs=3, extra_body={"prompt_logprobs": 1}, **GREEDY)
    positions = answer.choices[0].logprobs.content
    assert [len(position.top_logprobs) for position in positions] == [3] * 12
    assert all(position.top_logprobs[0].bytes == position.bytes for position in positions)
    assert len(answer.prompt_logprobs) == answer.usage.prompt_tokens and answer.prompt_logprobs[0] is None
    assert all(min(entry["rank"] for entry in table.values()) == 1 for table in answer.prompt_logprobs[1:])
    chunks = server.chat(logprobs=True, stream=True, **GREEDY)
    streamed = [each for chunk in chunks if chunk.choices[0].logprobs for each in chunk.choices[0].logprobs.content]
    assert [each.logprob for each in streamed] == pytest.approx([each.logprob for each in positions], abs=1e-4)


def test_bias_stop_ids_and_min_tokens(server):
    fields = {"logit_bias": {"70": 100}, **GREEDY}
    extra = {"stop_token_ids": [70], "return_token_ids": True}
    choice = server.complete(extra_body=extra, **fields).choices[0]
    assert (choice.text, choice.token_ids, choice.finish_reason, choice.stop_reason) == ("", [70], "stop", 70)
    later = server.complete(extra_body=extra | {"min_tokens": 4}, **fields).choices[0]
    assert later.token_ids.index(70) == 4 == len(later.token_ids) - 1


def test_usage_counts_cached_tokens_by_salt_until_a_reset(server):
    def cached(**extra):
        answer = server.complete(list(range(10, 150)), max_tokens=1, extra_body=extra)
        return answer.usage.prompt_tokens_details.cached_tokens

    hits = server.metric("vllm:prefix_cache_hits_total")
    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 128, 0, 128]
    assert server.metric("vllm:prefix_cache_hits_total") == hits + 256
    assert server.http.post("/reset_prefix_cache").status_code == 200
    assert cached() == 0


def test_tokenize_and_detokenize(server):
    def rendered(**fields):
        tokens = server.http.post("/tokenize", json=fields).json()
        assert tokens["count"] == len(tokens["tokens"]) and tokens["max_model_len"] == 512
        return server.http.post("/detokenize", json={"tokens": tokens["tokens"]}).json()["prompt"]

    assert rendered(prompt="héllo 😀") == "héllo 😀"
    assert rendered(messages=HELLO) == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    assert rendered(messages=begun, continue_final_message=True).endswith("assistant\nWell")
    continued = server.chat(begun, extra_body={"continue_final_message": True, "echo": True}, **GREEDY)
    assert continued.choices[0].message.content.startswith("Well")


def test_random_weights_follow_every_constraint(server):
    def constrained(**constraint):
        return server.complete(max_tokens=400, seed=1, extra_body={"structured_outputs": constraint}).choices[0].text

    assert constrained(choice=["yes", "no"]) in ("yes", "no")
    assert re.fullmatch(r"\d{3}-[a-c]{2}", constrained(regex=r"\d{3}-[a-c]{2}"))
    assert constrained(grammar='root ::= "a" ("b" | "c")') in ("ab", "ac")
    jsonschema.validate(json.loads(constrained(json=SCHEMA)), SCHEMA)
    schema_format = {"type": "json_schema", "json_schema": {"name": "weather", "schema": SCHEMA}}
    answer = server.chat(response_format=schema_format, seed=1)
    jsonschema.validate(json.loads(answer.choices[0].message.content), SCHEMA)
    any_object = server.chat(response_format={"type": "json_object"}, seed=1, max_tokens=5).choices[0].message.content
    assert any_object.lstrip().startswith("{")


@pytest.mark.parametrize(
    ("choice", "finish"), [("required", "tool_calls"), ({"type": "function", "function": {"name": "w"}}, "stop")]
)
def test_a_model_without_a_tool_format_makes_valid_calls(server, choice, finish):
    answer = server.chat(tools=[tool("w", {"unit": {"enum": ["C", "F"]}}, ["unit"], additionalProperties=False)],
                         tool_choice=choice, parallel_tool_calls=False, seed=1)  # fmt: skip
    (call,) = answer.choices[0].message.tool_calls
    assert call.function.name == "w" and json.loads(call.function.arguments) in ({"unit": "C"}, {"unit": "F"})
    assert answer.choices[0].finish_reason == finish


def test_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"]
    names += ["inter_token_latency_seconds_count", "e2e_request_latency_seconds_count"]
    before = [server.metric(f"vllm:{name}", model_name=MODEL) for name in names]
    ended = server.metric("vllm:request_success_total", finished_reason="length")
    server.complete([1, 2, 3], max_tokens=5, extra_body={"ignore_eos": True})
    assert [server.metric(f"vllm:{name}") - old for name, old in zip(names, before, strict=True)] == [3, 5, 1, 4, 1]
    assert server.metric("vllm:request_success_total", finished_reason="length") == ended + 1
    assert "expert_tokens" not in server.http.get("/metrics").text


def test_a_batch_larger_than_the_cache_is_preempted_and_finishes(server):
    prompts = [[token] * 120 for token in range(10, 18)]
    answer = server.complete(prompts, max_tokens=90, temperature=0, extra_body={"ignore_eos": True})
    assert answer.usage.completion_tokens == 8 * 90 and server.metric("vllm:num_preemptions_total") > 0
    server.wait_until_idle()
