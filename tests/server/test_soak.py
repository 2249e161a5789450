"""Mixed requests against a small cache: a fifth cancelled, a tenth invalid."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.server.harness import TINY_FLAGS, serving, write_model
from tests.text.families import tool

CLIENTS = 16
INVALID = [{"temperature": -1}, {"max_tokens": 9999}, {"stop": [1]}, {"structured_outputs": {"regex": "("}}]
EXTRAS = [
    {},
    {"temperature": 0},
    {"n": 3, "top_k": 5, "top_p": 0.9},
    {"stop": ["e", "ab"], "repetition_penalty": 1.2},
    {"structured_outputs": {"regex": "[a-f]{5,30}"}},
]


def draw_request(rng):
    fields = {"max_tokens": rng.randint(1, 40), "stream": rng.random() < 0.5, **rng.choice(EXTRAS)}
    fields["stream_options"] = {"include_usage": True}
    shared = rng.choice([0, 70, 140, 280])  # lengths of prefixes that other requests have too
    if rng.random() < 0.5:
        prompt = [shared % 256] * shared + rng.choices(range(300), k=rng.randint(1, 100))
        return "/v1/completions", fields | {"prompt": prompt} | rng.choice([{}, {"echo": True, "logprobs": 2}])
    if rng.random() < 0.2:
        fields |= {"tools": [tool("f")], "tool_choice": "required", "structured_outputs": None}
        shared = 0
    # Few distinct texts: the tokenizer caches up to 10,000 words, and to this one a whole message is a word.
    content = "#" * shared + str(rng.randrange(10))
    return "/v1/chat/completions", fields | {"messages": [{"role": "user", "content": content}]}


def check_answer(response, fields):
    assert response.status_code == 200, response.text
    if fields["stream"]:
        *events, done, _ = response.text.split("\n\n")
        assert done == "data: [DONE]"
        parts = [json.loads(event.removeprefix("data: ")) for event in events]
    else:
        parts = [response.json()]
    count = fields.get("n", 1)
    ended = [choice["index"] for part in parts for choice in part["choices"] if choice["finish_reason"]]
    assert sorted(ended) == list(range(count))
    assert count <= parts[-1]["usage"]["completion_tokens"] <= count * fields["max_tokens"]


async def one_request(client, number):
    rng = random.Random(number)
    (path, fields), fate = draw_request(rng), rng.random()
    if fate < 0.1:
        assert (await client.post(path, json=fields | rng.choice(INVALID))).status_code == 400
        return "invalid"
    if fate < 0.3:
        with suppress(TimeoutError):
            long = {"max_tokens": None if "messages" in fields else 120, "ignore_eos": True}
            await asyncio.wait_for(client.post(path, json=fields | long), rng.random() * 0.3)
        return "cancelled"
    check_answer(await client.post(path, json=fields), fields)
    return "answered"


async def soak(url, numbers):
    outcomes, numbers = Counter(), iter(numbers)

    async def keep_asking():
        async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False, verify=False) as client:
            for number in numbers:
                outcomes.update([await one_request(client, number)])

    await asyncio.gather(*(keep_asking() for _ in range(CLIENTS)))
    return outcomes


def test_a_short_soak(server):
    assert asyncio.run(soak(server.url, range(100))).total() == 100
    server.wait_until_idle()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_five_thousand_requests_leave_every_page_free_and_memory_flat(tmp_path):
    with serving(write_model(tmp_path), *TINY_FLAGS) as server:
        processes, outcomes, mebibytes = [psutil.Process(server.process.pid), server.engine], Counter(), []
        for start in range(0, 5000, 1000):
            outcomes += asyncio.run(soak(server.url, range(start, start + 1000)))
            server.wait_until_idle()
            mebibytes.append([round(process.memory_info().rss / 2**20, 1) for process in processes])
        preemptions = server.metric("vllm:num_preemptions_total")
        aborted = server.metric("vllm:request_success_total", finished_reason="abort")
        print(f"{outcomes}, {aborted} aborted, {preemptions} preemptions, MiB (HTTP, engine): {mebibytes}")
        assert outcomes.total() == 5000 and aborted > 500 and preemptions > 0
        # Each request thread's heap reaches its high-water mark slowly, which takes about 3 MiB of this.
        assert all(last - warm < 5 for warm, last in zip(mebibytes[1], mebibytes[-1], strict=True))
        assert processes[0].num_fds() < 40 and "Traceback" not in server.log
