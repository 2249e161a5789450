"""The pieces of absorbed attention on Hopper, for plain caches and multiples of 64 heads."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from latentserve.ops.batch import Batch
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.mla.hopper_loop import BY_HEAD, TILE, WARPS, WIDTH, attend_tiles, head_range, store_means
from latentserve.ops.runtime.launch import launch
from latentserve.ops.runtime.pdl import pdl_wait_and_launch


@gluon.jit(do_not_specialize=["table_stride"])
def _attend_pieces(
    q_latent: gl.tensor,
    q_rotary: gl.tensor,
    rotary_stride: gl.tensor,
    rotary_head_stride: gl.tensor,
    cache: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    pieces: gl.tensor,
    partial: gl.tensor,
    log_sums: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    piece, first_head = (gl.program_id(0) // (HEADS // TILE)).to(gl.int64), gl.program_id(0) % (HEADS // TILE) * TILE
    token = gl.load(pieces + 4 * piece).to(gl.int64)
    if token >= 0:  # the others need not wait, since the first piece is always used and does
        start, end = gl.load(pieces + 4 * piece + 2), gl.load(pieces + 4 * piece + 3)
        pages = page_table + gl.load(pieces + 4 * piece + 1).to(gl.int64) * table_stride + start // TILE
        queries = q_latent + (token * HEADS + first_head) * WIDTH, WIDTH
        rotary = q_rotary + token * rotary_stride + first_head * rotary_head_stride, rotary_head_stride
        rows, no_rows = (cache, pages, end - start), (cache, pages, start * 0)
        pdl_wait_and_launch()
        weighted, top, total = attend_tiles(queries, rotary, rows, no_rows, scale, TILE, True)
        gl.store(log_sums + piece * HEADS + first_head + head_range(BY_HEAD), top + gl.log2(total))
        store_means(partial + (piece * HEADS + first_head) * WIDTH, weighted, total)


def attend_pieces(
    q_latent: Tensor,
    q_rotary: Tensor,
    cache: CacheRows,
    batch: Batch,
    pieces: Tensor,
    partial: Tensor,
    log_sums: Tensor,
    scale: float,
) -> None:
    """Pieces start at multiples of 64, and `scale` gives logits to the base 2."""
    most, heads = log_sums.shape
    launch(
        _attend_pieces,
        (most * heads // TILE.value,),
        *(q_latent, q_rotary, *q_rotary.stride()[:2], cache.values, batch.page_table, batch.page_table.stride(0)),
        *(pieces, partial, log_sums, scale, heads),
        pdl=True,
        num_warps=WARPS,
    )
