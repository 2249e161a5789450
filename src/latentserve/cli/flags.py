"""The flags that commands share. Those of the engine are derived from `EngineOptions`."""

import argparse
import json
import re
from contextlib import suppress
from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from latentserve.frontend.inputs import TextOptions
from latentserve.frontend.vllm_options import TRANSLATED, UNHONOURED
from latentserve.options import DEFAULT_MODEL, EngineOptions

_SHORT = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "enable_expert_parallel": ["-ep"],
    "nnodes": ["-n"],
    "node_rank": ["-r"],
    "quantization": ["-q"],
    "speculative_config": ["-sc"],
    "gpu_memory_utilization": ["--device-memory-utilization"],
    "compilation_config": ["-cc"],
    "attention_config": ["-ac"],
    "diffusion_config": ["-dc"],
    "optimization_level": ["-O"],
    "api_server_count": ["-asc"],
    "decode_context_parallel_size": ["-dcp"],
    "prefill_context_parallel_size": ["-pcp"],
    "data_parallel_rank": ["-dpn"],
    "data_parallel_start_rank": ["-dpr"],
    "data_parallel_size_local": ["-dpl"],
    "data_parallel_address": ["-dpa"],
    "data_parallel_rpc_port": ["-dpp"],
    "data_parallel_backend": ["-dpb"],
    "data_parallel_hybrid_lb": ["-dph"],
    "data_parallel_external_lb": ["-dpe"],
    "data_parallel_multi_port_external_lb": ["-dpm"],
}


def flag(name: str) -> str:
    option, dot, keys = name.partition(".")
    return "--" + option.replace("_", "-") + dot + keys


def integer(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgGtT])", text):
        base = 1000 if found[2].islower() else 1024
        return round(float(found[1]) * base ** (1 + "kmgt".index(found[2].lower())))
    return int(text)


def length(text: str) -> int | None:
    return None if text in ("auto", "-1") else integer(text)


def number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON ({error})") from None


def any_value(text: str) -> Any:
    """For a flag or key of any type: JSON, Python's True, False or None, a number such as 32k, or else the text."""
    for read in (json.loads, integer):
        with suppress(ValueError):
            return read(text)
    return {"True": True, "False": False, "None": None}.get(text, text)


def _how_to_parse(name: str, hint: Any) -> dict[str, Any]:
    kinds = [kind for kind in get_args(hint) if kind is not NoneType] if isinstance(hint, UnionType) else [hint]
    kind = get_origin(kinds[0]) or kinds[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind is int:
        return {"type": length if name == "max_model_len" else integer, "metavar": "N"}
    if kinds == [float, str]:
        return {"type": number_or_word, "metavar": "X"}
    if kind in (str, float):
        return {"type": kind, "metavar": "X" if kind is float else "TEXT"}
    return {"type": json_value, "metavar": "JSON"}


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    """The model, a file of flags, and the flags of `add_option_flags`."""
    parser.usage = "%(prog)s [MODEL] [options]"  # or a hundred flags would bury each error
    parser.epilog = "vLLM's other flags are accepted with a notice, or refused with a remedy: see docs/from-vllm.md."
    model_help = f"a Hugging Face name or a folder (default: {DEFAULT_MODEL})"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
    parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags, which the command line overrides")
    add_option_flags(parser)


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    """A flag for each field of `EngineOptions` but the model, and vLLM's others. One that is not given is not set."""
    group, hints = parser.add_argument_group("engine"), get_type_hints(EngineOptions)

    def add(name: str, help: str, **how: Any) -> None:
        group.add_argument(flag(name), *_SHORT.get(name, []), default=argparse.SUPPRESS, help=help, **how)

    for field in fields(EngineOptions):
        if field.name != "model":
            shown = "" if field.default is None or field.default is False else f" (default: {field.default})"
            how = _how_to_parse(field.name, hints[field.name])
            add(field.name, (field.metadata["help"] + shown).replace("%", "%%"), **how)
    for name, (kind, help) in TRANSLATED.items():
        alone: dict[str, Any] = {"nargs": "?", "const": True} if name == "hf_token" else {}  # for the saved token
        add(name, help, **_how_to_parse(name, kind), **alone)
    kinds: dict[str, dict[str, Any]] = {
        "values": {"type": any_value, "metavar": "JSON"},
        "switches": {"action": argparse.BooleanOptionalAction},
        "lists": {"nargs": "+"},
    }
    for name, row in UNHONOURED.items():
        if "." not in name:
            add(name, argparse.SUPPRESS, **kinds[row.kind])


def given(args: argparse.Namespace, options_type: Any) -> dict[str, Any]:
    """The fields of a dataclass that the command line set."""
    values = {field.name: getattr(args, field.name, None) for field in fields(options_type)}
    return {name: value for name, value in values.items() if value is not None}


def engine_options(args: argparse.Namespace, **defaults: Any) -> EngineOptions:
    """`defaults` stand in for those of `EngineOptions`. Flags override them."""
    by_flag = {"model": args.model_flag} if args.model_flag else {}
    return EngineOptions(**defaults | by_flag | given(args, EngineOptions))


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat format").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template, or its file, instead of the model's")
    add(
        "--chat-template-content-format",
        choices=["auto", "string", "openai"],
        help="string joins a message's text parts with newlines (default: as the template would)",
    )
    add("--tool-call-parser", metavar="NAME", help="the format of tool calls (default: the model's)")
    add("--reasoning-parser", metavar="NAME", help="the format of reasoning (default: the model's)")
    add("--generation-config", choices=["auto", "vllm"], help="vllm leaves out the model's own sampling defaults")
    add("--override-generation-config", type=json_value, metavar="JSON", help="sampling defaults over the model's own")
    add("--default-chat-template-kwargs", type=json_value, metavar="JSON", help="for requests that do not set them")


def text_options(args: argparse.Namespace) -> TextOptions:
    return TextOptions(**given(args, TextOptions))
