"""The keyword arguments of `LLM` and `AsyncLLM`, and of their methods."""

import difflib
import os
from dataclasses import fields
from typing import Any

from latentserve.errors import ConfigError, RequestError
from latentserve.frontend.inputs import TextOptions
from latentserve.frontend.vllm_options import translate
from latentserve.options import EngineOptions

# vLLM counts these among the engine's options. Here only the server has a use for them.
SERVER_KEYWORDS = (
    "served_model_name",
    "disable_log_stats",
    "enable_log_requests",
    "max_num_queued_reqs",
    "shutdown_timeout",
)
# Arguments of vLLM's `generate` and `chat`, which evaluation harnesses pass even when they do not use them.
_UNUSED_ARGUMENTS = dict.fromkeys(("lora_request", "tokenization_kwargs", "mm_processor_kwargs"))
_UNUSED_ARGUMENTS |= {"chat_template_content_format": "auto", "trace_headers": None, "data_parallel_rank": None}


def check_unused(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if name not in _UNUSED_ARGUMENTS or value != _UNUSED_ARGUMENTS[name]:
            raise RequestError(f"The argument {name} is not supported. Leave it out.", name)


def sort_keywords(keywords: dict[str, Any]) -> tuple[EngineOptions, TextOptions]:
    engine_names = [field.name for field in fields(EngineOptions)]
    text_names = [field.name for field in fields(TextOptions)]
    given = translate({name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in keywords.items()})
    for name in given:
        if name not in (*engine_names, *text_names, *SERVER_KEYWORDS):
            close = difflib.get_close_matches(name, engine_names + text_names, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(engine_names + text_names)}."
            raise ConfigError(f"LLM has no option {name}. {hint}")
    return (
        EngineOptions(**{name: given[name] for name in engine_names if name in given}),
        TextOptions(**{name: given[name] for name in text_names if name in given}),
    )
