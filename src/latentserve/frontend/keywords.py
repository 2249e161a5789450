"""vLLM's options that latentserve has no use for, and the sorting of `LLM`'s keyword arguments."""

import difflib
import logging
from dataclasses import fields
from typing import Any

from latentserve.errors import ConfigError, RequestError
from latentserve.frontend.inputs import TextOptions
from latentserve.options import EngineOptions

logger = logging.getLogger("latentserve")

# Accepted with a notice, because no value of theirs would change an answer. name: why it is not needed
UNNEEDED = {
    "trust_remote_code": "no code from a checkpoint is ever run",
    "enable_auto_tool_choice": "tool calls are always on",
    "enable_chunked_prefill": "prefill is always chunked",
    "enable_prompt_tokens_details": "usage always counts cached tokens",
    "disable_log_requests": "prompts are never logged",
    "disable_custom_all_reduce": "the engine chooses its collectives",
    "distributed_executor_backend": "the engine starts its own processes",
    "compilation_config": "torch.compile is not used",
    "block_size": "the page size follows from the model",
    "swap_space": "preempted sequences are computed again, not swapped",
    "tokenizer_mode": "the tokenizer and the chat format follow from the model",
}
# Arguments of vLLM's `generate` and `chat`, which evaluation harnesses pass even when they do not use them.
_UNUSED_ARGUMENTS = dict.fromkeys(("lora_request", "tokenization_kwargs", "mm_processor_kwargs"))
_UNUSED_ARGUMENTS |= {"chat_template_content_format": "auto"}


def check_unused(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _UNUSED_ARGUMENTS or value != _UNUSED_ARGUMENTS[name]:
            raise RequestError(f"The argument {name} is not supported. Leave it out.", name)


def notice(shown_name: str, name: str) -> None:
    logger.warning("%s is not needed: %s.", shown_name, UNNEEDED[name])


def sort_keywords(keywords: dict[str, Any]) -> tuple[EngineOptions, TextOptions]:
    engine_names = [field.name for field in fields(EngineOptions)]
    text_names = [field.name for field in fields(TextOptions)]
    for name, value in keywords.items():
        if name == "tokenizer" and value in (None, keywords["model"]):
            continue
        if name in UNNEEDED:
            notice(name, name)
        elif name not in (*engine_names, *text_names, "disable_log_stats"):  # `LLM` logs no statistics
            close = difflib.get_close_matches(name, engine_names + text_names, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(engine_names + text_names)}."
            raise ConfigError(f"LLM has no option {name}. {hint}")
    # In vLLM, None asks for the default.
    given = {name: value for name, value in keywords.items() if value is not None}
    return (
        EngineOptions(**{name: given[name] for name in engine_names if name in given}),
        TextOptions(**{name: given[name] for name in text_names if name in given}),
    )
