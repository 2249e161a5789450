"""GEMMs with quantised weights on a GPU: the FP8 block matmul, and experts in each format.

    python -m benchmarks.quantised_kernels
    python -m benchmarks.quantised_kernels --experts NVFP4 FP4 --tokens 8      # only these rows, and the bandwidth

The rows "Triton" and "through cuBLAS" take an input that is already quantised, as DeepGEMM does. "As served" is the
engine's choice, with the activation quantisation.
"""

import argparse
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import torch

from benchmarks.timing import Case, report
from latentserve.checkpoint.formats import WHOLE, find_format
from latentserve.checkpoint.loader import Loader, Part
from latentserve.checkpoint.scheme import Rule, Scheme
from latentserve.ops.gemm.kernels import cublas_fp8, cublas_takes, linear, multiply, quantise_for_cublas
from latentserve.ops.gemm.tiles import OWN_FP8_TOKENS
from latentserve.ops.moe.reference import Experts, run_experts
from latentserve.ops.quant.kernels import quantise_input
from latentserve.ops.weight import Quantised

FORMATS = {
    "FP8": find_format("float8")("dynamic", (128, 128)),
    "INT8": find_format("int8")("dynamic", (1, WHOLE)),
    "INT4": find_format("int4")("plain", (1, 32)),
    "FP4": find_format("float4")("plain", (1, 32)),
    "FP4-A8": find_format("float4")("power_of_two", (1, 32)),  # with FP8 activations, as in DeepSeek V4
    "NVFP4": find_format("nvfp4")("plain", (1, 16)),
    "UINT4": find_format("uint4")("plain", (1, 32)),  # INT4 with zero points
    "UINT4-128": find_format("uint4")("plain", (1, 128)),
}
TOKENS = (1, 8, 64, 8192)
# format, model, experts, hidden, width, chosen
EXPERTS = [
    ("INT4", "Kimi K2.5", 384, 7168, 2048, 8),
    ("FP4", "V4-Flash", 256, 4096, 2048, 6),
    ("FP4-A8", "V4-Flash", 256, 4096, 2048, 6),
    ("NVFP4", "GLM-5.2", 256, 6144, 2048, 8),
    ("UINT4", "GLM-5.2", 256, 6144, 2048, 8),
    ("UINT4-128", "GLM-5.2", 256, 6144, 2048, 8),
    ("FP8", "V2-Lite", 64, 2048, 1408, 6),
    ("INT8", "V2-Lite", 64, 2048, 1408, 6),
]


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
        quantised, out = quantise_input(x, weights[0]), x.new_empty(tokens, rows)
        name, cost = f"FP8 {tokens} x {rows} x {columns}", (rows * columns, 2 * tokens * rows * columns)
        if tokens > OWN_FP8_TOKENS and cublas_takes(weights[0]):
            for_library = quantise_for_cublas(x, weights[0])
            yield Case(f"{name}, through cuBLAS", [partial(cublas_fp8, for_library, each) for each in weights], *cost)
        yield Case(f"{name}, Triton", [partial(multiply, quantised, weight, out) for weight in weights], *cost)
        yield Case(f"{name}, as served", [partial(linear, x, weight) for weight in weights], *cost)


def expert_cases(device: torch.device, formats: Collection[str], token_counts: Sequence[int]) -> Iterator[Case]:
    for format, model, number, hidden, width, chosen in (row for row in EXPERTS if row[0] in formats):
        experts = Experts(
            dummy(format, number * 2 * width, hidden, device), dummy(format, number * hidden, width, device)
        )
        size = sum(weight.nbytes for weight in experts[:2]) / number
        for tokens in token_counts:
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


def cases(device: torch.device, experts: Collection[str] = (), token_counts: Sequence[int] = TOKENS) -> Iterator[Case]:
    source = torch.randn(1 << 29, device=device)
    yield Case("the card's read bandwidth", [source.sum], source.nbytes, 0)
    if not experts:
        yield from matmul_cases(device)
    yield from expert_cases(device, experts or FORMATS, token_counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--experts", nargs="+", choices=FORMATS, default=(), help="time only these formats' experts")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS, help="of the experts' steps")
    arguments = parser.parse_args()
    report(cases(torch.device("cuda"), arguments.experts, arguments.tokens))
