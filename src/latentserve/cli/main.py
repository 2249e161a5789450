"""The `latentserve` command."""

import argparse
import os
import select
import sys
from collections.abc import Sequence
from importlib import import_module

from latentserve.engine.interpreter import exit_on_sigterm, show_logs
from latentserve.errors import LatentserveError
from latentserve.version import __version__

# Each is a module of this package with `add_arguments(parser)` and `run(args)`. Only the chosen one is imported.
COMMANDS = {
    "serve": "serve a model over an OpenAI-compatible API",
    "run-batch": "answer a file of requests in OpenAI's batch format",
    "chat": "talk to a model in the terminal",
    "bench": "time the standard workloads against the device's limits",
    "plan": "show which layouts over several GPUs fit a model",
    "check": "test the kernels on this machine's GPUs against float32",
}


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The result holds only options that latentserve has. vLLM's others are translated, noted or refused here."""
    parser = argparse.ArgumentParser(prog="latentserve", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if arguments and arguments[0] == name:
            from latentserve.cli import flags, syntax
            from latentserve.frontend.vllm_options import translate

            module = import_module(f"latentserve.cli.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
            given = vars(syntax.parse_command(command, arguments[1:]))
            return argparse.Namespace(**dict.fromkeys(given) | translate(given, flags.flag))
    return parser.parse_args(arguments)  # prints the help, the version or an error


def main(arguments: Sequence[str] | None = None) -> None:
    show_logs()
    arguments = sys.argv[1:] if arguments is None else arguments
    if "serve" in arguments[:1]:
        exit_on_sigterm()  # before its imports
    try:
        args = parse(arguments)
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        if not _reader_has_gone():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        sys.exit(141)
    except LatentserveError as error:
        sys.exit(f"latentserve: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _reader_has_gone() -> bool:
    """As `head` does. Another pipe that breaks is an error."""
    output = select.poll()
    output.register(sys.stdout, select.POLLERR)
    return bool(output.poll(0))


if __name__ == "__main__":
    main()
