"""Clients that leave or lag, a full queue, signals, and an engine that dies or hangs."""

import asyncio
import http.client
import json
import logging
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from latentserve.protocol.control import EngineStats
from latentserve.server.metrics import Metrics
from latentserve.server.port import bind, open_port
from latentserve.server.settings import ServerSettings
from tests.server.harness import ENVIRONMENT, HELLO, is_gone, serving, wait_for


def endless(server, **fields):
    return {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, **server.script(delay=0.01), **fields}


def assert_exit(server, status):
    assert server.process.wait(30) == status, server.log
    assert len(server.children) == 2
    wait_for(lambda: all(map(is_gone, server.children)))


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_running_and_queued_requests(scripted, stream):
    running = scripted.send_only("/v1/completions", endless(scripted, n=2, stream=stream))
    wait_for(lambda: scripted.load() == (2, 0))
    queued = scripted.send_only("/v1/chat/completions", endless(scripted, messages=HELLO, stream=stream))
    wait_for(lambda: scripted.load() == (2, 1))
    queued.close()
    wait_for(lambda: scripted.load() == (2, 0))
    running.close()
    scripted.wait_until_idle()


def test_a_disconnect_frees_real_pages(server):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    with server.complete(n=128, max_tokens=500, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
    wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort") > aborted)
    server.wait_until_idle()


def test_a_client_that_leaves_in_the_middle_of_its_body(scripted):
    with scripted.send_only("/v1/completions", {}) as connection:
        connection.recv(4096)
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
    assert scripted.complete().choices and "Traceback" not in scripted.log


def test_a_full_queue_answers_429_and_recovers(scripted):
    with scripted.send_only("/v1/completions", endless(scripted, n=3)):
        wait_for(lambda: scripted.load() == (2, 1))
        with pytest.raises(openai.RateLimitError, match="queue is full") as refused:
            scripted.complete(n=2)
        assert refused.value.response.headers["retry-after"] == "1"
    scripted.wait_until_idle()
    assert len(scripted.complete(n=9).choices) == 9  # more than the queue holds, but alone


def test_a_reader_that_never_reads_delays_nobody(scripted):
    made = scripted.metric("vllm:generation_tokens_total")
    flood = {"prompt": "a", "max_tokens": 40_000, "logprobs": 20, "stream": True, **scripted.script(burst=200)}
    with scripted.send_only("/v1/completions", flood):  # far more than the sockets' buffers hold
        wait_for(lambda: scripted.metric("vllm:generation_tokens_total") == made + 40_000)
        assert scripted.complete(extra_body=scripted.script("ok")).choices[0].text == "ok"


def test_requests_are_answered_while_a_huge_prompt_is_tokenised(scripted):
    body = {"messages": [{"role": "user", "content": "The weather in Paris, 天气. " * 100_000}], "max_tokens": 10**6}
    with ThreadPoolExecutor() as threads:
        began, waits = time.monotonic(), []
        huge = threads.submit(scripted.http.post, "/v1/chat/completions", json=body)
        while not huge.done():
            sent = time.monotonic()
            scripted.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).raise_for_status()
            waits.append(time.monotonic() - sent)
            time.sleep(0.02)
    assert "maximum context length" in huge.result().text
    assert len(waits) > 2 and max(waits) < (time.monotonic() - began) / 2


def test_sigterm_finishes_running_requests_up_to_the_limit(glm_folder):
    with serving(glm_folder, "--shutdown-timeout=4", scripted=True) as server:
        long = server.complete(stream=True, max_tokens=4000, extra_body=server.script(delay=0.01))
        short = server.complete(stream=True, max_tokens=5, extra_body=server.script(delay=0.1))
        server.process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(httpx.TransportError):
            wait_for(lambda: server.http.get("/health") is None)
        with pytest.raises(openai.APIError, match="did not finish in time"):
            list(long)
        assert_exit(server, 0)
        assert "Traceback" not in server.log


@pytest.mark.parametrize("ending", ["sigterm", "engine"])
def test_an_upload_that_the_end_cuts_short_gets_a_503(glm_folder, ending):
    with serving(glm_folder, scripted=True) as server, server.send_only("/v1/completions", {}) as connection:
        assert status_and_body(connection)[0] == 400
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
        server.http.get("/health")  # by its answer, the upload has been seen
        server.process.terminate() if ending == "sigterm" else server.engine.kill()
        status, body = status_and_body(connection)
        assert status == body["error"]["code"] == 503
        assert_exit(server, 0 if ending == "sigterm" else 1)
        assert "Traceback" not in server.log


def status_and_body(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def test_a_server_that_is_starting_holds_its_port_and_stops_cleanly(glm_folder):
    with socket.create_server(("127.0.0.1", 0)) as earlier:  # it leaves a closed connection on the port
        address = earlier.getsockname()
        with socket.create_connection(address):
            earlier.accept()[0].close()
    command = [sys.executable, "-m", "tests.server.scripted", "serve", str(glm_folder), f"--port={address[1]}"]
    with subprocess.Popen(command, env=ENVIRONMENT | {"SECONDS_TO_START": "600"}, stderr=subprocess.PIPE) as first:
        try:
            (engine,) = wait_for(psutil.Process(first.pid).children)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(address)
            second = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=60)
            assert second.returncode == 1 and second.stderr.startswith("latentserve: error: Cannot listen")
        finally:
            first.terminate()
        assert first.wait(30) == 0 and b"Traceback" not in first.stderr.read()
        wait_for(lambda: is_gone(engine))
    with bind(ServerSettings(port=address[1])) as listener:
        open_port(listener)
        socket.create_connection(address).close()


@pytest.mark.parametrize(("fault", "words"), [("kill", "died"), ("suspend", "silent"), ("raise", "out of memory")])
def test_a_dead_or_hung_engine_fails_requests_health_and_the_process(glm_folder, fault, words):
    timeout = f"--engine-timeout={3 if fault == 'suspend' else 60}"
    with serving(glm_folder, timeout, scripted=True) as server, ThreadPoolExecutor() as threads:
        slow = {"max_tokens": 4000, "extra_body": server.script(delay=0.01)}
        stream, whole = server.complete(stream=True, **slow), threads.submit(server.complete, **slow)
        wait_for(lambda: server.load() == (2, 0))
        if fault == "raise":
            server.http.post("/v1/completions", json={"prompt": "a", **server.script(fault="engine")})
        else:
            getattr(server.engine, fault)()
        assert whole.exception().status_code == 503 and words in whole.exception().message
        assert server.http.get("/health").status_code == 503
        with pytest.raises(openai.APIError, match=words):
            list(stream)
        assert_exit(server, 1)


@pytest.mark.parametrize("paused", [False, True])
def test_a_killed_server_leaves_no_child(glm_folder, paused):
    with serving(glm_folder, scripted=True) as server:
        if paused:
            server.engine.suspend()
            wait_for(lambda: server.engine.status() == "stopped")
        server.process.kill()
        assert_exit(server, -signal.SIGKILL)


def test_throughput_is_logged_only_while_busy(caplog, monkeypatch):
    async def watch(stats):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(Metrics("m", lambda: stats).log_throughput(0.01), 0.1)

    monkeypatch.setattr(logging.getLogger("latentserve"), "propagate", True)
    with caplog.at_level(logging.INFO, "latentserve"):
        asyncio.run(watch(EngineStats()))
        assert not caplog.text
        asyncio.run(watch(EngineStats(running=2, waiting=1, cache_usage=0.25)))
        assert "tokens/s, 2 running, 1 waiting, cache 25.0%" in caplog.text


def test_a_fault_of_the_model_is_a_500_that_names_it_and_keeps_the_connection(scripted):
    for _ in range(2):
        reply = scripted.http.post("/v1/completions", json={"prompt": "a"} | scripted.script(fault="model"))
        assert (reply.status_code, reply.json()["error"]["message"]) == (500, "The logits are NaN.")
    assert "Traceback" not in scripted.log


def test_a_priority_is_refused_without_its_policy(scripted):
    body = {"prompt": "a", "max_tokens": 1}
    assert scripted.http.post("/v1/completions", json=body | {"priority": 0}).status_code == 200
    error = scripted.http.post("/v1/completions", json=body | {"priority": -1}).json()["error"]
    assert (error["code"], error["param"]) == (400, "priority") and "--scheduling-policy priority" in error["message"]
