"""Time the MLA and MoE kernels.

python -m benchmarks.latent_kernels
"""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.timing import Case, rand, report
from latentserve.ops.batch import Batch, Span
from latentserve.ops.gemm.tiles import pick
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.mla import prefill_hopper, tiles
from latentserve.ops.mla.passes import plan_passes
from latentserve.ops.mla.reference import mla_decode
from latentserve.ops.moe.reference import Experts, run_experts
from latentserve.ops.weight import Weight

PAGE = 64


def decode(heads: int, sequences: int, context: int) -> Case:
    """The split-KV plan is made once a step, for all layers, and is not timed."""
    slots = torch.arange(sequences, dtype=torch.int32, device="cuda")
    table = torch.randperm(sequences * context // PAGE, dtype=torch.int32, device="cuda").view(sequences, -1)
    positions = torch.full_like(slots, context - 1)
    batch = Batch(slots, positions, slots, slots.long(), slots, table, PAGE, sequences, sequences, [], context)
    q = rand(sequences, heads, 512), rand(sequences, heads, 64)
    caches = [CacheRows(rand(sequences * context, 576)) for _ in range(4)]
    calls = [partial(mla_decode.kernel, *q, cache, batch, 0.07) for cache in caches]
    name = f"MLA decode, {heads} heads, batch {sequences}, {context} cached"
    return Case(name, calls, caches[0].values.nbytes, 2 * sequences * heads * context * (576 + 512))


def prefill(heads: int, sequences: int, length: int, nope: int = 128, value: int = 128) -> Case:
    """On keys and values that are already expanded."""
    tokens, tile = sequences * length, pick(tiles.PREFILL_HOPPER, value)
    spans = [Span(slot, 0, length, slot * length) for slot in range(sequences)]
    ((_, blocks),) = plan_passes(spans, tokens, tile.queries, 0, torch.device("cuda")).passes
    inputs = rand(tokens, heads, nope + 64), rand(tokens, heads * (nope + value)), rand(tokens, 576)
    outputs = rand(tokens, heads, value), rand(tokens, heads).float()
    call = partial(prefill_hopper.attend_pass, *inputs, 0.1, *outputs, None, blocks, tile)
    flops = sequences * heads * length**2 * (nope + 64 + value)
    return Case(f"MLA prefill, {heads} heads, {sequences} x {length}", [call], 0, flops)


def experts(tokens: int, number: int = 64, hidden: int = 2048, width: int = 1408, chosen: int = 6) -> Case:
    shapes = (number * 2 * width, hidden), (number * hidden, width)
    stack, x = Experts(*(Weight(rand(*shape) * 0.02, *shape) for shape in shapes)), rand(tokens, hidden)
    routes = [torch.rand(tokens, number, device="cuda").topk(chosen) for _ in range(8)]
    touched, size = sum(len(route.indices.unique()) for route in routes) / len(routes), 3 * hidden * width
    calls = [partial(run_experts.kernel, x, route.indices.int(), route.values, stack) for route in routes]
    return Case(f"Experts, {tokens} tokens", calls, touched * size * 2, 2 * tokens * chosen * size)


def cases() -> Iterator[Case]:
    yield from itertools.starmap(decode, [(16, 1, 32768), (16, 64, 1024), (16, 128, 4096), (128, 128, 4096)])
    yield from itertools.starmap(prefill, [(16, 8, 1024), (16, 1, 16384)])
    yield from map(experts, (1, 8, 64, 256, 8192))


if __name__ == "__main__":
    report(cases())
