"""Checks prompts and tool calls on the published files of each model.

Prompts are compared with those of the encoders of DeepSeek V3.2 to V4.1 and Kimi K3, and with transformers on the
published templates. Where the published vocabulary is at hand, so are their tokens, and random calls go through the
grammar and the parser.

Usage: PYTHONPATH=. python .ci/check_prompts.py MODELS VOCABULARIES, each with a folder for every model.
"""

import json
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from latentserve.text.chat.prompt import Chat, ChatRequest
from latentserve.text.chat.template import read_templates
from latentserve.text.generation_config import stop_ids
from latentserve.text.grammar.matcher import GrammarCompiler
from latentserve.text.tokenizer.vocabulary import Tokenizer, load_tokenizer
from tests.text.calls import check_random_calls
from tests.text.families import call, tool

RANDOM_REPLIES = 25  # for each vocabulary
# Where the vocabulary has another name than its model. Later folders' files replace those of earlier ones.
VOCABULARIES = {
    "deepseek-v2": [],
    "deepseek-v2-lite": ["deepseek-v2"],
    "deepseek-v4-flash": ["deepseek-v4"],
    "kimi-k2.5": ["kimi-k2", "kimi-k2.5"],
}
# No copy of these models' vocabularies is at hand. A relative's stands in, with the markers that it lacks.
STAND_INS = {
    "newer/glm-5.3": "glm-5.2",
    "newer/ling-3.0-tiny": "glm-5.2",
    "newer/deepseek-v4.1-flash": "deepseek-v4",
    "newer/kimi-k3": "kimi-k2",
    "newer/kimi-k3.1": "kimi-k2",
}
K3_MARKERS = {163586: "<|end_of_msg|>", 163587: "<|open|>", 163588: "<|close|>", 163589: "<|sep|>"}
NEW_MARKERS = {"deepseek-v4.1-flash": {129280: "<｜System｜>"}, "kimi-k3": K3_MARKERS, "kimi-k3.1": K3_MARKERS}
# Its name, the request and the expected prompt, in the pieces that are tokenised apart.
Case = tuple[str, ChatRequest, list[str]]
TALK = [{"role": role, "content": f"From the {role}. "} for role in ("system", "user", "assistant", "user")]


def template_cases(model: Path, named_tokens: dict[str, str]) -> Iterator[Case]:
    for source in read_templates(model).values():
        for thinks in (True, False):
            variables = {"thinking": thinks, "enable_thinking": thinks}
            for messages, continued in [(TALK, False), (TALK[1:], False), (TALK[:3], True)]:
                options = {"add_generation_prompt": not continued, "continue_final_message": continued}
                (expected,), _ = render_jinja_template(
                    [messages], chat_template=source, **options, **variables, **named_tokens
                )
                yield "template", ChatRequest(messages, chat_template_kwargs=variables, **options), [expected]


def kimi_cases(model: Path) -> Iterator[Case]:
    """K3.1 is held to K3's examples."""
    for example in json.loads((model.with_name("kimi-k3") / "prompt_examples.json").read_text("utf-8")):
        name, prompt, pieces = example.pop("name"), example.pop("prompt"), example.pop("segments", None)
        thinks, effort = example.pop("thinking"), example.pop("thinking_effort")
        assert pieces is None or "".join(pieces) == prompt
        switches = {"thinking": thinks, "thinking_effort": effort}
        for options in ({"chat_template_kwargs": switches}, {"reasoning_effort": effort if thinks else "none"}):
            yield name, ChatRequest(**example, **options), pieces or [prompt]


def encoder_cases(model: Path) -> Iterator[Case]:
    for path in sorted(model.glob("prompt_examples*.json"))[:1]:  # a corrected file goes first
        for example in json.loads(path.read_text("utf-8")):
            options = {
                "add_generation_prompt": example["messages"][-1]["role"] != "assistant",
                "chat_template_kwargs": {"thinking_mode": example["thinking_mode"]},
                "reasoning_effort": example.get("reasoning_effort"),
            }
            first, *rest = example["messages"]
            yield example["name"], ChatRequest([first, *rest], **options), [example["prompt"]]
            if "tools" in first:
                request = ChatRequest([first | {"tools": None}, *rest], first["tools"], **options)
                yield example["name"] + ", tools in the request", request, [example["prompt"]]
    for path in sorted(model.glob("maker_prompt_tests/test_input_*.json")):
        data = json.loads(path.read_text("utf-8"))
        data = data if isinstance(data, dict) else {"messages": data}
        mode = "chat" if path.stem.endswith("_4") else "thinking"
        expected = path.with_name(path.stem.replace("input", "output") + ".txt").read_text("utf-8")
        data["add_generation_prompt"] = data["messages"][-1]["role"] != "assistant"
        yield path.stem, ChatRequest(**data, chat_template_kwargs={"thinking_mode": mode}), [expected]


def history_faults(chat: Chat, tokenizer: Tokenizer) -> Iterator[str]:
    """Conversations as agents send them, for which no maker gives the expected prompt."""
    system, user, assistant, _ = TALK

    def text(*messages: Any, **request: Any) -> str:
        return chat.prepare(ChatRequest(messages, **request)).text

    cue = text(user).rpartition(user["content"].strip())[2].strip()
    for messages in [(user, system), (user, assistant), (system, assistant, user), (user, assistant, system)]:
        prompt = text(*messages)
        if not (prompt.rstrip().endswith(cue[-12:]) and all(each["content"].strip() in prompt for each in messages)):
            yield f"a message or the cue is missing: {prompt!r}"
    if "</think>" in tokenizer.added:
        inline, apart = assistant | {"content": "<think>a</think>b"}, assistant | {"content": "b", "reasoning": "a"}
        if text(user, inline, user) != text(user, apart, user):
            yield f"reasoning inside old content: {text(user, inline, user)!r}"
    cut = call("look_up", {}) | {"function": {"name": "look_up", "arguments": '{"path": "src/ma'}}
    result = {"role": "tool", "tool_call_id": cut["id"], "content": {"found": 0}}
    prompt = text(user, {"role": "assistant", "tool_calls": [cut]}, result, tools=[tool("look_up"), tool("unused")])
    if not all(part in prompt for part in ("src/ma", '{"found": 0}', "unused")):
        yield f"a tool, a cut call or its result is missing: {prompt!r}"


def add_markers(path: Path, markers: dict[int, str]) -> None:
    """The relative's template goes, as these models have none."""
    config = json.loads(path.read_text("utf-8")) | {"chat_template": None}
    added = {str(token): {"content": text} for token, text in markers.items()}
    path.write_text(json.dumps(config | {"added_tokens_decoder": config.get("added_tokens_decoder", {}) | added}))
    path.with_name("chat_template.jinja").unlink(missing_ok=True)


def faults(model: Path, vocabularies: list[Path], folder: Path) -> Iterator[str | None]:
    """None for each check that passes."""
    for source in (model, *vocabularies):
        for path in filter(Path.is_file, source.glob("*")):
            shutil.copyfile(path, folder / path.name)
    if not vocabularies:  # only the text is compared, so any will do
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
    if markers := NEW_MARKERS.get(model.name):
        add_markers(folder / "tokenizer_config.json", markers)
    if (folder / "config.transcribed.json").exists():
        (folder / "config.transcribed.json").rename(folder / "config.json")
    tokenizer = load_tokenizer(folder)
    tokenizer.named = {"bos_token": "<s>", "eos_token": "</s>"} | tokenizer.named
    chat = Chat(folder, tokenizer)
    own_cases = kimi_cases if model.name.startswith("kimi-k3") else encoder_cases
    for case, request, pieces in [*own_cases(model), *template_cases(folder, tokenizer.named)]:
        prompt, expected = chat.prepare(request), "".join(pieces)
        ids = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
        same = prompt.text == expected and prompt.token_ids == ids
        yield None if same else f"{case}:\n  got      {prompt.text!r}\n  expected {expected!r}"
    if not vocabularies:
        return
    yield "\n".join(history_faults(chat, tokenizer)) or None
    bos = tokenizer.named["bos_token"]
    adds = json.loads((folder / "tokenizer_config.json").read_text("utf-8")).get("add_bos_token", False)
    counts = [tokenizer.encode(text).count(tokenizer.added.get(bos, -1)) for text in ("a", bos + "a")]
    yield None if counts[0] == adds and counts[1] <= 1 else f"raw prompts have {counts} BOS tokens"
    compiler, rng = GrammarCompiler(tokenizer, tokenizer.size, stop_ids(folder, tokenizer)), random.Random(model.name)
    for _ in range(RANDOM_REPLIES):
        try:
            yield check_random_calls(chat, compiler, tokenizer, rng)
        except AssertionError as error:
            yield f"a valid call is refused or changed: {error}"


def main(models: Path, vocabularies: Path) -> int:
    results = []
    names = {path.name for path in [*models.iterdir(), *vocabularies.iterdir()] if path.is_dir()} - {"deepseek-v4"}
    for name in sorted(names | STAND_INS.keys()):
        own = [vocabularies / each for each in VOCABULARIES.get(name, [name]) if (vocabularies / each).is_dir()]
        if name in STAND_INS:
            own = [vocabularies / STAND_INS[name], models / name]
        with tempfile.TemporaryDirectory() as folder:
            for fault in faults(models / name, own, Path(folder)):
                results.append(fault is None)
                if fault:
                    print(f"{name}: {fault}")
    print(f"{sum(results)} of {len(results)} checks of prompts and calls pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
