"""Time `latentserve serve` over HTTP, streaming, with random weights. Prints JSON lines.

    python benchmarks/serving.py FOLDER_WITH_CONFIG_JSON [--only decode-1] [flags of `latentserve serve`]

The workloads are those of `latentserve bench`, so the two can be compared. The model gets a made-up vocabulary of its
own size, so every token is detokenised and sent as an event.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvloop

HOST = "127.0.0.1"
# name: (requests, prompt tokens)
DECODE = {"decode-1": (1, 128)}
# name: (requests, prompt tokens, new tokens)
THROUGHPUT = {"chat-256": (256, 1024, 256)}


def write_model(source: Path, folder: Path) -> int:
    """Returns the size of the vocabulary."""
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config))
    size = config.get("text_config", config)["vocab_size"]
    pieces = dict.fromkeys(map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]))  # byte-level BPE's bytes
    while len(pieces) < size:
        pieces["Ġ" + "".join(random.choices("etaoinshrdlucmfwyp", k=random.randint(2, 8)))] = None
    # As JSON, which every version of tokenizers reads; their classes differ.
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": []}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": step, "decoder": step}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return size


@contextmanager
def server(folder: Path, flags: list[str]) -> Iterator[int]:
    """Yields the port once the server answers."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "latentserve.cli.main", "serve", str(folder), f"--port={port}"]
    command += ["--load-format=dummy", "--max-model-len=33792", "--max-num-seqs=256", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:  # stdout is the access log
        try:
            while not listening(port):
                if process.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.05)
            yield port
        finally:
            process.terminate()


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Stream(asyncio.Protocol):
    """Keeps the bytes and parses them after the clock has stopped, so that the client is not what is measured."""

    def __init__(self, request: bytes) -> None:
        self.request, self.received = request, bytearray()
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.write(self.request)

    def data_received(self, data: bytes) -> None:
        self.received += data

    def connection_lost(self, exc: Exception | None) -> None:
        self.done.set_result(None)

    def events(self) -> list[dict]:
        return [json.loads(line) for line in re.findall(rb"data: (\{.*)\n\n", self.received)]


class Client:
    def __init__(self, port: int, vocab_size: int) -> None:
        self.port = port
        self.ids = range(1000, 30000) if vocab_size >= 30000 else range(vocab_size)
        self.events_per_token = 0.0  # of the last run; below 1, the server fell behind and sent tokens together

    def request(self, prompt: int, new: int) -> bytes:
        fields = {"prompt": random.choices(self.ids, k=prompt), "max_tokens": new, "temperature": 0, "ignore_eos": True}
        body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\nContent-Length: {len(body)}"
        return f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode()

    async def finish(self, stream: Stream) -> None:
        await asyncio.get_running_loop().create_connection(lambda: stream, HOST, self.port)
        await stream.done

    async def run(self, requests: int, prompt: int, new: int) -> float:
        streams = [Stream(self.request(prompt, new)) for _ in range(requests)]
        began = time.perf_counter()
        await asyncio.gather(*map(self.finish, streams))
        seconds = time.perf_counter() - began
        count = 0
        for stream in streams:
            events = stream.events()
            if not events or (events[-1].get("usage") or {}).get("completion_tokens") != new:
                sys.exit(f"A request failed: {bytes(stream.received[-400:])!r}")
            count += len(events) - 1
        self.events_per_token = count / (requests * new)
        return seconds

    def best(self, repeats: int, requests: int, prompt: int, new: int) -> float:
        return min(uvloop.run(self.run(requests, prompt, new)) for _ in range(repeats))

    def server_cpu_seconds(self) -> float:
        """Of the HTTP process alone."""
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{HOST}:{self.port}/metrics"
        ) as response:
            return float(re.findall(rb"\nprocess_cpu_seconds_total (\S+)", response.read())[0])

    def measure(self, name: str, repeats: int) -> dict[str, float]:
        began, cpu = time.perf_counter(), self.server_cpu_seconds()
        if name in DECODE:
            short, long = (self.best(repeats, *DECODE[name], new) for new in (8, 264))
            figure = {"ms_per_step": (long - short) / 256 * 1e3}
        else:
            requests, _, new = THROUGHPUT[name]
            figure = {"output_tokens_per_s": requests * new / self.best(repeats, *THROUGHPUT[name])}
        busy = (self.server_cpu_seconds() - cpu) / (time.perf_counter() - began)
        return figure | {"events_per_token": self.events_per_token, "http_process_busy": busy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*DECODE, *THROUGHPUT], default=[*DECODE, *THROUGHPUT])
    parser.add_argument("--repeats", type=int, default=3, help="the best of this many runs counts")
    args, flags = parser.parse_known_args()

    def report(workload: str, figures: dict[str, float]) -> None:
        rounded = {key: round(value, 3) for key, value in figures.items()}
        print(json.dumps({"model": args.model.name, "workload": workload, "over": "http", **rounded}), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        vocab_size, began = write_model(args.model, Path(folder)), time.perf_counter()
        with server(Path(folder), flags) as port:
            listening_at = time.perf_counter()
            Client(port, vocab_size).best(1, requests=1, prompt=128, new=1)
            report("start", {"seconds": listening_at - began, "seconds_to_first_token": time.perf_counter() - began})
            for name in args.only:
                report(name, Client(port, vocab_size).measure(name, args.repeats))


if __name__ == "__main__":
    main()
