"""Attention over depth in one launch: a program reads each item of its token once, with an online softmax."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.depth.reference import DepthQuery
from latentserve.ops.norm.reference import Norm
from latentserve.ops.runtime.launch import dense_rows, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch, prefetch


@triton.jit
def _absorb(
    item: tl.tensor,
    query: tl.tensor,
    eps: tl.tensor,
    best: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    HIDDEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The softmax's highest score, its denominator and its numerator, after one more item."""
    item = item.to(tl.float32)
    product, squares = tl.split(tl.sum(tl.join(item * query, item * item), 0))  # one pass across the warps for both
    score = product * tl.rsqrt(squares / HIDDEN + eps)
    highest = tl.maximum(best, score)
    kept, weight = tl.exp(best - highest), tl.exp(score - highest)
    return highest, mass * kept + weight, total * kept + item * weight


@triton.jit(do_not_specialize=["count"])
def _attend_over_depth(
    items: tl.tensor,
    count: int,
    projection: tl.tensor,
    score_weight: tl.tensor,
    score_eps: float,
    update: tl.tensor,
    update_stride: int,
    norm_weight: tl.tensor,
    eps: float,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    first = items + token * count * HIDDEN
    # The loop below has one item in flight, which alone would leave memory idle. A line holds 64 values.
    for start in range(0, count * HIDDEN, 4 * BLOCK):
        prefetch(first + tl.minimum(start + tl.arange(0, BLOCK // 16) * 64, count * HIDDEN - 1))
    query = tl.load(projection + columns, inside, 0.0).to(tl.float32)
    query *= tl.load(score_weight + columns, inside, 0.0).to(tl.float32)
    best, mass, total = tl.full([], -float("inf"), tl.float32), tl.zeros([], tl.float32), tl.zeros([BLOCK], tl.float32)

    # Only the last item is still being written, so the others are summed while the previous sublayer runs.
    ahead = tl.load(first + columns, inside & (count > 1), 0.0)
    for following in range(1, count):
        item = ahead
        ahead = tl.load(first + following * HIDDEN + columns, inside & (following < count - 1), 0.0)
        best, mass, total = _absorb(item, query, score_eps, best, mass, total, HIDDEN)
    if norm_weight is not None:
        gain = tl.load(norm_weight + columns, inside, 0.0)
    pdl_wait_and_launch()

    cells = first + (count - 1) * HIDDEN + columns
    last = tl.load(cells, inside, 0.0)
    if update is not None:
        added = tl.load(update + token * update_stride + columns, inside, 0.0)
        last = (last.to(tl.float32) + added.to(tl.float32)).to(items.dtype.element_ty)
    _, mass, total = _absorb(last, query, score_eps, best, mass, total, HIDDEN)
    if update is not None:
        tl.debug_barrier()  # a short row is held by several warps, and all must have read it
        tl.store(cells, last, inside)
    mean = total * (1 / mass)
    if norm_weight is not None:
        mean *= tl.rsqrt(tl.sum(mean * mean) / HIDDEN + eps) * gain.to(tl.float32)
    tl.store(out + token * HIDDEN + columns, mean, inside)


def attend_over_depth(
    items: Tensor, query: DepthQuery, *, update: Tensor | None = None, norm: Norm | None = None
) -> Tensor:
    tokens, hidden = len(items), len(query.projection)
    out, block = items.new_empty(tokens, hidden), max(power_of_two(hidden), 32)
    update = None if update is None else dense_rows(update)
    launch(
        _attend_over_depth,
        (tokens,),
        *(items, items.shape[1] // hidden, query.projection, *query.norm),
        *(update, 0 if update is None else update.stride(0)),
        *(norm or (None, 0.0)),
        *(out, hidden, block),
        num_warps=min(max(block // 512, 1), 16),
        pdl=update is not None,  # without an update the items are new, and may be read only when they are complete
    )
    return out
