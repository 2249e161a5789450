"""What vLLM's command line has beyond argparse: underscores, dotted keys, and a file of flags."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from latentserve.checkpoint.files import read_text
from latentserve.cli.flags import any_value
from latentserve.errors import ConfigError

Key = tuple[list[str], Any]  # a flag with the keys below it, and the value that goes there


def parse_command(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """The command line overrides the file of `--config`, and a dotted key overrides that key alone."""
    plain, keys = _split_keys(arguments)
    finder = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", action="append", default=[])
    if len(paths := finder.parse_known_args(plain)[0].config) > 1:
        raise ConfigError("--config is given more than once. Join the files.")
    if paths:
        typed = {_action(parser, argument.partition("=")[0]) for argument in plain} - {None}
        from_file, file_keys = _split_keys(list(_read_config(paths[0], parser, typed)))
        # The flag between them ends a list at the end of the file, which would otherwise take in the model.
        plain, keys = [*from_file, f"--config={paths[0]}", *plain], file_keys + keys
    args = parser.parse_args(plain)
    for (flag, *path), value in keys:
        if (action := _action(parser, flag)) is None or action.metavar != "JSON":
            parser.error(f"{flag} is not a flag that holds JSON, so it has no key {'.'.join(path)}")
        setattr(args, action.dest, _with_key(getattr(args, action.dest, None), path, value, flag))
    return args


def _action(parser: argparse.ArgumentParser, flag: str) -> argparse.Action | None:
    return parser._option_string_actions.get(flag)  # argparse has no public way


def _split_keys(arguments: Sequence[str]) -> tuple[list[str], list[Key]]:
    """Takes out `--flag.key VALUE` and `--flag.key+ A,B`, and writes --max_model_len as --max-model-len."""
    plain, keys, rest = [], [], iter(arguments)
    for argument in rest:
        name, equals, text = argument.partition("=")
        flag, *path = name.removesuffix("+").split(".")
        if not (flag.startswith("-") and flag.lstrip("-")[:1].isalpha()) or " " in name:
            plain.append(argument)
        elif not path:
            plain.append(name.replace("_", "-") + equals + text)
        elif (value := text if equals else next(rest, "--")).startswith("--"):
            raise ConfigError(f"{name} needs a value.")
        else:
            path = [flag.replace("_", "-"), *(key.replace("-", "_") for key in path)]
            keys.append((path, value.split(",") if name.endswith("+") else any_value(value)))
    return plain, keys


def _with_key(holder: Any, path: list[str], value: Any, flag: str) -> Any:
    if not path:
        return value
    if not isinstance(holder := {} if holder is None else holder, dict):
        raise ConfigError(f"In {flag}, {holder!r:.80} is not a JSON object, so it cannot have the key {path[0]}.")
    return holder | {path[0]: _with_key(holder.get(path[0]), path[1:], value, flag)}


def _read_config(path: str, parser: argparse.ArgumentParser, typed: set[Any]) -> Iterator[str]:
    """The file's entries as arguments, without those that the command line has too."""
    source = read_text(Path(path).expanduser())
    try:
        entries = yaml.safe_load(source)
    except (yaml.YAMLError, ValueError) as error:  # the latter for a date that does not exist
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(entries, dict | None):
        raise ConfigError(f"{path} must map flags to their values, as in `max-model-len: 32768`.")
    for key, value in (entries or {}).items():
        name, dot, keys = str(key).removeprefix("--").partition(".")
        flag = "--" + name.replace("_", "-")
        if (action := _action(parser, flag)) is None or flag == "--config":
            raise ConfigError(f"{path} has the key {key}, which is not a flag of {parser.prog}. Correct or remove it.")
        if value is None or action in typed:
            continue
        if action.nargs == 0:
            if not isinstance(on := any_value(str(value)), bool):
                raise ConfigError(f"In {path}, {key} must be true or false, not {value!r:.80}.")
            opposite = flag.replace("no-", "", 1) if flag.startswith("--no-") else f"--no-{flag[2:]}"
            yield from [flag] if on else [opposite] if _action(parser, opposite) else []
        elif isinstance(value, list) and action.nargs in ("+", "*"):
            yield from [flag, *map(str, value)] if value else []
        else:
            text = json.dumps(value, default=str) if isinstance(value, dict | list | bool) else value
            yield f"{flag}{dot}{keys}={text}"
