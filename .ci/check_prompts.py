"""Compares the DeepSeek V3.2 and V4 prompts with those of DeepSeek's own encoder.

Usage: python .ci/check_prompts.py MODELS, where MODELS has a folder for each model with its config.json and
prompt_examples.json or maker_prompt_tests/.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tokenizers

from latentserve.text.chat import Chat, ChatRequest
from latentserve.text.tokenizer import load_tokenizer


def cases(model: Path) -> Iterator[tuple[str, ChatRequest, str]]:
    for path in model.glob("prompt_examples.json"):
        for example in json.loads(path.read_text("utf-8")):
            options = {
                "chat_template_kwargs": {"thinking_mode": example["thinking_mode"]},
                "reasoning_effort": example.get("reasoning_effort"),
            }
            first, *rest = example["messages"]
            yield example["name"], ChatRequest([first, *rest], **options), example["prompt"]
            if "tools" in first:
                request = ChatRequest([first | {"tools": None}, *rest], first["tools"], **options)
                yield example["name"] + ", tools in the request", request, example["prompt"]
    for path in sorted(model.glob("maker_prompt_tests/test_input_*.json")):
        data = json.loads(path.read_text("utf-8"))
        data = data if isinstance(data, dict) else {"messages": data}
        mode = "chat" if path.stem.endswith("_4") else "thinking"
        expected = path.with_name(path.stem.replace("input", "output") + ".txt").read_text("utf-8")
        yield path.stem, ChatRequest(**data, chat_template_kwargs={"thinking_mode": mode}), expected


def main(models: Path) -> int:
    results = []
    for model in sorted(models.glob("deepseek-v*/prompt_examples.json")):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            shutil.copy(model.with_name("config.json"), folder)
            # Only the text is compared, so any vocabulary will do.
            tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
            chat = Chat(folder, load_tokenizer(folder))
        for case, request, expected in cases(model.parent):
            text = chat.prepare(request).text
            results.append(text == expected)
            if text != expected:
                print(f"{model.parent.name} {case}:\n  got      {text!r}\n  expected {expected!r}")
    print(f"{sum(results)} of {len(results)} prompts match")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
