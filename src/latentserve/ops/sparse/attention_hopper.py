"""Attention over selected rows on Hopper, for enough tokens to fill the GPU. Only a lone source may have eight bits."""

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from latentserve.ops.mla.decode_hopper import BY_HEAD, BY_ROW, RANK, TILE, WARPS, attend_tiles, head_range, store_output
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
    heads = first_head + head_range(BY_ROW)
    queries = q + token * q_token_stride + heads * q_head_stride
    rope = queries
    if ROPE_DIM:
        rope = q_rope + token * rope_token_stride + heads * rope_head_stride
    acc, row_max, total = attend_tiles(queries, rope, first, second, scales, scale, ROPE_DIM, False)
    if sinks is not None:
        total += gl.exp2(gl.load(sinks + first_head + head_range(BY_HEAD)) * LOG2_E - row_max)
    store_output(out + (token * HEADS + first_head) * RANK, acc, total)


@gluon.jit
def _joined(values: gl.tensor, rows: gl.tensor, ranges: gl.tensor, tokens: gl.tensor) -> gl.tuple:
    """A source with the rows from the first token's first to the last token's last."""
    begin = gl.load(ranges)
    return values, rows + begin, gl.load(ranges + 2 * tokens - 2) + gl.load(ranges + 2 * tokens - 1) - begin


@gluon.jit(do_not_specialize_on_alignment=["rows", "ranges", "other_rows", "other_ranges"])
def _shared_attention_hopper(
    q: gl.tensor,
    q_token_stride: gl.tensor,
    q_head_stride: gl.tensor,
    values: gl.tensor,
    rows: gl.tensor,
    ranges: gl.tensor,
    other_values: gl.tensor,
    other_rows: gl.tensor,
    other_ranges: gl.tensor,
    groups: gl.tensor,
    scale: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    """All heads of a group of neighbouring tokens, which read their rows once."""
    pdl_wait_and_launch()
    group = groups + 2 * (gl.num_programs(0) - 1 - gl.program_id(0))  # later tokens see more rows, so they go first
    token, tokens = gl.load(group).to(gl.int64), gl.load(group + 1)
    ranges += 2 * token
    first = _joined(values, rows, ranges, tokens)
    if other_values is None:
        second, parts = (first[0], first[1], first[2] * 0), (ranges, ranges, tokens)
    else:
        other_ranges += 2 * token
        second, parts = _joined(other_values, other_rows, other_ranges, tokens), (ranges, other_ranges, tokens)
    row = head_range(BY_ROW)
    queries = q + (token + gl.minimum(row // HEADS, tokens - 1)) * q_token_stride + row % HEADS * q_head_stride
    acc, row_max, total = attend_tiles(queries, queries, first, second, None, scale, 0, False, parts, TILE // HEADS)
    if sinks is not None:
        total += gl.exp2(gl.load(sinks + head_range(BY_HEAD) % HEADS) * LOG2_E - row_max)
    store_output(out + token * HEADS * RANK, acc, total, tokens * HEADS)


def attend_in_groups(
    q: Tensor, sources: Sequence[Source], groups: Tensor, scale: float, sinks: Tensor | None, out: Tensor
) -> None:
    lists: list[Tensor | None] = [each for cache, selection in sources for each in (cache.values, *selection)]
    arguments = q, *q.stride()[:2], *lists, *[None] * (6 - len(lists)), groups, scale, sinks, out, q.shape[1]
    launch(_shared_attention_hopper, (len(groups),), *arguments, pdl=True, num_warps=WARPS)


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
