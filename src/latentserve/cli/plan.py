"""`latentserve plan`."""

import argparse
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from latentserve.cli import flags
from latentserve.errors import ConfigError
from latentserve.parallel.layout import Layout, layouts_of

if TYPE_CHECKING:
    from latentserve.runner.startup.planner import Forecast

_MOST_GPUS = 1024
_HEADINGS = ("GiB of weights", "cache tokens", "cache tokens", "KiB sent", "layout")
_SCOPES = ("a rank", "a rank", "in all", "a token", "")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="how many GPUs, on all machines together")
    parser.add_argument(
        "--gpu-memory", type=float, required=True, metavar="GB", help="GiB on each, as PyTorch counts: 79.2 on an H100"
    )
    flags.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    options = flags.engine_options(args)
    if not 1 <= args.gpus <= _MOST_GPUS or not 0 < args.gpu_memory < math.inf:
        raise ConfigError(f"--gpus must be from 1 to {_MOST_GPUS}, and --gpu-memory above 0.")
    if options.ranks > 1 or options.enable_expert_parallel:
        raise ConfigError("plan tries every layout of --gpus by itself. Leave the parallel options out.")
    import torch

    from latentserve.models.source import ModelSource
    from latentserve.runner.startup.planner import forecast

    source = ModelSource(replace(options, load_format="dummy"))
    dtype = torch.bfloat16 if options.dtype in ("auto", "bfloat16") else torch.float32
    gpu_bytes = int(args.gpu_memory * 2**30)
    alone = forecast(source, Layout(), gpu_bytes, dtype)  # a fault of the config or the options is raised here
    forecasts: dict[Layout, Forecast] = {}
    refusals: dict[str, list[Layout]] = {}
    for layout in layouts_of(args.gpus):
        try:
            forecasts[layout] = forecast(source, layout, gpu_bytes, dtype)
        except ConfigError as error:
            refusals.setdefault(str(error), []).append(layout)

    print(
        f"{options.model}: {alone.weight_bytes / 2**30:.1f} GiB of weights, on {args.gpus} x {args.gpu_memory:g} GiB."
    )
    print("Calculated from the config.\n")
    ordered = sorted(forecasts, key=lambda layout: not forecasts[layout].cache_tokens)
    for *numbers, name in (_HEADINGS, _SCOPES, *(_row(layout, forecasts[layout]) for layout in ordered)):
        print(("".join(f"{number:>14}" for number in numbers) + f"   {name}").rstrip())
    if not any(each.cache_tokens for each in forecasts.values()):
        print("\nNo layout fits. Use more GPUs, a quantised model, or a higher --gpu-memory-utilization.")
    for reason, layouts in refusals.items():
        print(f"\n{reason} That rules out:", *layouts, sep="\n  ")


def _row(layout: Layout, forecast: "Forecast") -> tuple[str, ...]:
    tokens = forecast.cache_tokens
    cache = (f"{tokens:,}", f"{tokens * layout.data:,}") if tokens else ("does not fit", "")
    return f"{forecast.weight_bytes / 2**30:.2f}", *cache, f"{forecast.exchanged_bytes / 1024:,.0f}", str(layout)
