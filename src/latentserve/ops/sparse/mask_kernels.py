"""From the cache rows that a token selected to a bit for each position."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.runtime.launch import launch
from latentserve.ops.sparse.reference import Selection


@triton.jit(do_not_specialize=["words"], do_not_specialize_on_alignment=["rows", "ranges", "mask"])
def _set_bits(
    rows: tl.tensor,
    ranges: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    words: int,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    first, count = tl.load(ranges + token * 2), tl.load(ranges + token * 2 + 1)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        row = tl.load(rows + first + index, index < count, other=0)
        position = tl.load(places + row // PAGE) * PAGE + row % PAGE
        tl.atomic_or(mask + token * words + position // 32, 1 << position % 32, index < count, sem="relaxed")


def set_bits(selection: Selection, places: Tensor, page_size: int, mask: Tensor) -> None:
    launch(_set_bits, (len(mask),), *selection, places, mask, mask.shape[1], page_size, 1024)
