"""Where the server listens, and what it logs of each request."""

import re
import socket
import subprocess
import sys

import httpx
import pytest

from latentserve.errors import ConfigError
from latentserve.server.unix_socket import listen_at
from tests.server.harness import ENVIRONMENT, wait_for


def test_a_unix_socket_behind_a_proxy(glm_folder, tmp_path):
    command = [sys.executable, "-m", "tests.server.scripted", "serve", glm_folder, "--uds=s", "--root-path=llm/"]
    command += ['--allowed-methods=["GET"]', "--allow-credentials"]
    with (log := tmp_path / "log").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=ENVIRONMENT, cwd=tmp_path)
    try:
        wait_for(lambda: "at unix:s" in log.read_text() or process.poll() is not None, 300)
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(tmp_path / "s")), base_url="http://a") as client:
            for path in ("/health", "/llm/health", "/metrics?a=1", "/v1/models", "/llm/v1/models"):
                assert client.get(path).status_code == 200
            assert client.delete("/health").status_code == 405
            assert client.post("/llm/v1/completions", json={"prompt": "a"}).json()["usage"]["completion_tokens"] == 16
            asked = {"Origin": "http://b", "Access-Control-Request-Method": "POST"}
            refused = client.options("/v1/completions", headers=asked)
            assert (refused.status_code, refused.headers["access-control-allow-credentials"]) == (400, "true")
    finally:
        process.terminate()
        assert process.wait(60) == 0, log.read_text()
    assert re.findall(r'^INFO \d\d-\d\d \d\d:\d\d:\d\d .*"(\w+ \S+) HTTP', log.read_text(), re.MULTILINE) == [
        "GET /v1/models",
        "GET /llm/v1/models",
        "DELETE /health",
        "POST /llm/v1/completions",
        "OPTIONS /v1/completions",
    ]


def test_only_the_socket_of_an_ended_server_is_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with listen_at("s"), pytest.raises(ConfigError, match="Choose another --uds"):
        listen_at("s")
    with listen_at("s"), socket.socket(socket.AF_UNIX) as client:
        client.connect("s")
    (tmp_path / "file").write_text("kept")
    with pytest.raises(ConfigError, match="Choose another --uds"):
        listen_at("file")
    assert (tmp_path / "file").read_text() == "kept"
