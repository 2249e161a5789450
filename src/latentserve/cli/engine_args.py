"""vLLM's way to hold the options of `LLM` in one object, and to give a script their flags."""

import argparse
from dataclasses import field, fields, make_dataclass
from typing import TYPE_CHECKING, Any, Self

from latentserve.cli import flags
from latentserve.frontend.inputs import TextOptions
from latentserve.frontend.keywords import SERVER_KEYWORDS
from latentserve.frontend.vllm_options import TRANSLATED, UNHONOURED
from latentserve.options import EngineOptions

_DEFAULTS = {each.name: each.default for kind in (EngineOptions, TextOptions) for each in fields(kind)}
_DEFAULTS |= dict.fromkeys(name for name in (*TRANSLATED, *SERVER_KEYWORDS, *UNHONOURED) if "." not in name)

if TYPE_CHECKING:

    class _Fields:
        def __init__(self, model: str = ..., **options: Any) -> None: ...

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

else:
    _Fields = make_dataclass(
        "_Fields", [(name, Any, field(default=value, repr=name != "hf_token")) for name, value in _DEFAULTS.items()]
    )


class EngineArgs(_Fields):
    """A dataclass with a field for each keyword of `LLM`. They are checked when an engine is made from them."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser.add_argument("--model", help="a Hugging Face name or a folder")
        parser.add_argument("--served-model-name", nargs="+", help=argparse.SUPPRESS)
        parser.add_argument("--disable-log-stats", action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
        parser.add_argument("--enable-log-requests", action=argparse.BooleanOptionalAction, help="log each request")
        flags.add_option_flags(parser)
        flags.add_text_arguments(parser)
        parser.set_defaults(**_DEFAULTS)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{name: value for name, value in vars(args).items() if name in _DEFAULTS})


class AsyncEngineArgs(EngineArgs):
    """The same, under the name that vLLM's programs give to `AsyncLLM.from_engine_args`."""
