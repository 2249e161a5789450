"""The model list, the load and request ids."""

import openai
import pytest

from tests.server.harness import HELLO, wait_for


def test_a_model_is_retrieved_by_any_of_its_names(scripted):
    listed = scripted.client.models.list().data
    assert [scripted.client.models.retrieve(card.id) for card in listed] == listed and len(listed) == 2
    assert scripted.http.get("/v1/models/").json() == scripted.http.get("/v1/models").json()
    with pytest.raises(openai.NotFoundError, match="`some/other` does not exist"):
        scripted.client.models.retrieve("some/other")


def test_the_load_counts_sequences_until_they_end(scripted):
    def load():
        return scripted.http.get("/load").json()["server_load"]

    with scripted.send_only(
        "/v1/completions", {"prompt": "a", "n": 3, "max_tokens": 9999, **scripted.script(delay=0.01)}
    ):
        wait_for(lambda: load() == 3)
    wait_for(lambda: load() == 0)
    scripted.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_id_comes_back_in_the_header_and_in_the_completion(scripted, stream):
    def post(headers=None, **fields):
        body = {"messages": HELLO, "max_tokens": 1, "stream": stream, **fields}
        return scripted.http.post("/v1/chat/completions", json=body, headers=headers)

    own = post({"X-Request-Id": "trace 7"})
    assert own.headers["x-request-id"] == own.headers["request-id"] == "trace 7" and '"chatcmpl-trace 7"' in own.text
    assert '"chatcmpl-mine"' in post({"X-Request-Id": "a"}, request_id="mine").text
    made = [post(), post(), post({"X-Request-Id": "a" * 257}), post({"X-Request-Id": "é".encode()})]
    assert len({response.headers["x-request-id"] for response in made}) == 4
    assert all(f'"chatcmpl-{response.headers["x-request-id"]}"' in response.text for response in made)
    refused = post({"X-Request-Id": "b", "Origin": "http://127.0.0.1"}, temperature=-1)
    assert (refused.status_code, refused.headers["x-request-id"]) == (400, "b")
    assert "x-request-id" in refused.headers["access-control-expose-headers"]
