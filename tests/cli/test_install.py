"""The package installs outside the checkout, and serves its default model."""

import json
import os
import site
import subprocess
import sys
import venv

import pytest

from latentserve.options import DEFAULT_MODEL
from tests.server.harness import ROOT, TINY_FLAGS, serving, write_model


def built_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT], check=True)
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves(tmp_path, source):
    home = tmp_path / "venv"
    venv.create(home, with_pip=True)
    # The dependencies are borrowed from this environment, since torch alone is gigabytes.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VLLM_API_KEY")}

    def python(*arguments):
        return subprocess.check_output([home / "bin/python", *arguments], env=environment, cwd=tmp_path, text=True)

    requirement = built_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    python("-m", "pip", "install", "--ignore-installed", "--no-deps", requirement)
    assert python("-c", "import latentserve; print(latentserve.__file__)").startswith(str(packages))
    command = [str(home / "bin/latentserve")]
    with serving(write_model(tmp_path), *TINY_FLAGS, command=command, environment=environment) as server:
        assert server.chat(max_tokens=3, extra_body={"ignore_eos": True}).usage.completion_tokens == 3
        assert "chat.js" in server.http.get("/").text and server.http.get("/chat.js").status_code == 200


@pytest.mark.slow
def test_the_default_model_answers_the_openai_client():
    """Downloads its trained weights."""
    question = [{"role": "user", "content": "What is the capital of France?"}]
    fields = {"temperature": 0, "max_tokens": 16}
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
    as_json = {
        "type": "json_schema",
        "json_schema": {"name": "city", "schema": schema | {"additionalProperties": False}},
    }
    with serving(DEFAULT_MODEL, "--max-model-len=256") as server:
        (choice,) = server.chat(question, **fields).choices
        assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
        chunks = server.chat(question, stream=True, **fields)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
        (choice,) = server.chat(question, response_format=as_json, **fields).choices
        assert json.loads(choice.message.content) == {"city": "Paris"}
