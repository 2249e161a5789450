"""lm-eval scores the default model alike through this server and through transformers.

Needs `lm_eval` on PATH, from `pip install 'lm-eval[api]' accelerate`. It may have an environment of its own.
"""

import json
import shutil
import subprocess

import pytest

from latentserve.options import DEFAULT_MODEL
from tests.server.harness import MODEL, serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("lm_eval"), reason="needs lm_eval on PATH")]

# Model-labelled. The first choice is the right one.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Rome", "Zürich"],
    "What do bees make?": ["Honey", "Milk and cheese", "Paper"],
    "How many legs has a spider?": ["Eight", "Six", "4"],
    "Which planet is the largest?": ["Jupiter", "Mars", "The Moon"],
    "What is 7 times 8?": ["56", "54", "78"],
    "What is frozen water called?": ["Ice", "Steam", "水"],
    "Which metal is liquid at room temperature?": ["Mercury", "Iron", "Gold"],
    "What is the opposite of cold?": ["Hot", "Wet", "Dark"],
}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 10, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps({"question": q, "choices": c}) + "\n" for q, c in QUESTIONS.items()))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        described = {"task": name, "doc_to_text": "Question: {{question}}\nAnswer:", **shared, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(described))


def evaluate(folder, backend, arguments, *flags):
    """The scores, and each task's raw responses."""
    command = ["lm_eval", "--model", backend, "--model_args", arguments, "--batch_size=4", "--log_samples", *flags]
    command += ["--include_path", folder, "--tasks", ",".join(TASKS), "--output_path", folder / backend]
    subprocess.run(command, check=True, cwd=folder)
    (results,) = (folder / backend).rglob("results_*.json")
    responses = {}
    for name in TASKS:
        (samples,) = (folder / backend).rglob(f"samples_{name}_*.jsonl")
        responses[name] = [each for line in samples.open() for each in json.loads(line)["filtered_resps"]]
    return json.loads(results.read_text())["results"], responses


def test_local_completions_scores_as_transformers_does(tmp_path):
    write_tasks(tmp_path)
    wanted_scores, wanted = evaluate(tmp_path, "hf", f"pretrained={DEFAULT_MODEL},dtype=float32", "--device=cpu")
    with serving(DEFAULT_MODEL, "--device=cpu", "--max-model-len=2048", "--num-gpu-blocks-override=64") as server:
        arguments = f"model={MODEL},tokenizer={DEFAULT_MODEL},base_url={server.url}/v1/completions"
        scores, got = evaluate(tmp_path, "local-completions", arguments)
    errors = [
        abs(float(ours[0]) - float(theirs[0])) for ours, theirs in zip(got["choose"], wanted["choose"], strict=True)
    ]
    print(f"{scores}, largest difference of {len(errors)} log-likelihoods: {max(errors):.1e}")
    assert scores == wanted_scores and got["write"] == wanted["write"] and max(errors) < 1e-3
    assert [greedy for _, greedy in got["choose"]] == [greedy for _, greedy in wanted["choose"]]
