"""The scores by which blocks of entries become candidates."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.runtime.launch import cdiv, launch
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.sparse.candidates import Candidates

ENTRIES_AT_ONCE = 4096


@triton.jit(do_not_specialize_on_alignment=["visible"])
def _block_scores(
    scores: tl.tensor,
    score_stride: int,
    visible: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    KEPT: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    pdl_wait_and_launch()
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS
    count = tl.cdiv(tl.load(visible + token), SIZE)
    if (count <= KEPT) | (first >= count):
        return
    blocks = first + tl.arange(0, BLOCKS)
    older = blocks < count - 1
    found = tl.load(scores + token * score_stride + blocks[:, None] * SIZE + tl.arange(0, SIZE), older[:, None], 0.0)
    tl.store(out + token * out_stride + blocks, tl.where(older, tl.max(found, 1), float("inf")), blocks < count)


def block_scores(scores: Tensor, visible: Tensor, candidates: Candidates) -> Tensor:
    (tokens, entries), size = scores.shape, candidates.size
    out = scores.new_empty(tokens, cdiv(entries, 16 * size) * 16)  # kernels are compiled for one kind of stride
    launch(
        _block_scores,
        (tokens, cdiv(entries, ENTRIES_AT_ONCE)),
        *(scores, scores.stride(0), visible, out, out.stride(0), candidates.blocks, size, ENTRIES_AT_ONCE // size),
        pdl=True,
    )
    return out
