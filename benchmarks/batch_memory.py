"""Peak memory and CPU time of `latentserve run-batch`, for inputs of several lengths.

python -m benchmarks.batch_memory 20000 1000000

The model is one tiny layer with random weights and each line asks for one token, so that the lines are what costs.
Each run is killed halfway and resumed, and then the output must hold every line's row exactly once.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

TINY = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 256}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
FLAGS = ["--load-format=dummy", "--skip-tokenizer-init", "--device=cpu", "--num-gpu-blocks-override=256"]


def run(folder: Path, kill_after: int | None) -> dict[str, float]:
    """Samples both processes once a second."""
    output, figures, rows = folder / "out.jsonl", {}, 0
    command = [sys.executable, "-m", "latentserve.cli.main", "run-batch", str(folder), *FLAGS, "--disable-log-stats"]
    output.touch()
    with output.open("rb") as reader, psutil.Popen([*command, "-i", folder / "in.jsonl", "-o", output]) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for name, each in zip(("command", "engine"), [process, *process.children()], strict=False):
                    figures[f"{name}_mib"] = max(figures.get(f"{name}_mib", 0), each.memory_info().rss >> 20)
                    figures[f"{name}_cpu_s"] = round(sum(each.cpu_times()[:2]))
            if kill_after and (rows := rows + reader.read().count(b"\n")) >= kill_after:
                process.kill()
                return figures
            time.sleep(1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return figures


def measure(folder: Path, lines: int) -> None:
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **TINY}
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "in.jsonl").open("w") as file:
        for index in range(lines):
            body = {"prompt": list(index.to_bytes(4)), "max_tokens": 1, "temperature": 0}
            print(json.dumps({"custom_id": f"request-{index}", "url": "/v1/completions", "body": body}), file=file)
    for name, kill_after in (("killed", lines // 2), ("resumed", None)):
        print(json.dumps({"lines": lines, "run": name, **run(folder, kill_after)}), flush=True)
    with (folder / "out.jsonl").open() as file:
        answered = [row["error"] or row["custom_id"] for row in map(json.loads, file)]
    assert len(answered) == lines and set(answered) == {f"request-{index}" for index in range(lines)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lines", type=int, nargs="+")
    for lines in parser.parse_args().lines:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), lines)


if __name__ == "__main__":
    main()
