"""Small model folders, and server processes on 127.0.0.1."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

import latentserve
from latentserve.text.tokenizer.markers import REPLY_MARKERS
from latentserve.text.tokenizer.vocabulary import load_tokenizer
from tests.text.families import FAMILIES, MARKERS, write_folder

ROOT = Path(__file__).parents[2]
MODEL = "tiny"
HELLO = [{"role": "user", "content": "Hello"}]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"} | {
    "PYTHONPATH": f"{ROOT}{os.pathsep}{Path(latentserve.__file__).parents[1]}",
    "OMP_NUM_THREADS": "1",
}
# On the CPU wherever the tests run, so that batching cannot flip a token.
TINY = {"load_format": "dummy", "device": "cpu", "max_model_len": 512, "max_num_seqs": 8, "num_gpu_blocks_override": 24}
TINY_FLAGS = [f"--{name}={value}" for name, value in TINY.items()]


def write_model(folder, family="plain"):
    """A Llama of one layer with the chat format of `family`."""
    model_type, template = FAMILIES[family]
    config = {
        "model_type": "llama" if template else model_type,
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 384,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    # With <think> in its vocabulary, a model with random weights would now and then reason instead of answering.
    return write_folder(folder, template, () if family == "plain" else MARKERS.get(family, REPLY_MARKERS), config)


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, process, log, folder, key):
        self.process, self._log, self.folder = process, log, folder
        wait_for(lambda: "Serving" in self.log or process.poll() is not None, 300)
        assert process.poll() is None, self.log
        self.url = re.search(r"Serving .* at (\S+)", self.log)[1]
        self.children = psutil.Process(process.pid).children(recursive=True)
        (self.engine,) = psutil.Process(process.pid).children()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=120)

    @property
    def log(self):
        return self._log.read_text()

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model=MODEL, messages=messages, **fields)

    def complete(self, prompt="Hello", **fields):
        return self.client.completions.create(model=MODEL, prompt=prompt, **fields)

    def script(self, text=None, **script):
        """Fields that make the scripted core say `text`."""
        if text is not None:
            script["tokens"] = load_tokenizer(self.folder).encode(text, add_special_tokens=False)
        return {"cache_salt": json.dumps({"script": script})}

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        (sample,) = [sample for sample in samples if labels.items() <= sample.labels.items()]
        return sample.value

    def load(self):
        return self.metric("vllm:num_requests_running"), self.metric("vllm:num_requests_waiting")

    def wait_until_idle(self):
        wait_for(lambda: self.load() == (0, 0) and self.metric("vllm:kv_cache_usage_perc") == 0)

    def send_only(self, path, body):
        """A client that sends its request and reads nothing."""
        address, content = httpx.URL(self.url), json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((address.host, address.port))
        connection.sendall(b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (path.encode(), len(content)))
        connection.sendall(content)
        return connection


@contextmanager
def serving(folder, *flags, scripted=False, key=None, command=None, environment=ENVIRONMENT):
    command = command or [sys.executable, "-m", "tests.server.scripted" if scripted else "latentserve.cli.main"]
    command = [*command, "serve", str(folder), "--port=0", "--served-model-name", MODEL, "alias", *flags]
    command += ["--api-key", key] if key else []
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, cwd=scratch)
        try:
            server = Server(process, log, folder, key)
            with server.http, server.client:
                yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()
