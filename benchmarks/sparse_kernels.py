"""Time the kernels of sparse attention at DeepSeek V3.2's shape: python -m benchmarks.sparse_kernels"""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks.timing import Case, report
from latentserve.ops.batch import Batch
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.sparse.reference import IndexQueries, Selection, index_scores, sparse_attention, top_k
from latentserve.protocol.step import Work
from latentserve.runner.inputs import StepInputs, unpack

HEADS, RANK, ROTARY, INDEX_HEADS, INDEX_WIDTH, KEPT, PAGE = 128, 512, 64, 64, 128, 2048, 64
COPIES = 8  # of a cache, over which decode calls take turns so that it does not stay in L2

Call = Callable[[], object]


def draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16).to(dtype)


def attention(tokens: int, context: int, decode: bool) -> Call:
    """Every token reads its own random rows, in no order."""
    q, caches = draw(tokens, HEADS, RANK + ROTARY), draw(COPIES if decode else 1, context, RANK + ROTARY)
    ranges = torch.stack([torch.arange(tokens) * KEPT, torch.full((tokens,), KEPT)], 1).int()
    selection = Selection(torch.rand(tokens, context).topk(KEPT).indices.int().flatten(), ranges)
    sources = itertools.cycle([(CacheRows(cache), selection)] for cache in caches)
    return lambda: sparse_attention.kernel(q[..., :RANK], q[..., RANK:], next(sources), 0.07, decode=decode)


def last_tokens(tokens: int, context: int) -> Batch:
    step = StepInputs([Work(0, context - tokens, [0] * tokens, False)])
    packed, pages = torch.tensor(step.pack(step.shape)), torch.randperm(context // PAGE).int()[None]
    return unpack(packed, step.shape, step.outline, pages[0], pages, PAGE)


def scoring(tokens: int, context: int) -> Call:
    batch, out, fp8 = last_tokens(tokens, context), torch.empty(tokens, context), torch.float8_e4m3fn
    queries = IndexQueries(draw(tokens, INDEX_HEADS, INDEX_WIDTH, dtype=fp8), torch.randn(tokens, INDEX_HEADS))
    keys = itertools.cycle(
        [CacheRows(draw(context, INDEX_WIDTH, dtype=fp8), torch.rand(context, 1)) for _ in range(COPIES)]
    )
    return lambda: index_scores.kernel(queries, next(keys), batch, slice(0, tokens), 1, KEPT, out)


def selecting(tokens: int, context: int) -> Call:
    batch, scores = last_tokens(tokens, context), torch.randn(tokens, context)
    out = Selection(batch.positions.new_empty(tokens * KEPT), batch.positions.new_empty(tokens, 2))
    return lambda: top_k.kernel(scores, batch, slice(0, tokens), 1, KEPT, out)


def cases() -> Iterator[Case]:
    rows = [("Sparse prefill", attention, 4096, 32768, False), ("Sparse decode", attention, 1, 32768, True)]
    for name, make in (("Index scores", scoring), ("Top-k", selecting)):
        rows += [(name, make, tokens, context) for tokens, context in ((1, 4096), (1, 131072), (512, 131072))]
    for name, make, tokens, context, *others in rows:
        with torch.device("cuda"):
            call = make(tokens, context, *others)
        yield Case(f"{name}, {tokens} tokens, context {context}", [call])


if __name__ == "__main__":
    report(cases())
