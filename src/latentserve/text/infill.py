"""Prompts that ask a model to fill in the middle of a text."""

from latentserve.errors import RequestError
from latentserve.text.tokenizer.vocabulary import Tokenizer

# Before the prefix, between it and the suffix, and after that.
_MARKERS = (
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
)


def infill_prompt(prefix: object, suffix: str, tokenizer: Tokenizer) -> str:
    if not isinstance(prefix, str):
        raise RequestError("suffix needs a prompt that is text, not token ids.", "suffix")
    for begin, hole, end in _MARKERS:
        if {begin, hole, end} <= tokenizer.added.keys():
            return f"{begin}{prefix}{hole}{suffix}{end}"
    raise RequestError("This model has no fill-in-the-middle tokens, so it cannot take a suffix.", "suffix")
