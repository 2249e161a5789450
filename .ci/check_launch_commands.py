"""Takes published `vllm serve` commands through every check that needs no download, and counts those that pass.

Usage: check_launch_commands.py COMMANDS.jsonl LEAST, where each line has a `model` and its `flags`.
"""

import io
import json
import logging
import sys
from contextlib import redirect_stderr
from pathlib import Path

from latentserve.cli import flags
from latentserve.cli.main import parse
from latentserve.cli.serve import server_settings
from latentserve.errors import ConfigError
from latentserve.parallel.layout import Layout
from latentserve.text.chat.prompt import REASONING_PARSERS
from latentserve.text.tools.formats import TOOL_FORMATS


def refusal(arguments: list[str]) -> str | None:
    try:
        with redirect_stderr(io.StringIO()) as usage:
            args = parse(["serve", *arguments])
        options, text = flags.engine_options(args), flags.text_options(args)
        Layout.of(options)
        server_settings(args)
    except ConfigError as error:
        return str(error)
    except SystemExit:
        return usage.getvalue().splitlines()[-1]
    if text.tool_call_parser not in (None, *TOOL_FORMATS) or text.reasoning_parser not in (None, *REASONING_PARSERS):
        return "A parser is unknown."
    return "Node 0 is headless." if args.headless and not options.node_rank else None


def main(path: str, least: str) -> None:
    logging.disable(logging.WARNING)
    commands = [json.loads(line) for line in Path(path).read_text().splitlines()]
    passed = 0
    for command in commands:
        if reason := refusal([command["model"], *command["flags"]]):
            print(f"{command['model']}: {reason}")
        else:
            passed += 1
    print(f"{passed} of {len(commands)} launch commands pass.")
    sys.exit(passed < int(least))


if __name__ == "__main__":
    main(*sys.argv[1:])
