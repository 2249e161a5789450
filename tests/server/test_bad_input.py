"""Every bad request gets a 4xx in OpenAI's shape, and the server goes on."""

import httpx
import hypothesis
import openai
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

from latentserve.server.intake import MAX_BODY_BYTES
from tests.server.harness import ENVIRONMENT, HELLO, MODEL, serving

QUICK_EXAMPLES = {
    f"POST {path}": 25 for path in ("/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize")
}
QUICK_EXAMPLES |= {"POST /v1/messages": 10, "POST /v1/responses": 10}
FUZZED = [*QUICK_EXAMPLES, "POST /v1/messages/count_tokens", "GET /v1/models/{id}", "GET /load"]
FUZZED += ["GET /v1/responses/{id}", "DELETE /v1/responses/{id}"]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == ("context_length_exceeded" if "context length" in error["message"] else status)
    return error


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[1], []]}, "empty"),
        ({"prompt": 5}, "prompt must be"),
        ({"prompt": [1, True]}, "integer token ids"),
        ({"prompt": ["a", 1]}, "list of token ids"),
        ({"prompt": [384]}, "outside the vocabulary"),
        ({"prompt": [-1]}, "outside the vocabulary"),
        ({"prompt": [1] * 512}, "maximum context length is 512"),
        ({"prompt": [1] * 500, "max_tokens": 13}, "maximum context length is 512"),
        ({"prompt": ["a"] * 17, "n": 128}, "above 2048"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": "NaN"}, "finite"),
        ({"top_p": 0}, "top_p must be"),
        ({"n": 129}, "128"),
        ({"seed": 2**64}, "seed"),
        ({"logprobs": 21}, "limit of 20"),
        ({"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop": [1]}, "stop must be"),
        ({"stop_token_ids": [384]}, "outside the vocabulary"),
        ({"logit_bias": {"384": 1}}, "outside the vocabulary"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"logprob_token_ids": [3]}, "logprob_token_ids is not supported"),
        ({"regex": "a"}, "Use structured_outputs"),
        ({"separate_reasoning": False}, "separate_reasoning is not supported"),
        ({"guided_json": {"type": "object"}}, "Use structured_outputs"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "not supported"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"structured_outputs": {"json": nested(100)}}, "nest"),
        ({"metadata": nested(200)}, "128 levels"),
    ],
)
def test_a_bad_completion_names_its_cause(server, fields, words):
    assert words in refusal(server.http.post("/v1/completions", json={"prompt": "a"} | fields))["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"max_completion_tokens": 512}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
)
def test_a_bad_chat_names_its_field(server, fields, param):
    error = refusal(server.http.post("/v1/chat/completions", json={"messages": HELLO, "stream": True} | fields))
    assert error["param"].startswith(param)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 50_000,
     b'{"prompt": "a", "top_p": 1e999}', b'{"prompt": [%b]}' % (b"9" * 5000), b'{"a": [%b1]}' % (b"[]," * 1_000_001)],
    ids=range(9),
)  # fmt: skip
def test_a_body_that_is_not_usable_json(server, body):
    for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
        refusal(server.http.post(path, content=body))


def test_a_body_past_the_limit_whether_its_size_is_declared_or_not(server):
    megabytes = [b" " * (1 << 20)] * ((MAX_BODY_BYTES >> 20) + 1)
    refusal(server.http.post("/v1/completions", content=b"".join(megabytes)), 413)
    refusal(server.http.post("/v1/completions", content=iter(megabytes)), 413)


def test_a_text_far_past_the_context_is_refused_without_being_counted(server):
    text = "# " * 600_000
    messages = [{"role": "user", "content": text}]
    for path, fields, limit in [
        ("/v1/completions", {"prompt": text}, 512),
        ("/v1/chat/completions", {"messages": messages}, 512),
        ("/tokenize", {"prompt": text}, 262144),
        ("/tokenize", {"messages": messages}, 262144),
    ]:
        message = refusal(server.http.post(path, json=fields))["message"]
        assert f"length is {limit} tokens" in message and "tokens or more" in message
    assert server.http.post("/tokenize", json={"prompt": "#" * 2000}).json()["count"] == 2000


def test_unknown_routes_and_methods(server):
    refusal(server.http.post("/v1/embeddings", json={}), 404)
    refusal(server.http.get("/v1/completions"), 405)


def test_nulls_neutral_values_and_foreign_fields_pass(server):
    fields = {"n": None, "stop": "", "best_of": 1, "use_beam_search": False, "user": "me", "gateway_tag": 1}
    fields |= {"separate_reasoning": True, "no_stop_trim": False, "verbosity": "medium"}
    assert server.http.post("/v1/completions", json={"prompt": "a", **fields}).status_code == 200
    assert server.log.count("'gateway_tag'") == 1 and "'user'" not in server.log


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 1e6},
        {"top_p": 1e-300},
        {"top_k": 2**63},
        {"min_p": 1},
        {"seed": -(2**63)},
        {"seed": 2**64 - 1, "n": 2},
        {"repetition_penalty": 1e-300},
        {"logit_bias": {"1": 1e300}},
        {"min_tokens": 2**63},
    ],
)
def test_extreme_but_valid_values_are_served(server, fields):
    response = server.http.post("/v1/completions", json={"prompt": [1] * 509, "logprobs": 1, **fields})
    assert response.status_code == 200, response.text
    assert all(logprob < 0 for logprob in response.json()["choices"][0]["logprobs"]["token_logprobs"])


def test_with_a_key_every_route_that_does_anything_needs_it(glm_folder):
    with serving(glm_folder, scripted=True, environment=ENVIRONMENT | {"VLLM_API_KEY": "secret"}) as server:
        paths = server.http.get("/openapi.json").json()["paths"]
        open_routes = set()
        for path, method in [(path, method) for path, methods in paths.items() for method in methods]:
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
                if server.http.request(method, path, headers=headers).status_code != 401:
                    open_routes.add(path)
        assert open_routes == {"/health", "/ping", "/load", "/version", "/metrics"} and len(paths) > 10
        with pytest.raises(openai.AuthenticationError):
            server.complete()
        assert server.client.with_options(api_key="secret").completions.create(model=MODEL, prompt="a").choices
        asking = {"Origin": "http://127.0.0.1:1", "Access-Control-Request-Method": "POST"}
        assert httpx.options(f"{server.url}/v1/completions", headers=asking, trust_env=False).status_code == 200
        assert "secret" not in server.log


@pytest.mark.parametrize(
    ("route", "examples"),
    [*QUICK_EXAMPLES.items(), *(pytest.param(route, 600, marks=pytest.mark.slow) for route in FUZZED)],
)
def test_schemathesis_finds_no_server_error(server, route, examples):
    method, path = route.split()
    operation = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())[path][method]
    cases = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

    @hypothesis.settings(
        max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(hypothesis.strategies.one_of(cases))
    def check(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # or nearly every case would end at the 404
        case.call_and_validate(base_url=server.url, checks=[not_a_server_error])

    check()
    assert server.http.get("/health").status_code == 200
