"""A batch's two files, without an engine: what is read, what a second run keeps, and what it refuses to touch."""

import io
import json
import shutil
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.errors import ConfigError
from latentserve.server.batch import input_file
from latentserve.server.batch.input_file import read_lines
from latentserve.server.batch.ledger import Ledger
from latentserve.server.batch.output_file import OutputFile, encode_row

# Written by the first release with run-batch, and killed in its last row. Add samples; never change these.
SAMPLE = Path(__file__).with_name("batch_sample")
SAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def request(custom_id, **body):
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": {"prompt": "Zoë", **body}}


def jsonl(*requests):
    return "".join(json.dumps(each) + "\n" for each in requests).encode()


@contextmanager
def resumed(content, path, model="tiny"):
    with closing(Ledger(io.BytesIO(content), "IN")) as ledger, closing(OutputFile(path)) as output:
        ledger.read_input()
        ledger.resume(output, [model])
        yield ledger, output


def answer(content, path, fail=()):
    """One whole run, which finishes its lines last to first. Returns the numbers of those that it ran."""
    with resumed(content, path) as (ledger, output):
        lines = list(ledger.pending())
        for line in reversed(lines):
            error = {"message": "no"} if line.problem or line.custom_id in fail else None
            output.append(encode_row(line, 200, b'{"model":"tiny","text":"\xc3\xab"}', error))
    return [line.number for line in lines]


def test_the_stored_sample_resumes(tmp_path):
    path = Path(shutil.copy(SAMPLE / "output.jsonl", tmp_path))
    rows = path.read_bytes().splitlines(keepends=True)
    with resumed((SAMPLE / "input.jsonl").read_bytes(), path, SAMPLE_MODEL) as (ledger, _):
        assert (ledger.done, ledger.total) == (2, 6)
        assert [line.number for line in ledger.pending()] == [3, 4, 5, 6]
    assert path.read_bytes() == b"".join(row for row in rows if row.endswith(b'"error":null}\n'))


@settings(max_examples=60)
@given(st.sets(st.integers(0, 5)), st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 9])), max_size=3))
def test_no_row_is_lost_or_doubled_wherever_runs_end(failing, cuts):
    content = jsonl(*map(request, range(6)), request(0)) + b"{\n"
    with tempfile.TemporaryDirectory() as folder:
        path, done = Path(folder, "out"), []
        for share, zeros in cuts:
            answer(content, path, failing)
            kept = path.read_bytes()[: round(share * path.stat().st_size)]
            path.write_bytes(kept + b"\0" * zeros)
            whole = kept.split(b"\n")[: -1 if zeros else None]
            done = [json.loads(row)["custom_id"] for row in whole if row.endswith(b'"error":null}')]
        assert answer(content, path) == [number for number in range(1, 9) if number - 1 not in done]
        rows = [json.loads(row) for row in path.read_bytes().splitlines()]
        assert sorted(row["custom_id"] for row in rows if not row["error"]) == list(range(6))
        assert len(rows) == 8 and list(Path(folder).iterdir()) == [path]


def test_the_input_may_be_mended_reordered_extended_and_saved_again(tmp_path):
    answer(jsonl(request("a"), request("b", n=-1), request("\ud83d")) + b"{\n", tmp_path / "out", fail=["b"])
    mended = [request("new"), request("\ud83d"), request("b", n=1), dict(reversed(request("a").items()))]
    lines = [json.dumps(each, separators=(" , ", " : "), ensure_ascii=False) for each in mended]
    content = "\r\n\r\n".join(lines).encode("utf-8-sig", "backslashreplace")
    assert answer(content, tmp_path / "out") == [1, 5]
    assert answer(content, tmp_path / "out") == []


@pytest.mark.parametrize(
    ("second", "model", "words"),
    [
        (request("a", seed=1), "tiny", 'custom_id "a", which is another request in IN'),
        (request("b"), "tiny", 'custom_id "a", which is not in IN'),
        (request("a"), "other", "results of tiny, not of other"),
    ],
)
def test_results_of_another_batch_are_refused_and_kept(tmp_path, second, model, words):
    answer(jsonl(request("a")) + b"{\n", path := tmp_path / "out")
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=words), resumed(jsonl(second), path, model):
        pass
    assert path.read_bytes() == before


@pytest.mark.parametrize("other", [b"my notes", jsonl(request("a")), b'{"id":"vllm-1","error":null}\n', b"[1]\n"])
def test_a_file_that_is_not_an_output_is_left_alone(tmp_path, other):
    (path := tmp_path / "out").write_bytes(other)
    with pytest.raises(ConfigError, match=r"Line 1 of .* was not written by run-batch"):
        answer(jsonl(request("a")), path)
    assert path.read_bytes() == other


def test_a_rewritten_output_keeps_its_lock_its_mode_and_its_link(tmp_path):
    (link := tmp_path / "link").symlink_to(path := tmp_path / "out")
    answer(content := jsonl(request("a"), request("b")), link, fail=["b"])
    path.chmod(0o600)
    with resumed(content, link), pytest.raises(ConfigError, match="Another run is writing"):
        OutputFile(path)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and path.read_bytes().count(b"\n") == 1


@pytest.mark.parametrize("later", [jsonl(request("a", seed=1)), jsonl(request("a"), request("b")), b""])
def test_an_input_that_changes_during_the_run_stops_it(later):
    with closing(Ledger(source := io.BytesIO(jsonl(request("a"))), "IN")) as ledger:
        ledger.read_input()
        source.__init__(later)
        with pytest.raises(ConfigError, match="changed during the run"):
            list(ledger.pending())


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (b'{"custom_id": "a", ', "not JSON"),
        (b"[]", "not a JSON object"),
        (json.dumps(request("é"), ensure_ascii=False).encode("cp1252"), "not UTF-8"),
        (b"[" * 5000, "nested too deeply"),
        (b'{"custom_id": "' + b"a" * 30000 + b'"}', "longer than"),
        (jsonl(request("a", temperature=float("nan"))), "NaN or Infinity"),
        (jsonl(request(None)), "needs a custom_id"),
        (jsonl(request("a") | {"method": "GET"}), "must be POST"),
        (jsonl(request("a") | {"url": None}), "needs a url"),
        (jsonl(request("a") | {"body": "Hi"}), "needs a body"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_explained_and_the_next_is_read(monkeypatch, bad, words):
    monkeypatch.setattr(input_file, "MAX_LINE_BYTES", 10000)
    first, second = read_lines(io.BytesIO(b"\n" + bad.strip() + b"\n" + jsonl(request("b"))))
    assert first.number == 2 and words in first.problem
    assert (second.number, second.custom_id, second.problem) == (3, "b", None)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (jsonl(request("a")).decode().encode("utf-16"), "not UTF-8"),
        (json.dumps([request("a")], indent=2).encode(), "no list around them"),
        (jsonl(request("a"), request("b")).replace(b"\n", b"\r"), "not CR alone"),
        (jsonl({"messages": []}), "needs a custom_id"),
    ],
)
def test_a_file_of_another_kind_stops_the_run_at_once(tmp_path, content, words):
    with pytest.raises(ConfigError, match=f"IN has no request in OpenAI's batch format. Line 1: .*{words}"):
        answer(content, tmp_path / "out")
