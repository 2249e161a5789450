"""What each kind of harmful request does to a stream beside it, with random weights. Prints JSON lines.

    python benchmarks/bystander.py FOLDER_WITH_CONFIG_JSON [--only slow-mask ...] [flags of `latentserve serve`]

It starts a server of its own on 127.0.0.1. Each case is sent once, and what is still running after `--seconds` is cut
off. The server is killed if it grows by more than `--memory-cap`. The exit status is 1 if a case misses the target.
"""

import argparse
import http.client
import itertools
import json
import random
import re
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from serving import HOST, server, write_model
from tokenizers import pre_tokenizers

from latentserve.checkpoint.files import find_folder
from latentserve.options import EngineOptions

MEDIAN_RATIO, LONGEST_SECONDS = 2, 0.5  # the target
SLOTS, PAGE_TOKENS = 128, 64
CACHE_CONTEXTS = 3  # the cache holds this many sequences of the full length
MIB = 1 << 20
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
)
WORDS = ["path", "query", "limit", "offset", "pattern", "owner", "title", "label"]


class Request(NamedTuple):
    path: str
    body: bytes | None = None
    unsent: int = 0  # bytes that it announces and never sends


def post(path: str = "/v1/completions", **fields: Any) -> Request:
    return Request(path, json.dumps(fields, separators=(",", ":")).encode())


def schema(properties: int) -> dict[str, Any]:
    about = {"type": "string", "description": "What to look for, as the user wrote it", "maxLength": 200}
    names = (f"{WORDS[i % len(WORDS)]}_{i // len(WORDS)}" for i in range(properties))
    return {"type": "object", "properties": dict.fromkeys(names, about), "additionalProperties": False}


def tools() -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": f"search_{i}", "parameters": schema(2)}} for i in range(200)]


def cases(vocab: int, context: int) -> dict[str, Callable[[], list[Request]]]:
    def ids(count: int) -> list[int]:
        return random.choices(range(vocab), k=count)

    def long(new: int) -> Request:
        return post(prompt=ids(context * 7 // 8), max_tokens=new, ignore_eos=True)

    def chat(number: int) -> Request:
        messages = [{"role": "user", "content": f"Find {number}"}]
        return post("/v1/chat/completions", messages=messages, tools=tools(), max_tokens=4)

    ambiguous = {"grammar": "start: s\ns: s s | /[a-z ]/"}
    large = {"type": "object", "properties": {f"part_{i}": schema(30) for i in range(19)}}  # 57 KB
    biases = dict.fromkeys(range(min(vocab, 4096)), 0.5)
    return {
        "quiet": list,
        "slow-mask": lambda: [post(prompt="a", n=32, max_tokens=64, structured_outputs=ambiguous)],
        "large-schema": lambda: [post(prompt="a", n=32, max_tokens=4, structured_outputs={"json": large})],
        "biases": lambda: [post(prompt=[ids(3) for _ in range(16)], n=128, max_tokens=2, logit_bias=biases)],
        "prompt-logprobs": lambda: [post(prompt=ids(1000), n=64, max_tokens=1, prompt_logprobs=20)],
        "prompt-logprobs-allowed": lambda: [post(prompt=ids(1000), n=52, max_tokens=1, prompt_logprobs=20)],
        "long-prompt": lambda: [long(1)],
        "many-choices": lambda: [post(prompt=ids(3), n=128, max_tokens=64, ignore_eos=True)],
        "full-cache": lambda: [long(context // 8) for _ in range(CACHE_CONTEXTS + 1)],
        "many-tools": lambda: [chat(number) for number in range(20)],
        "stalled-uploads": lambda: [Request("/v1/completions", b" " * 30_000_000, unsent=1)] * 30,
        "prompt-ids": lambda: [post(prompt=[1] * 10_000_000)],
        "detokenize-ids": lambda: [post("/detokenize", tokens=[1] * 6_000_000)],
    }


def write_chat_model(source: Path, folder: Path) -> int:
    """The made-up vocabulary gains the tools' words, or their prompt would have a token for each letter."""
    size = write_model(source, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(json.dumps(tools()))
    pieces = list(tokenizer["model"]["vocab"])
    pieces = list(dict.fromkeys([*pieces[:256], *(word for word, _ in words), *pieces[256:]]))[:size]
    tokenizer["model"] |= {"vocab": {piece: id for id, piece in enumerate(pieces)}, "ignore_merges": True}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return size


class Exchange:
    """One request, which another thread can cut off."""

    def __init__(self, port: int, request: Request) -> None:
        self.request, self.connection = request, http.client.HTTPConnection(HOST, port, timeout=60)
        self.connection.connect()
        self.socket = self.connection.sock
        self.status, self.content = "cut off", b""
        self.began = self.ended = 0.0
        self.events: list[float] = []  # when each event of a stream arrived

    def run(self) -> "Exchange":
        path, body, unsent = self.request
        self.began = time.perf_counter()
        with suppress(OSError, http.client.HTTPException):
            headers = {"Content-Length": str(len(body or b"") + unsent)}
            self.connection.request("POST" if body else "GET", path, body, headers)
            response = self.connection.getresponse()
            if "event-stream" in response.getheader("content-type", ""):
                self.events.extend(time.perf_counter() for line in response if line.startswith(b'data: {"id"'))
            while piece := response.read(1 << 18):
                self.content = piece
            self.status = self.status if response.length else str(response.status)  # what is left to read
        self.ended = time.perf_counter()
        self.connection.close()
        return self

    def cut_off(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


@contextmanager
def memory_cap(limit: float) -> Iterator[list[int]]:
    """Yields the samples of the server's growth. CUDA reserves too many addresses for a limit on those to work."""
    processes, done, growth = psutil.Process().children(recursive=True), threading.Event(), [0]

    def resident() -> int:
        return sum(process.memory_info().rss for process in processes)

    def watch(start: int) -> None:
        with suppress(psutil.Error):
            while not done.wait(0.05):
                growth.append(resident() - start)
                if growth[-1] > limit:
                    print(f"The server grew by {growth[-1] // MIB} MiB, past the cap, and is killed.", flush=True)
                    for process in processes:
                        process.kill()

    threading.Thread(target=watch, args=(resident(),), daemon=True).start()
    try:
        yield growth
    finally:
        done.set()


def wait_until(condition: Callable[[], Any], seconds: float) -> bool:
    deadline = time.perf_counter() + seconds
    while not condition():
        if time.perf_counter() > deadline:
            return False
        time.sleep(0.02)
    return True


def is_idle(port: int) -> bool:
    metrics = Exchange(port, Request("/metrics")).run().content
    return not any(map(float, re.findall(rb"\nvllm:num_requests_(?:running|waiting)\S* (\S+)", metrics)))


def measure(port: int, requests: list[Request], seconds: float, context: int) -> dict[str, Any]:
    """The bystander runs alone first, which gives the case its own quiet baseline.

    Soon after the harmful requests, a scrape and two short requests, one with a grammar, see how long they wait.
    """
    stream = post(prompt="Hello", max_tokens=context - 8, ignore_eos=True, stream=True, temperature=0)
    bystander, harmful = Exchange(port, stream), [Exchange(port, request) for request in requests]
    probes = {
        "short": Exchange(port, post(prompt=[1, 2, 3], max_tokens=1)),
        "grammar": Exchange(
            port, post(prompt="a", max_tokens=1, structured_outputs={"regex": f"[ab]{time.time_ns()}"})
        ),
        "metrics": Exchange(port, Request("/metrics")),
    }
    exchanges = [bystander, *harmful, *probes.values()]
    with ThreadPoolExecutor(len(exchanges)) as threads:
        try:
            threads.submit(bystander.run)
            if not wait_until(lambda: len(bystander.events) > 2, 20):
                sys.exit(f"The bystander's stream did not start: {bystander.content!r}")
            time.sleep(seconds / 5)
            began = time.perf_counter()
            threads.map(Exchange.run, harmful)
            time.sleep(seconds / 10)
            threads.map(Exchange.run, probes.values())
            time.sleep(max(0, began + seconds - time.perf_counter()))
            ended = time.perf_counter()
            wait_until(lambda: bystander.events[-1] > ended, 2 * LONGEST_SECONDS)  # the gap that is open counts too
            times = [*bystander.events, time.perf_counter()]
        finally:
            for exchange in exchanges:
                exchange.cut_off()
    gaps = [(a, b - a) for a, b in itertools.pairwise(times) if b > began and a < ended]
    busy_until = min(max((each.ended for each in harmful), default=ended), ended)
    quiet = statistics.median(b - a for a, b in itertools.pairwise(times) if b <= began)
    median = statistics.median(gap for _, gap in gaps)
    return {
        "quiet_median_ms": quiet * 1e3,
        "median_ms": median * 1e3,
        "median_ratio": median / quiet,
        "longest_ms": max(gap for _, gap in gaps) * 1e3,
        "busy_seconds": busy_until - began,
        "busy_median_ms": statistics.median(gap for at, gap in gaps if at < busy_until) * 1e3,
        **{f"{name}_ms": (p.ended - p.began) * 1e3 if p.status == "200" else p.status for name, p in probes.items()},
        "statuses": Counter(each.status for each in harmful),
        "error": next(
            (json.loads(each.content)["error"]["message"] for each in harmful if each.status[0] in "45"), None
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a folder with config.json, or a Hugging Face model; no weights are read")
    parser.add_argument("--only", nargs="+", choices=list(cases(1, 1)), default=list(cases(1, 1)))
    parser.add_argument("--seconds", type=float, default=2.5, help="for each case")
    parser.add_argument("--max-model-len", type=int, default=32768, help="the long prompts take 7/8 of it")
    parser.add_argument("--memory-cap", type=float, default=2, metavar="GIB", help="over what the server starts with")
    args, flags = parser.parse_known_args()
    context, met = args.max_model_len, True
    pages = max(CACHE_CONTEXTS * context // PAGE_TOKENS, 2 * SLOTS)
    own = [f"--max-model-len={context}", f"--max-num-seqs={SLOTS}", f"--num-gpu-blocks-override={pages}"]
    with tempfile.TemporaryDirectory() as folder:
        made = cases(write_chat_model(find_folder(EngineOptions(args.model)), Path(folder)), context)
        with server(Path(folder), [*own, *flags]) as port, memory_cap(args.memory_cap * 1024 * MIB) as growth:
            for name in args.only:
                first_sample = len(growth) - 1
                row = measure(port, made[name](), args.seconds, context)
                row["grown_mib"] = max(growth[first_sample:]) // MIB
                row["meets_target"] = row["median_ratio"] <= MEDIAN_RATIO and row["longest_ms"] < LONGEST_SECONDS * 1e3
                row["idle_after"] = wait_until(lambda: is_idle(port), args.seconds)
                met &= row["meets_target"]
                rounded = {key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()}
                print(json.dumps({"model": Path(args.model).name, "case": name, **rounded}), flush=True)
    sys.exit(not met)


if __name__ == "__main__":
    main()
