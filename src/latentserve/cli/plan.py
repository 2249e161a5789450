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
_BUS_HEADINGS = ("GiB on host", "tokens/s", "tokens/s", "layout")
_BUS_SCOPES = ("a rank", "one sequence", "long prompt", "")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, required=True, metavar="N", help="how many GPUs, on all machines together")
    parser.add_argument(
        "--gpu-memory", type=float, required=True, metavar="GB", help="GiB on each, as PyTorch counts: 79.2 on an H100"
    )
    parser.add_argument(
        "--bus-speed",
        type=float,
        default=25,
        metavar="GB/S",
        help="from host memory to each GPU: about 25 for PCIe 4.0 x16, which is the default, and 50 for PCIe 5.0",
    )
    flags.add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    options = flags.engine_options(args)
    if not 1 <= args.gpus <= _MOST_GPUS or not 0 < args.gpu_memory < math.inf:
        raise ConfigError(f"--gpus must be from 1 to {_MOST_GPUS}, and --gpu-memory above 0.")
    if not 0 < args.bus_speed < math.inf:
        raise ConfigError("--bus-speed must be above 0.")
    if options.ranks > 1 or options.enable_expert_parallel:
        raise ConfigError("plan tries every layout of --gpus by itself. Leave the parallel options out.")
    import torch

    from latentserve.models.assembly import META, assemble
    from latentserve.models.source import ModelSource
    from latentserve.parallel.place import ALONE
    from latentserve.runner.startup.memory import GPU_TOKEN_BUDGET
    from latentserve.runner.startup.planner import forecast
    from latentserve.runner.startup.start import choose_length

    source = ModelSource(replace(options, load_format="dummy"))
    dtype = torch.bfloat16 if options.dtype in ("auto", "bfloat16") else torch.float32
    gpu_bytes = int(args.gpu_memory * 2**30)
    # A fault of the config or the options is raised here.
    whole = assemble(source, META, dtype, ALONE)
    weight_bytes, table_bytes = whole.weight_bytes, sum(table.nbytes for table in whole.builder.loader.tables)
    choose_length(options, source.architecture.sizes.max_length)
    forecasts: dict[Layout, Forecast] = {}
    refusals: dict[str, list[Layout]] = {}
    for layout in layouts_of(args.gpus):
        try:
            forecasts[layout] = forecast(source, layout, gpu_bytes, dtype)
        except ConfigError as error:
            refusals.setdefault(str(error), []).append(layout)

    print(f"{options.model}: {weight_bytes / 2**30:.1f} GiB of weights, on {args.gpus} x {args.gpu_memory:g} GiB.")
    if table_bytes:
        print(
            f"Its n-gram tables take {table_bytes / 2**30:.1f} GiB of host memory more. In every layout, the ranks of "
            "a machine share one copy."
        )
    print("Calculated from the config.\n")
    ordered = sorted(forecasts, key=lambda layout: not forecasts[layout].cache_tokens)
    _print_table(_HEADINGS, _SCOPES, *(_row(layout, forecasts[layout]) for layout in ordered))
    if offloading := [layout for layout in ordered if forecasts[layout].cache_tokens and forecasts[layout].host_bytes]:
        bus, budget = args.bus_speed * 1e9, options.max_num_batched_tokens or GPU_TOKEN_BUDGET
        print(f"\nWith experts in host memory, a bus of {args.bus_speed:g} GB/s allows at most, under even routing:\n")
        _print_table(_BUS_HEADINGS, _BUS_SCOPES, *(_bus_row(each, forecasts[each], bus, budget) for each in offloading))
    if not any(each.cache_tokens for each in forecasts.values()):
        print("\nNo layout fits. Use more GPUs, a quantised model, or a higher --gpu-memory-utilization.")
        if remedies := {layout: gb for layout, each in forecasts.items() if (gb := each.fitting_offload)}:
            best = min(remedies, key=remedies.__getitem__)
            beside = f" {best}" if args.gpus > 1 else ""
            print(f"Or keep some experts in host memory: it fits with --cpu-offload-gb {remedies[best]:g}{beside}")
    for reason, layouts in refusals.items():
        print(f"\n{reason} That rules out:", *layouts, sep="\n  ")


def _print_table(*rows: tuple[str, ...]) -> None:
    for *numbers, name in rows:
        print(("".join(f"{number:>14}" for number in numbers) + f"   {name}").rstrip())


def _bus_row(layout: Layout, forecast: "Forecast", bus: float, token_budget: int) -> tuple[str, ...]:
    """A step with a long prompt brings all of a rank's host memory over once."""
    decode, prompt = bus / forecast.missed_bytes, token_budget * bus / forecast.host_bytes
    return f"{forecast.host_bytes / 2**30:.2f}", f"{decode:,.1f}", f"{prompt:,.0f}", str(layout)


def _row(layout: Layout, forecast: "Forecast") -> tuple[str, ...]:
    tokens = forecast.cache_tokens
    cache = (f"{tokens:,}", f"{tokens * layout.data:,}") if tokens else ("does not fit", "")
    return f"{forecast.weight_bytes / 2**30:.2f}", *cache, f"{forecast.exchanged_bytes / 1024:,.0f}", str(layout)
