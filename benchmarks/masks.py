"""What a grammar's mask costs, along replies in their natural tokenisation, with 128 tools.

Usage: python benchmarks/masks.py FOLDER..., where each folder has a model's config.json, tokenizer and chat template.
Times are this thread's CPU time, for each mask the least of three runs. Each run compiles the grammar anew, so it
starts with empty caches, as the first request with these tools does.
"""

import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from latentserve.text.chat.prompt import Chat, ChatRequest
from latentserve.text.generation_config import stop_ids
from latentserve.text.grammar.matcher import GrammarCompiler, Matcher
from latentserve.text.tokenizer.vocabulary import load_tokenizer

ROOT = Path(__file__).parent.parent
PROSE = (ROOT / "LICENSE").read_text()
CODE = (ROOT / "src/latentserve/server/chat.html").read_text() + (ROOT / "benchmarks/timing.py").read_text()
VERBS = ["get", "list", "create", "update", "delete", "search", "read", "write"]
NOUNS = "file issue branch user order invoice event message page table row comment label release job alert".split()  # noqa: SIM905
FIELDS = ["id", "name", "path", "query", "limit", "state", "tags", "force", "owner", "since", "sort", "filter"]
KINDS: list[tuple[dict[str, Any], Any]] = [
    ({"type": "string"}, "the quarterly report for Paris"),
    ({"type": "string"}, "src/server/app.py"),
    ({"type": "integer", "minimum": 1, "maximum": 100}, 25),
    ({"type": "boolean"}, True),
    ({"type": "string", "enum": ["open", "closed", "all"]}, "closed"),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "next week"),
    ({"type": "array", "items": {"type": "string"}}, ["bug", "needs review"]),
    ({"type": "object", "properties": {"key": {"type": "string"}, "n": {"type": "number"}}}, {"n": 1.5, "key": "a"}),
]
Call = tuple[str, dict[str, Any]]


def tool_and_call(name: str, kinds: dict[str, Any], required: list[str], rng: random.Random) -> tuple[Any, Call]:
    schema = {"type": "object", "properties": {key: kind[0] for key, kind in kinds.items()}, "required": required}
    arguments = {key: kinds[key][1] for key in rng.sample([*kinds], len(kinds))}
    return {"type": "function", "function": {"name": name, "parameters": schema}}, (name, arguments)


def workload() -> tuple[list[Any], dict[str, list[Call]]]:
    rng = random.Random(0)
    specs = []
    for name in [f"{verb}_{noun}" for verb in VERBS for noun in NOUNS][:125]:
        keys = rng.sample(FIELDS, 5)
        specs.append((name, {key: rng.choice(KINDS) for key in keys}, keys[:2]))
    for name, text in (("save_prose", PROSE), ("save_code", CODE)):
        specs.append((name, {"text": ({"type": "string", "maxLength": 8000}, text[:7000])}, ["text"]))
    specs.append(("configure", {f"{a}_{b}": rng.choice(KINDS) for a in NOUNS[:5] for b in FIELDS}, []))
    tools, calls = zip(*(tool_and_call(*spec, rng) for spec in specs), strict=True)
    cases = {"short calls": rng.sample(calls[:125], 12), "maxLength 8000": calls[125:127], "60 keys": calls[127:]}
    return list(tools), {name: list(each) for name, each in cases.items()}


def mask_times(matcher: Matcher, tokens: list[int], row: np.ndarray) -> Iterator[float]:
    for token in tokens:
        start = time.thread_time()
        matcher.fill_mask(row)
        yield time.thread_time() - start
        if not (row[token // 32] >> token % 32 & 1 and matcher.accept(token)):
            raise AssertionError(f"The grammar refuses token {token} of a valid call.")


def measure(folder: Path) -> Iterator[list[str]]:
    tokenizer, (tools, cases) = load_tokenizer(folder), workload()
    compiler, chat = GrammarCompiler(tokenizer, tokenizer.size, stop_ids(folder, tokenizer)), Chat(folder, tokenizer)
    compiler.index_vocabulary()
    row = np.empty(-(-tokenizer.size // 32), np.int32)
    for choice in ("auto", "required"):
        start = time.thread_time()
        prompt = chat.prepare(ChatRequest([{"role": "user", "content": "Go"}], tools, choice, reasoning_effort="none"))
        source = prompt.constraint.encode() or ""
        compiler.compile(source)
        cells = [folder.name, f"{tokenizer.size:,}", choice, f"{1e3 * (time.thread_time() - start):.0f}"]
        for calls in cases.values():
            tokens = tokenizer.encode(prompt.shape.tool_format.write(calls), add_special_tokens=False)
            times = np.min([[*mask_times(compiler.compile(source), tokens, row)] for _ in range(3)], axis=0)
            cells.append("{:.3f} / {:.2f}".format(*1e3 * np.percentile(times, [50, 99])))
        yield cells


if __name__ == "__main__":
    print("In ms: preparing the prompt and the grammar, then a mask's median / 99th percentile.")
    print("| Model | Vocabulary | Choice | Preparing |", " | ".join(workload()[1]), "|")
    for argument in sys.argv[1:]:
        for cells in measure(Path(argument)):
            print("|", " | ".join(cells), "|", flush=True)
