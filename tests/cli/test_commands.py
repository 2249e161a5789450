import os
import re
import socket
import subprocess
import sys
from dataclasses import fields

import pytest

from benchmarks.shapes import write_shape
from latentserve.cli import flags
from latentserve.cli.main import COMMANDS, main, parse
from latentserve.cli.serve import server_settings
from latentserve.frontend.inputs import TextOptions
from latentserve.options import DEFAULT_MODEL, EngineOptions
from latentserve.server.settings import ServerSettings
from tests.server.harness import ENVIRONMENT, ROOT, TINY_FLAGS, write_model


def run(*arguments, **how):
    command = [sys.executable, "-m", "latentserve", *map(str, arguments)]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=120, **how)


def test_defaults(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    args = parse(["serve"])
    assert flags.engine_options(args) == EngineOptions(DEFAULT_MODEL)
    assert server_settings(args) == ServerSettings("127.0.0.1", 8000)


def test_a_vllm_command_line(monkeypatch):
    notices = []
    monkeypatch.setattr("latentserve.frontend.vllm_options.logger.warning", notices.append)
    line = """serve my_model --max_model_len=32K --max-num-batched-tokens 2k --gpu_memory_utilization 0.5
        --no-enable-prefix-caching --enforce-eager --hf-overrides {"a_b":1} --revision=my_branch --trust-remote-code
        --enable-auto-tool-choice --tool-call-parser glm47 --served-model-name a b --api-key k1 --api_key k2"""
    args = parse(line.split())
    assert flags.engine_options(args) == EngineOptions(
        "my_model",
        revision="my_branch",
        max_model_len=32768,
        max_num_batched_tokens=2000,
        gpu_memory_utilization=0.5,
        enable_prefix_caching=False,
        enforce_eager=True,
        hf_overrides={"a_b": 1},
    )
    assert flags.text_options(args) == TextOptions(tool_call_parser="glm47")
    assert server_settings(args) == ServerSettings(served_model_name=["a", "b"], api_key=["k1", "k2"])
    assert [notice.split()[0] for notice in notices] == ["--trust-remote-code", "--enable-auto-tool-choice"]
    assert flags.engine_options(parse(["serve", "--model", "m", "--max-model-len", "auto"])) == EngineOptions("m")


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit) as ended:
        parse([command, "--help"])
    assert ended.value.code == 0 and f"latentserve {command}" in capsys.readouterr().out


def test_the_docs_list_every_option():
    python, server = ((ROOT / "docs" / name).read_text() for name in ("python.md", "server.md"))
    assert [f.name for f in (*fields(EngineOptions), *fields(TextOptions)) if f"`{f.name}`" not in python] == []
    assert [f.name for f in fields(ServerSettings) if f"`{flags.flag(f.name)}" not in server] == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--enable-lora"], "Merge the adapter"),
        (["--enable-magic"], "unrecognized"),
        (["--hf-overrides", "{"], "not JSON"),
        (["--max-num-seqs", "0"], "max_num_seqs"),
        (["--headless"], "--node-rank"),
        (["--api-key", ""], "--api-key is empty"),
        (["--allowed-origins", '"*"'], "JSON list"),
    ],
)
def test_a_bad_flag_is_refused(arguments, words, capsys, monkeypatch):
    monkeypatch.setattr("latentserve.cli.main.show_logs", lambda: None)
    with pytest.raises(SystemExit) as ended:
        main(["serve", "/no/model", *arguments])
    assert words in str(ended.value.code) + capsys.readouterr().err


def test_a_start_that_fails_says_why_without_a_traceback(tmp_path):
    folder = write_model(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in [
            ([folder, "--port", taken.getsockname()[1]], "Choose another --host or --port"),
            ([folder / "missing", "--port=0"], "is not a folder"),
            ([folder, "--port=0", "--device=cpu"], "model.safetensors"),  # from the engine process
        ]:
            result = run("serve", *arguments)
            assert result.returncode == 1 and words in result.stderr and "Traceback" not in result.stderr


def test_output_that_nobody_reads_ends_the_command_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "latentserve", "plan", write_shape("deepseek-v2-lite"), "--gpus=1"]
    with open(writing) as pipe:
        result = subprocess.run([*command, "--gpu-memory=80"], env=ENVIRONMENT, stdout=pipe, stderr=subprocess.PIPE)
    assert result.returncode == 141 and b"BrokenPipe" not in result.stderr


def test_chat_in_the_terminal(tmp_path):
    arguments = ["chat", write_model(tmp_path), *TINY_FLAGS, "--temperature=0", "--max-tokens=40"]
    result = run(*arguments, input="Hi\n\nHi\n/clear\nHi\n")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\[\d+ tokens, [\d.]+ tokens/s\]", result.stderr)) == 3
    assert not re.search(r"[\x00-\x08\x0b-\x1f]", result.stdout)
    replies = re.fullmatch(r"(.+\n)(.+\n)\1", result.stdout, re.DOTALL)  # the third is the first again
    assert replies and replies[1] != replies[2]
