"""Products with quantised weights on a GPU: the FP8 block matmul, and experts in each format.

    python -m benchmarks.quantised_kernels

DeepGEMM is timed beside the matmul if vLLM, whose wheel holds it, can be imported. It takes an input that is already
rounded, and so do the rows "Triton" and "through cuBLAS". "As served" is the engine's choice, with the rounding.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from triton.testing import do_bench_cudagraph

from latentserve.checkpoint.formats import WHOLE, find_format
from latentserve.checkpoint.loader import Loader, Part
from latentserve.checkpoint.scheme import Rule, Scheme
from latentserve.ops.experts import Experts, run_experts
from latentserve.ops.kernels.format_tiles import OWN_MATMUL_TOKENS
from latentserve.ops.kernels.library_fp8 import library_product, library_takes, round_for_library
from latentserve.ops.kernels.linear import linear, multiply
from latentserve.ops.kernels.rounding import round_input
from latentserve.ops.weight import Quantised

FORMATS = {
    "FP8": find_format("float8")("dynamic", (128, 128)),
    "INT8": find_format("int8")("dynamic", (1, WHOLE)),
    "INT4": find_format("int4")("plain", (1, 32)),
    "FP4": find_format("float4")("plain", (1, 32)),
}
# format, model, experts, hidden, width, chosen
EXPERTS = [
    ("INT4", "Kimi K2.5", 384, 7168, 2048, 8),
    ("FP4", "V4-Flash", 256, 4096, 2048, 6),
    ("FP8", "V2-Lite", 64, 2048, 1408, 6),
    ("INT8", "V2-Lite", 64, 2048, 1408, 6),
]


class Case(NamedTuple):
    name: str
    calls: list[Callable[[], object]]  # taken in turn, so that the weights do not stay in L2
    bytes: float
    flops: float


def dummy(format: str, rows: int, columns: int, device: torch.device) -> Quantised:
    loader = Loader(None, device, torch.bfloat16, Scheme((Rule(FORMATS[format], ()),)))
    weight = loader.matrix([Part("matrix", (rows, columns), range(rows), range(columns))])
    assert isinstance(weight, Quantised)
    if device.type != "meta":
        loader.fill(0)
    return weight


def matmul_cases(device: torch.device, rows: int = 7168, columns: int = 16384) -> Iterator[Case]:
    weights = [dummy("FP8", rows, columns, device) for _ in range(2)]
    for tokens in (16, 4096):
        x = torch.randn(tokens, columns, device=device).bfloat16()
        rounded, out = round_input(x, weights[0]), x.new_empty(tokens, rows)
        name, cost = f"FP8 {tokens} x {rows} x {columns}", (rows * columns, 2 * tokens * rows * columns)
        if tokens > OWN_MATMUL_TOKENS and library_takes(weights[0]):
            for_library = round_for_library(x, weights[0])
            yield Case(
                f"{name}, through cuBLAS", [partial(library_product, for_library, each) for each in weights], *cost
            )
        yield Case(f"{name}, Triton", [partial(multiply, rounded, weight, out) for weight in weights], *cost)
        yield Case(f"{name}, as served", [partial(linear, x, weight) for weight in weights], *cost)
        if find_spec("vllm") and device.type == "cuda":
            from vllm.third_party.deep_gemm import fp8_gemm_nt

            theirs = rounded.values, rounded.scales.T.contiguous().T
            calls = [partial(fp8_gemm_nt, theirs, (weight.values, weight.scales), out) for weight in weights]
            yield Case(f"{name}, DeepGEMM", calls, *cost)


def expert_cases(device: torch.device) -> Iterator[Case]:
    for format, model, number, hidden, width, chosen in EXPERTS:
        experts = Experts(
            dummy(format, number * 2 * width, hidden, device), dummy(format, number * hidden, width, device)
        )
        size = sum(weight.values.nbytes + weight.scales.nbytes for weight in experts[:2]) / number
        for tokens in (1, 8, 64, 8192):
            x = torch.randn(tokens, hidden, device=device).bfloat16()
            routes = [torch.rand(tokens, number, device="cpu").topk(chosen) for _ in range(8 if tokens <= 64 else 1)]
            touched = sum(route.indices.unique().numel() for route in routes) / len(routes)
            calls = [
                partial(run_experts.kernel, x, ids.int().to(device), shares.to(device), experts)
                for shares, ids in routes
            ]
            yield Case(
                f"{format} experts of {model}, {tokens} tokens",
                calls,
                touched * size,
                6 * tokens * chosen * hidden * width,
            )


def cases(device: torch.device) -> Iterator[Case]:
    source = torch.randn(1 << 29, device=device)
    yield Case("the card's read bandwidth", [source.sum], source.nbytes, 0)
    yield from matmul_cases(device)
    yield from expert_cases(device)


def measure(case: Case) -> None:
    turn = itertools.cycle(case.calls)
    case.calls[0]()
    torch.cuda.synchronize()
    seconds = do_bench_cudagraph(lambda: next(turn)(), rep=10, return_mode="median") / 1e3
    rates = f"{case.bytes / seconds / 1e9:6.0f} GB/s {case.flops / seconds / 1e12:6.0f} TFLOP/s"
    print(f"{case.name:44} {seconds * 1e6:9.1f} us {rates}", flush=True)


def main() -> None:
    print(torch.cuda.get_device_name())
    for case in cases(torch.device("cuda")):
        measure(case)


if __name__ == "__main__":
    main()
