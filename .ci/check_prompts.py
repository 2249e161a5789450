"""Compares our prompts with those of DeepSeek's V3.2 and V4 encoders, and with transformers on published templates.

Usage: python .ci/check_prompts.py MODELS, where MODELS has a folder of published files for each model.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from latentserve.text.chat.prompt import Chat, ChatRequest
from latentserve.text.chat.template import read_templates
from latentserve.text.tokenizer.vocabulary import load_tokenizer

Case = tuple[str, ChatRequest, str]  # its name, the request and the expected prompt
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
                yield "template", ChatRequest(messages, chat_template_kwargs=variables, **options), expected


def encoder_cases(model: Path) -> Iterator[Case]:
    for path in sorted(model.glob("prompt_examples*.json"))[:1]:  # a corrected file goes first
        for example in json.loads(path.read_text("utf-8")):
            options = {
                "add_generation_prompt": example["messages"][-1]["role"] != "assistant",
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
        data["add_generation_prompt"] = data["messages"][-1]["role"] != "assistant"
        yield path.stem, ChatRequest(**data, chat_template_kwargs={"thinking_mode": mode}), expected


def main(models: Path) -> int:
    results = []
    for model in sorted(path for path in models.iterdir() if path.is_dir()):
        with tempfile.TemporaryDirectory() as name:
            folder = shutil.copytree(model, Path(name) / "model", copy_function=shutil.copyfile)
            folder.chmod(0o700)
            # Only the text is compared, so any vocabulary will do.
            tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
            tokenizer = load_tokenizer(folder)
            tokenizer.named = {"bos_token": "<s>", "eos_token": "</s>"} | tokenizer.named
            chat = Chat(folder, tokenizer)
        for case, request, expected in [*encoder_cases(model), *template_cases(model, tokenizer.named)]:
            text = chat.prepare(request).text
            results.append(text == expected)
            if text != expected:
                print(f"{model.name} {case}:\n  got      {text!r}\n  expected {expected!r}")
    print(f"{sum(results)} of {len(results)} prompts match")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
