"""The flags that commands share. Those of the engine are derived from `EngineOptions`."""

import argparse
import json
import re
from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from latentserve.frontend.inputs import TextOptions
from latentserve.frontend.keywords import UNNEEDED, notice
from latentserve.options import DEFAULT_MODEL, EngineOptions

_SHORT = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "enable_expert_parallel": ["-ep"],
    "nnodes": ["-n"],
    "node_rank": ["-r"],
    "quantization": ["-q"],
}
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_UNNEEDED_SWITCHES = ("trust_", "enable_", "disable_")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def integer(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text):
        return round(float(found[1]) * _MULTIPLES[found[2]])
    return int(text)


def length(text: str) -> int | None:
    return None if text in ("auto", "-1") else integer(text)


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON ({error})") from None


def _how_to_parse(name: str, hint: Any) -> dict[str, Any]:
    kinds = [kind for kind in get_args(hint) if kind is not NoneType] if isinstance(hint, UnionType) else [hint]
    kind = get_origin(kinds[0]) or kinds[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind is int:
        return {"type": length if name == "max_model_len" else integer, "metavar": "N"}
    if kind in (str, float):
        return {"type": kind, "metavar": "X" if kind is float else "TEXT"}
    return {"type": json_value, "metavar": "JSON"}


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    """The model, and a flag for every other field of `EngineOptions`. Flags that are not given are not set."""
    model_help = f"a Hugging Face name or a folder (default: {DEFAULT_MODEL})"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
    parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    group, hints = parser.add_argument_group("engine"), get_type_hints(EngineOptions)
    for field in fields(EngineOptions):
        if field.name != "model":
            shown = "" if field.default is None or field.default is False else f" (default: {field.default})"
            group.add_argument(
                flag(field.name),
                *_SHORT.get(field.name, []),
                default=argparse.SUPPRESS,
                help=(field.metadata["help"] + shown).replace("%", "%%"),
                **_how_to_parse(field.name, hints[field.name]),
            )
    for name in UNNEEDED:
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if name.startswith(_UNNEEDED_SWITCHES) else {}
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **how)


def given(args: argparse.Namespace, options_type: Any) -> dict[str, Any]:
    """The fields of a dataclass that the command line set."""
    values = {field.name: getattr(args, field.name, None) for field in fields(options_type)}
    return {name: value for name, value in values.items() if value is not None}


def engine_options(args: argparse.Namespace, **defaults: Any) -> EngineOptions:
    """`defaults` stand in for those of `EngineOptions`. Flags override them."""
    for name in UNNEEDED:
        if name in args:
            notice(flag(name), name)
    by_flag = {"model": args.model_flag} if args.model_flag else {}
    return EngineOptions(**defaults | by_flag | given(args, EngineOptions))


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat format").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja template, or its file, instead of the model's")
    add("--tool-call-parser", metavar="NAME", help="the format of tool calls (default: the model's)")
    add("--reasoning-parser", metavar="NAME", help="the format of reasoning (default: the model's)")
    add("--generation-config", choices=["auto", "vllm"], help="vllm leaves out the model's own sampling defaults")


def text_options(args: argparse.Namespace) -> TextOptions:
    return TextOptions(**given(args, TextOptions))
