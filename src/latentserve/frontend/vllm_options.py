"""From vLLM's options to ours: each is passed on, translated, dropped with a notice, or refused with a remedy."""

import logging
import os
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

from latentserve.errors import ConfigError
from latentserve.options import EngineOptions

logger = logging.getLogger("latentserve")

Options = dict[str, Any]

# Honoured through other options. name: (type, help)
TRANSLATED: dict[str, tuple[type, str]] = {
    "hf_token": (str, "the Hugging Face token (default: $HF_TOKEN, or the one that `hf auth login` saved)"),
    "spec_method": (str, "sets speculative_config.method"),
    "spec_model": (str, "sets speculative_config.model"),
    "spec_tokens": (int, "sets speculative_config.num_speculative_tokens"),
    "data_parallel_size_local": (int, "replicas on each machine; sets nnodes"),
    "data_parallel_start_rank": (int, "this machine's first replica; sets node_rank"),
    "data_parallel_address": (str, "sets master_addr"),
    "data_parallel_rpc_port": (int, "sets master_port"),
}
_MOVED = {
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
    "data_parallel_address": "master_addr",
    "data_parallel_rpc_port": "master_port",
    "reasoning_config.reasoning_parser": "reasoning_parser",
    "structured_outputs_config.reasoning_parser": "reasoning_parser",
}
# Values that vLLM spells otherwise: (option, its value, ours)
_SYNONYMS = [
    ("max_model_len", -1, None),
    ("max_logprobs", -1, 2**31),
    ("quantization", "deepseek_v4_fp8", "fp8"),
    *(("load_format", reader, "auto") for reader in ("hf", "fastsafetensors", "instanttensor", "runai_streamer")),
]


@dataclass(frozen=True)
class Unhonoured:
    """A row of vllm_options.toml."""

    refused: bool
    reason: str
    kind: Literal["values", "switches", "lists"]
    neutral: tuple[Any, ...] = ()

    def accepts(self, value: Any) -> bool:
        return not self.refused or value in ("", [], {}, *self.neutral)


def _read_table() -> Iterator[tuple[str, Unhonoured]]:
    table = tomllib.loads(files("latentserve.frontend").joinpath("vllm_options.toml").read_text("utf-8"))
    for group in table["notice"]:
        for kind in ("values", "switches", "lists"):
            yield from ((name, Unhonoured(False, group["why"], kind)) for name in group.get(kind, ()))
    for group in table["refused"]:
        for name, neutral in group["neutral"].items():
            switch = bool(neutral) and isinstance(neutral[0], bool)
            yield name, Unhonoured(True, group["remedy"], "switches" if switch else "values", tuple(neutral))
        yield from ((name, Unhonoured(True, group["remedy"], "lists")) for name in group.get("lists", ()))


UNHONOURED = dict(_read_table())


def translate(given: Options, spell: Callable[[str], str] = str) -> Options:
    """Returns the options that latentserve has. `spell` gives a name as the user wrote it: a flag or a keyword."""
    options = {name: value for name, value in given.items() if value is not None}  # in vLLM, None is the default
    for name in ("nnodes", "node_rank", "master_addr", "master_port"):  # `EngineArgs` spells their defaults out
        if options.get(name) == getattr(EngineOptions, name):
            del options[name]
    for source, target in _MOVED.items():
        _move(options, source, target, spell)
    options |= {name: ours for name, theirs, ours in _SYNONYMS if options.get(name) == theirs}
    _drop_unhonoured(options, spell)
    _place_replicas(options, spell)
    # Workers' command lines show their options to every user of the machine. Their environment does not.
    if isinstance(token := options.pop("hf_token", True), str):
        os.environ["HF_TOKEN"] = token
    elif token is not True:
        raise ConfigError(f"{spell('hf_token')} must be a token. To send none, set HF_HUB_DISABLE_IMPLICIT_TOKEN=1.")
    return {name: value for name, value in options.items() if value is not None}


def _holder(options: Options, path: str, spell: Callable[[str], str]) -> tuple[Options, str]:
    """The dict that holds `name` or `name.key`, and the key in it. The caller's own dicts are never changed."""
    name, _, key = path.partition(".")
    if not key:
        return options, name
    if name not in options:
        return {}, key
    if not isinstance(options[name], dict):
        raise ConfigError(f"{spell(name)} must be a JSON object, not {options[name]!r:.80}.")
    options[name] = dict(options[name])
    return options[name], key


def _move(options: Options, source: str, target: str, spell: Callable[[str], str]) -> None:
    holder, key = _holder(options, source, spell)
    if (value := holder.pop(key, None)) in (None, ""):
        return
    if "." in target:
        options.setdefault(target.partition(".")[0], {})
    holder, key = _holder(options, target, spell)
    if holder.setdefault(key, value) != value:
        raise ConfigError(f"{spell(source)} is {value!r}, but {spell(target)} is {holder[key]!r}. Give only one.")


def _drop_unhonoured(options: Options, spell: Callable[[str], str]) -> None:
    refusals, notices = [], []
    replicas = options.get("data_parallel_size", 1)
    for path in sorted(UNHONOURED, key=lambda path: "." not in path):  # keys first, while their option is still there
        row, (holder, key) = UNHONOURED[path], _holder(options, path, spell)
        if (value := holder.pop(key, None)) is None:
            continue
        # With several replicas, rank 0 too expects a server for each.
        if not row.accepts(value) or (path == "data_parallel_rank" and replicas != 1):
            shown = f"={value}" if row.kind == "values" and row.neutral else ""
            refusals.append(f"{spell(path)}{shown} is not supported. {row.reason}.")
        elif not row.refused:
            notices.append(f"{spell(path)} has no effect: {row.reason}.")
    if refusals:
        raise ConfigError("\n".join(refusals))
    for notice in notices:
        logger.warning(notice)


def _place_replicas(options: Options, spell: Callable[[str], str]) -> None:
    """vLLM's way to spread replicas over machines, as `nnodes` and `node_rank`."""
    local, first = options.pop("data_parallel_size_local", None), options.pop("data_parallel_start_rank", None)
    if local is None and not first:
        return
    total, nodes = options.setdefault("data_parallel_size", local), options.get("nnodes")
    if local == 1 and not first and type(total) is type(nodes) is int and total < nodes:
        return  # each replica spans several machines, which only `node_rank` can tell apart
    sizes = f"{spell('data_parallel_size')} ({total})", f"{spell('data_parallel_size_local')} ({local})"
    if type(local) is not int or type(total) is not int or local < 1 or total % local:
        raise ConfigError(f"{sizes[1]} must divide {sizes[0]}: every machine runs the same number of replicas.")
    if first is not None and first not in range(0, total, local):
        name = spell("data_parallel_start_rank")
        raise ConfigError(f"{name} ({first}) must be a multiple of {sizes[1]}, and below {sizes[0]}.")
    derived = {"nnodes": total // local} | ({} if first is None else {"node_rank": first // local})
    for name, value in derived.items():
        if options.setdefault(name, value) != value:
            raise ConfigError(
                f"The data-parallel options need {spell(name)} {value}, not {options[name]}. Leave it out."
            )
