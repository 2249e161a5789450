"""`latentserve run-batch`."""

import argparse

from latentserve.cli import flags
from latentserve.cli.serve import add_service_arguments, server_settings
from latentserve.errors import ConfigError
from latentserve.server.batch.job import BatchSettings, run_batch
from latentserve.server.settings import ServerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("batch").add_argument
    add("-i", "--input-file", required=True, metavar="IN", help="the requests: a file, a URL to GET, or - for stdin")
    add("-o", "--output-file", required=True, metavar="OUT", help="a file to start or resume, a URL to PUT, or -")
    add("--output-tmp-dir", metavar="DIR", help="where the copy of a URL or a pipe is kept")
    add("--max-inflight", type=flags.integer, metavar="N", help="the most sequences given to the engine at once")
    add("--enable-metrics", action="store_true", help="serve Prometheus metrics during the run")
    add("--host", "--url", help=f"of the metrics (default: {ServerSettings.host})")
    add("--port", type=int, help=f"of the metrics (default: {ServerSettings.port})")
    add_service_arguments(parser)


def run(args: argparse.Namespace) -> None:
    options, text_options, server = flags.engine_options(args), flags.text_options(args), server_settings(args)
    batch = BatchSettings(**flags.given(args, BatchSettings))
    if batch.max_inflight is not None and batch.max_inflight < 1:
        raise ConfigError("--max-inflight must be at least 1.")
    if options.node_rank > 0:
        from latentserve.engine.workers.nodes import run_node  # torch, which the first node's process does without

        run_node(options)
    else:
        run_batch(options, text_options, batch, server)
