"""Attention over selected rows on Hopper, for enough tokens to fill the GPU. Only a lone source may have eight bits."""

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from latentserve.ops.mla.decode_hopper import BY_HEAD, RANK, TILE, WARPS, attend_tiles, head_range, store_output
from latentserve.ops.runtime.launch import launch
from latentserve.ops.runtime.numerics import LOG2_E
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.sparse.reference import Source


@gluon.jit(do_not_specialize_on_alignment=["rows", "ranges", "other_rows", "other_ranges"])
def _sparse_attention_hopper(
    q: gl.tensor,
    q_token_stride: gl.tensor,
    q_head_stride: gl.tensor,
    q_rope: gl.tensor,
    rope_token_stride: gl.tensor,
    rope_head_stride: gl.tensor,
    values: gl.tensor,
    scales: gl.tensor,
    rows: gl.tensor,
    ranges: gl.tensor,
    other_values: gl.tensor,
    other_rows: gl.tensor,
    other_ranges: gl.tensor,
    scale: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    HEADS: gl.constexpr,
    ROPE_DIM: gl.constexpr,
) -> None:
    pdl_wait_and_launch()
    program = gl.program_id(0).to(gl.int64)
    token, first_head = program // (HEADS // TILE), program % (HEADS // TILE) * TILE
    first = values, rows + gl.load(ranges + token * 2), gl.load(ranges + token * 2 + 1)
    if other_values is None:
        second = first[0], first[1], first[2] * 0
    else:
        second = other_values, other_rows + gl.load(other_ranges + token * 2), gl.load(other_ranges + token * 2 + 1)
    queries = q + token * q_token_stride + first_head * q_head_stride, q_head_stride
    rope = queries
    if ROPE_DIM:
        rope = (
            q_rope + token * rope_token_stride + first_head * rope_head_stride,
            rope_head_stride,
        )
    acc, row_max, total = attend_tiles(queries, rope, first, second, scales, scale, ROPE_DIM, False)
    if sinks is not None:
        total += gl.exp2(gl.load(sinks + first_head + head_range(BY_HEAD)) * LOG2_E - row_max)
    store_output(out + (token * HEADS + first_head) * RANK, acc, total)


def attend(
    q: Tensor, q_rope: Tensor | None, sources: Sequence[Source], scale: float, sinks: Tensor | None, out: Tensor
) -> None:
    """`scale` gives logits to the base 2."""
    tokens, heads, _ = q.shape
    lists: list[Tensor | None] = [each for cache, selection in sources for each in (cache.values, *selection)]
    lists.insert(1, sources[0][0].scales)
    rope = (None, 0, 0) if q_rope is None else (q_rope, *q_rope.stride()[:2])
    launch(
        _sparse_attention_hopper,
        (tokens * heads // TILE.value,),
        *(q, *q.stride()[:2], *rope, *lists, *[None] * (7 - len(lists)), scale, sinks, out),
        *(heads, 0 if q_rope is None else TILE.value),
        pdl=True,
        num_warps=WARPS,
    )
