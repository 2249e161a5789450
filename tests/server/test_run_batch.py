"""`latentserve run-batch`, as a command."""

import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import psutil
import pytest
from openai.types import BatchError
from openai.types.chat import ChatCompletion

from tests.server.harness import ENVIRONMENT, HELLO, MODEL, TINY_FLAGS, is_gone, wait_for

WITH_A_KEY = ENVIRONMENT | {"VLLM_API_KEY": "for the server, and not for a batch"}


def line(custom_id, url="/v1/completions", script=None, **body):
    body = body or {"prompt": f"Say {custom_id}", "max_tokens": 3}
    salt = {"cache_salt": json.dumps({"script": script})} if script else {}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body | salt}) + "\n"


@contextmanager
def running(folder, scratch, *flags, module="tests.server.scripted_batch", files=("-i", "in", "-o", "out"), **how):
    command = [sys.executable, "-m", module, "run-batch", *files, "--model", folder, "--served-model-name", MODEL]
    with (scratch / "log").open("w") as log:
        process = subprocess.Popen([*command, *flags], stderr=log, env=WITH_A_KEY, cwd=scratch, **how)
    with process:
        try:
            yield process
        finally:
            process.kill()
    assert "Traceback" not in (scratch / "log").read_text()


def run(folder, scratch, *flags, **how):
    with running(folder, scratch, *flags, **how) as process:
        return process.wait(300), (scratch / "log").read_text()


def rows(scratch):
    path = scratch / "out"
    return [json.loads(row) for row in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def test_lines_get_the_servers_answers_and_bad_ones_an_error_row(server, tmp_path):
    chat = {"model": MODEL, "messages": HELLO, "max_tokens": 8, "seed": 3, "n": 2}
    completion = {"prompt": "Zoë\u2028", "temperature": 0}
    lines = [
        line("chat", "/v1/chat/completions", **chat),
        line("streamed", "/chat/completions", **chat, stream=True, stream_options={"include_usage": True}),
        line(7, **completion),
        line("long", prompt="Hi", max_tokens=10**6),
        line("model", prompt="Hi", model="gpt-4o"),
        line("url", "/reset_prefix_cache"),
        line("chat"),
        "{'custom_id': 'python'}\n",
        line("responses", "/v1/responses", model=MODEL, input="Hello", max_output_tokens=16, temperature=0),
        line("messages", "/v1/messages", model=MODEL, messages=HELLO, max_tokens=16, temperature=0),
        line("no messages", "/v1/messages", model=MODEL, max_tokens=16),
    ]
    (tmp_path / "in").write_text("".join(lines))
    status, log = run(server.folder, tmp_path, *TINY_FLAGS, module="latentserve.cli.main")
    assert status == 0 and "11/11" in log and "5 succeeded and 6 failed" in log
    bodies = {row["custom_id"]: row["response"]["body"] for row in rows(tmp_path) if row["error"] is None}
    expected = server.http.post("/v1/chat/completions", json=chat).json()
    assert bodies["chat"]["choices"] == bodies["streamed"]["choices"] == expected["choices"]
    assert bodies[7]["choices"] == server.http.post("/v1/completions", json=completion).json()["choices"]
    ChatCompletion.model_validate(bodies["chat"])
    text = server.chat(max_tokens=16, temperature=0).choices[0].message.content
    assert bodies["responses"]["output"][0]["content"][0]["text"] == bodies["messages"]["content"][0]["text"] == text
    failed = {BatchError.model_validate(row["error"]).line: row for row in rows(tmp_path) if row["error"]}
    seen = {key: (row["custom_id"], row["response"] and row["response"]["status_code"]) for key, row in failed.items()}
    assert seen.pop(11) == ("no messages", 400)
    assert seen == {4: ("long", 400), 5: ("model", 404), 6: ("url", None), 7: (None, None), 8: (None, None)}
    assert failed[4]["error"]["param"] == "max_tokens" and "that of line 1" in failed[7]["error"]["message"]


def test_runs_that_are_killed_or_stopped_lose_and_double_nothing(glm_folder, tmp_path):
    slow = line("slow", script={"delay": 0.01}, prompt="Hi", max_tokens=10**5)  # rows after it do not wait for it
    others = "".join(line(str(index)) for index in range(600))
    (tmp_path / "in").write_text(slow + "not JSON\n" + others)
    kept = []
    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)):
        with running(glm_folder, tmp_path, "--max-inflight=3", "--max-model-len=1m") as process:
            wait_for(lambda kept=kept: len(rows(tmp_path)) > len(kept) + 10, 120)
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(number)
            assert process.wait(60) == status
        wait_for(lambda children=children: all(map(is_gone, children)))
        results = [row for row in rows(tmp_path) if row["error"] is None]
        assert results[: len(kept)] == kept
        kept = results
    assert f"Stopped with {len(kept)} of 602 lines done" in (tmp_path / "log").read_text()
    (tmp_path / "in").write_text(line("slow") + line("mended") + others)
    assert run(glm_folder, tmp_path)[0] == 0
    assert sorted(row["custom_id"] for row in rows(tmp_path)) == sorted(["slow", "mended", *map(str, range(600))])
    assert rows(tmp_path)[: len(kept)] == kept
    status, log = run("/no/such/model", tmp_path)  # with nothing left, no model is loaded
    assert status == 0 and "602 succeeded" in log


def test_an_engine_failure_blames_no_line_and_metrics_are_served(glm_folder, tmp_path):
    (tmp_path / "in").write_text(line("a") + line("b", script={"delay": 0.01}, prompt="Hi", max_tokens=10**5))
    flags = ["--enable-metrics", "--port=0", "--enable-log-requests", "--max-model-len=1m"]
    with running(glm_folder, tmp_path, *flags) as process:
        wait_for(lambda: rows(tmp_path), 120)
        port = re.search(r"Metrics are on 127.0.0.1, port (\d+)", (tmp_path / "log").read_text())[1]
        assert "vllm:generation_tokens_total" in httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        psutil.Process(process.pid).children()[0].kill()
        assert process.wait(60) == 1
    assert [row["custom_id"] for row in rows(tmp_path)] == ["a"]
    log = (tmp_path / "log").read_text()
    assert "Stopped with 1 of 2 lines done" in log and rows(tmp_path)[0]["response"]["request_id"] in log


def test_pipes_work_and_a_run_with_no_result_fails(glm_folder, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(glm_folder, tmp_path, files=("-i", "-", "-o", "-"), **pipes) as process:
        output, _ = process.communicate(line("a", script={"fault": "request"}).encode(), 120)
    assert json.loads(output)["error"]["message"] == "The grammar is too large." and process.returncode == 1


def test_urls_are_fetched_and_a_failed_upload_keeps_the_results(glm_folder, tmp_path):
    uploads = []

    class Bucket(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(line("a").encode())

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(403 if "expired" in self.path else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Bucket) as bucket:
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{bucket.server_port}"
        status, log = run(glm_folder, tmp_path, files=("-i", f"{url}/in", "-o", f"{url}/out?signature=expired"))
        assert status == 1 and "403" in log and "signature" not in log
        assert run(glm_folder, tmp_path, files=("-i", f"{url}/in", "-o", f"{url}/out?signature=new"))[0] == 0
        bucket.shutdown()
    assert uploads[0] == uploads[1] and json.loads(uploads[1])["custom_id"] == "a"
    assert [path.name for path in tmp_path.iterdir()] == ["log"]


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("missing", "out", "Cannot read missing (No such file"),
        ("in", "no/folder", "Cannot write no/folder"),
        ("in", "./in", "is the input too"),
        ("in", "/dev/full", "Cannot write /dev/full (No space left"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(glm_folder, tmp_path, source, target, words):
    (tmp_path / "in").write_text(line("a"))
    status, log = run(glm_folder, tmp_path, files=("-i", source, "-o", target))
    assert status == 1 and words in log and (tmp_path / "in").read_text() == line("a")
