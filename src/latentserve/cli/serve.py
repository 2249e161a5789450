"""`latentserve serve`."""

import argparse
import math
import os
from functools import partial
from typing import Any

from latentserve.cli import flags
from latentserve.errors import ConfigError
from latentserve.server.run import serve
from latentserve.server.settings import ServerSettings


def seconds(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise ValueError(text)
    return value


def strings(text: str) -> list[str]:
    if not isinstance(values := flags.json_value(text), list) or not all(isinstance(each, str) for each in values):
        raise argparse.ArgumentTypeError(f'{text!r} must be a JSON list of strings, such as ["*"]')
    return values


def path_prefix(text: str) -> str:
    return f"/{text.strip('/')}".rstrip("/")


def _add_setting(group: Any, name: str, help: str, **how: Any) -> None:
    default = getattr(ServerSettings(), name)
    shown = f" (default: {default})" if default and not isinstance(default, list) else ""
    group.add_argument(flags.flag(name), help=help + shown, default=None, **how)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = partial(_add_setting, group := parser.add_argument_group("server"))
    add("host", "the address to listen on")
    add("port", "0 takes any free port", type=int)
    add("uds", "listen on this Unix socket instead", metavar="FILE")
    add("root_path", "the prefix under which a proxy serves the routes", type=path_prefix, metavar="PATH")
    add("api_key", "keys that clients must send (default: $VLLM_API_KEY)", nargs="+", action="extend", metavar="KEY")
    for kind in ("origins", "methods", "headers"):
        add(f"allowed_{kind}", f'the {kind} of calls from web pages (default: ["*"])', type=strings, metavar="JSON")
    add("allow_credentials", "let web pages send cookies", action=argparse.BooleanOptionalAction)
    add("ssl_keyfile", "serve HTTPS with this private key", metavar="FILE")
    add("ssl_certfile", "serve HTTPS with this certificate", metavar="FILE")
    add("ssl_ca_certs", "the authorities that sign clients' certificates", metavar="FILE")
    add("ssl_cert_reqs", "a client's certificate is 0 not asked for, 1 optional, 2 needed", type=int, choices=range(3))
    add("max_num_queued_reqs", "sequences held beyond those that run, before a 429", type=flags.integer, metavar="N")
    add("shutdown_timeout", "how long running requests may go on after SIGTERM", type=seconds, metavar="SECONDS")
    add("disable_uvicorn_access_log", "log no line for each request", action=argparse.BooleanOptionalAction)
    add("disable_access_log_for_endpoints", "paths that are logged only when they fail", metavar="PATH,PATH")
    add("uvicorn_log_level", "of the HTTP layer", choices=["debug", "info", "warning", "error", "critical"])
    group.add_argument("--headless", action="store_true", help="implied by a --node-rank above 0, which serves no HTTP")
    add_service_arguments(parser)


def add_service_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that have nothing to do with HTTP, which `run-batch` takes too."""
    add = partial(_add_setting, parser.add_argument_group("requests"))
    add("served_model_name", "the names that clients use (default: MODEL)", nargs="+", metavar="NAME")
    add("max_reply_logprobs", "log-probabilities that one reply may hold", type=flags.integer, metavar="N")
    add("engine_timeout", "how long a step may take before the engine counts as hung", type=seconds, metavar="SECONDS")
    add("enable_log_requests", "log each request's parameters and end", action=argparse.BooleanOptionalAction)
    add("enable_log_outputs", "with --enable-log-requests, log the output too", action=argparse.BooleanOptionalAction)
    add("max_log_len", "the most characters of a logged output", type=flags.integer, metavar="N")
    add("disable_log_stats", "log no throughput", action=argparse.BooleanOptionalAction)
    flags.add_text_arguments(parser)
    flags.add_engine_arguments(parser)


def server_settings(args: argparse.Namespace) -> ServerSettings:
    values = flags.given(args, ServerSettings)
    # A deployment that kept its key in the environment must not come up open.
    if key := os.environ.get("VLLM_API_KEY"):
        values.setdefault("api_key", [key])
    settings = ServerSettings(**values)
    if "" in settings.api_key:
        raise ConfigError("--api-key is empty. Give a key, or leave the flag out to serve without one.")
    if settings.enable_log_outputs and not settings.enable_log_requests:
        raise ConfigError("--enable-log-outputs needs --enable-log-requests.")
    if (settings.max_log_len or 0) < 0:
        raise ConfigError("--max-log-len must be at least 0.")
    for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"):
        if getattr(settings, name) and not settings.ssl_certfile:
            raise ConfigError(f"{flags.flag(name)} needs --ssl-certfile.")
    if settings.engine_timeout < 1 or settings.max_num_queued_reqs < 0:
        raise ConfigError("--engine-timeout must be at least 1, and --max-num-queued-reqs at least 0.")
    return settings


def run(args: argparse.Namespace) -> None:
    options, text_options, settings = flags.engine_options(args), flags.text_options(args), server_settings(args)
    if options.node_rank > 0:
        from latentserve.engine.workers.nodes import run_node  # torch, which the HTTP process does without

        run_node(options)
    elif args.headless:
        raise ConfigError("The first node serves HTTP. Give --headless only with a --node-rank above 0.")
    else:
        serve(options, text_options, settings)
