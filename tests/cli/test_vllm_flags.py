"""vLLM's command lines and keywords: its syntax, and what becomes of each option."""

import os
import re
from dataclasses import fields

import pytest

from latentserve.cli import flags
from latentserve.cli.main import parse
from latentserve.cli.serve import server_settings
from latentserve.errors import ConfigError
from latentserve.frontend.inputs import TextOptions
from latentserve.frontend.keywords import sort_keywords
from latentserve.frontend.vllm_options import TRANSLATED, UNHONOURED
from latentserve.options import EngineOptions
from latentserve.server.settings import ServerSettings
from tests.server.harness import ROOT

MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(autouse=True)
def notices(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr("latentserve.frontend.vllm_options.logger.warning", (lines := []).append)
    return lines


def read(line):
    args = parse(["serve", *(line.split() if isinstance(line, str) else line)])
    return flags.engine_options(args), flags.text_options(args), server_settings(args)


@pytest.mark.parametrize(
    "line",
    [
        "m --speculative-config.method mtp --speculative-config.num_speculative_tokens 3",
        "--speculative_config.method=mtp m -sc.num-speculative-tokens=3",
        'm -sc.num_speculative_tokens 3 --speculative-config {"method":"mtp","num_speculative_tokens":1}',
        "--model m --spec-method mtp --spec-tokens 3",
        'm -sc {"method":"mtp","num_speculative_tokens":3,"draft_tensor_parallel_size":1}',
    ],
)
def test_every_spelling_of_speculation(line):
    assert read(line)[0] == EngineOptions("m", speculative_config=MTP)


def test_the_values_of_dotted_keys():
    line = "--hf-overrides.a.b True --hf-overrides.a.c -1.5 --hf-overrides.d=x.y --hf-overrides.e+ p,q"
    options = read(f"{line} --hf-overrides.f 2K --max-model-len -1 --gpu-memory-util .5 --kv-cache-memory 1.5G")[0]
    assert options.hf_overrides == {"a": {"b": True, "c": -1.5}, "d": "x.y", "e": ["p", "q"], "f": 2048}
    assert (options.max_model_len, options.gpu_memory_utilization) == (None, 0.5)
    assert options.kv_cache_memory_bytes == 3 << 29


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_flags_gives_what_the_flags_would(tmp_path, encoding):
    (path := tmp_path / "flags.yaml").write_text(
        """# a comment
model: from-file
max_model_len: 32K
tensor-parallel-size: 4
enable-prefix-caching: false
no-enforce-eager: false
headless: false
revision:
trust-remote-code: true
speculative-config:
  method: mtp
hf-overrides.a: 1
allowed-origins: ["http://a"]
api-key: old
served-model-name: [modèle, b]
""",
        encoding,
        newline="\r\n",
    )
    line = """--max-model-len 32K -tp 2 --no-enable-prefix-caching --enforce-eager --spec-method mtp --spec-tokens 3
        --hf-overrides {"a":1} --allowed-origins ["http://a"] --api-key new --served-model-name modèle b"""
    rest = f"-tp 2 --config {path} --api_key new -sc.num_speculative_tokens 3"
    assert read(f"m {rest}") == read(f"m {line}")
    assert read(rest) == read(f"from-file {line}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: [", "not valid YAML"),
        ("- port", "must map flags"),
        ("max-model-length: 3", "has the key max-model-length"),
        ("config: other.yaml", "has the key config"),
        ("enforce-eager: maybe", "true or false"),
        ("enable-lora: true", "--enable-lora is not supported"),
    ],
)
def test_a_bad_file_of_flags(tmp_path, text, words):
    (path := tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(ConfigError, match=words):
        read(f"--config={path}")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--config /no/flags.yaml", "Cannot read"),
        ("--port.a 1", "not a flag that holds JSON"),
        ("--hf-overrides.a --port 1", "needs a value"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 1", "not a JSON object"),
        ("--attention-config {broken", "must be a JSON object"),
        ("--spec-method ngram -sc.method mtp", "Give only one"),
        ("-dp 2 --data-parallel-rank 0", "One server balances"),
        ("-dp 6 -dpl 4", "must divide"),
        ("-dp 4 -dpl 0", "must divide"),
        ("-dp 4 -dpr 2", "must divide"),
        ("-dp 4 -dpl 2 -dpr 1", "must be a multiple"),
        ("-dp 4 -dpl 2 --nnodes 4", "need --nnodes 2"),
        ("--enable-lora --offload-group-size 2", r"(?s)--enable-lora is not.*--offload-group-size=2 is not"),
    ],
)
def test_a_refusal_names_the_cause(line, words, capsys):
    with pytest.raises((ConfigError, SystemExit)) as refused:
        read(line)
    assert re.search(words, str(refused.value) + capsys.readouterr().err)


def test_replicas_over_machines():
    line = "m -dp 16 --data-parallel-size-local 8 --data-parallel-address head --data-parallel-rpc-port 1234"
    ours = "m -dp 16 --nnodes 2 --master-addr head --master-port 1234"
    assert read(line) == read(ours)
    assert read(f"{line} --headless --data-parallel-start-rank 8") == read(f"{ours} --node-rank 1")
    assert read("m -dpl 8") == read("m -dp 8")
    assert read("m -tp 16 -dp 2 -dpl 1 -n 4 -r 3") == read("m -tp 16 -dp 2 -n 4 -r 3")


def test_each_unhonoured_option_is_noted_or_refused_as_a_flag_and_as_a_keyword(notices):
    def line(name, value):
        flag = flags.flag(name)
        if isinstance(value, bool) and "." not in name:
            return [flag if value else f"--no-{flag[2:]}"]
        return [flag, str(value)]

    def keywords(name, value):
        option, _, key = name.partition(".")
        inner = (MTP if option == "speculative_config" else {}) | {key: value}
        return {"model": "m", "speculative_config": MTP} | {option: inner if key else value}

    base = ["m", "--spec-method=mtp", "--spec-tokens=3"]
    plain, noted, neutral = read(base), [], []
    for name, row in UNHONOURED.items():
        asking = True if row.kind == "switches" else "x" if row.refused else {}
        if row.refused:
            with pytest.raises(ConfigError, match=re.escape(row.reason)):
                read([*base, *line(name, asking)])
            with pytest.raises(ConfigError, match=f"^{name}"):
                sort_keywords(keywords(name, asking))
            neutral += [part for value in row.neutral for part in line(name, value)]
        else:
            noted += line(name, asking)
        for value in (None, *row.neutral) if row.refused else (asking,):
            assert sort_keywords(keywords(name, value)) == plain[:2]
    assert read([*base, *neutral]) == plain
    notices.clear()
    assert read([*base, *noted]) == plain
    expected = [flags.flag(name) for name, row in UNHONOURED.items() if not row.refused]
    assert sorted(notice.split()[0] for notice in notices) == sorted(expected)


def test_keywords_in_vllms_spelling_and_the_callers_dict_is_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "old")
    config = {"reasoning_parser": "glm45"}
    keywords = {"max_model_len": -1, "load_format": "fastsafetensors", "hf_token": "new", "reasoning_config": config}
    options, text = sort_keywords({"model": "m", "chat_template": tmp_path, "served_model_name": "a", **keywords})
    assert (options, text) == (EngineOptions("m"), TextOptions(str(tmp_path), reasoning_parser="glm45"))
    assert os.environ["HF_TOKEN"] == "new" and config == {"reasoning_parser": "glm45"}


def test_the_docs_have_each_option_in_its_row():
    page = (ROOT / "docs/from-vllm.md").read_text()
    rows = re.findall(r"^\| (Honoured|Notice|Refused) \| (.*) \| (.*) \|$", page, re.MULTILINE)
    listed = [(name, fate, why) for fate, names, why in rows for name in re.findall(r"`([\w.]+)`", names)]
    unhonoured = [(name, fate == "Refused", why.lower()) for name, fate, why in listed if fate != "Honoured"]
    expected = [(name, row.refused, row.reason.lower() + ".") for name, row in UNHONOURED.items()]
    assert sorted((name, refused, why.replace("`", "")) for name, refused, why in unhonoured) == sorted(expected)
    ours = {field.name for kind in (EngineOptions, TextOptions, ServerSettings) for field in fields(kind)}
    assert {name for name, fate, _ in listed if fate == "Honoured"} <= ours | {*TRANSLATED, "config", "headless"}
