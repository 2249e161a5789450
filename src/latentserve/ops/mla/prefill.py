"""MLA prefill: the expanded form.

The contexts are gathered from the cache and expanded in passes of bounded size. A span whose context takes several
passes carries its result and LSE (log-sum-exp) from each to the next. With too few queries to fill the GPU, the keys
are split instead, and the results merged at the end.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import SCRATCH_BYTES, Batch
from latentserve.ops.gemm.kernels import long_linear
from latentserve.ops.gemm.tiles import pick
from latentserve.ops.kv.kernels import as_bytes, load_unscaled
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.mla import tiles
from latentserve.ops.mla.decode import merge
from latentserve.ops.mla.passes import KEY_RUN, plan_passes
from latentserve.ops.runtime.launch import cdiv, dense_rows, launch, power_of_two
from latentserve.ops.runtime.numerics import LOG2_E
from latentserve.ops.runtime.policy import policy, try_hopper
from latentserve.ops.weight import Weight

_HOPPER_PASS = "latentserve.ops.mla.prefill_hopper:attend_pass"


@triton.jit(do_not_specialize=["table_stride"])
def _gather(
    key_runs: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    page_table: tl.tensor,
    table_stride: int,
    out: tl.tensor,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    run, offsets = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    slot, positions = tl.load(key_runs + 3 * run), tl.load(key_runs + 3 * run + 1) + offsets
    real = positions < tl.load(key_runs + 3 * run + 2)
    rows = tl.load(page_table + slot * table_stride + positions // PAGE, real, other=0).to(tl.int64) * PAGE
    rows += positions % PAGE
    PARTS: tl.constexpr = 2 if ROPE_DIM else 1
    for part in tl.static_range(PARTS):
        columns = part * RANK + tl.arange(0, RANK - part * (RANK - ROPE_DIM))[None, :]
        values = load_unscaled(cache + rows * (RANK + ROPE_DIM) + columns, real, tl.float32)
        if cache_scales is not None:
            values *= tl.load(cache_scales + PARTS * rows + part, real, other=0.0)
        tl.store(out + (run.to(tl.int64) * RUN + offsets) * (RANK + ROPE_DIM) + columns, values)


@triton.jit(do_not_specialize=["mask_stride"])
def _mla_prefill(
    q: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    expanded: tl.tensor,
    latents: tl.tensor,
    query_blocks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    mask: tl.tensor,
    mask_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    NOPE: tl.constexpr,
    NOPE_HEAD: tl.constexpr,
    NOPE_TAIL: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A head_dim such as 192 is no power of two, so a key's first `NOPE` values are taken as a head and a tail."""
    STRIDE: tl.constexpr = HEADS * (NOPE + V_DIM)
    block, head = query_blocks + 8 * tl.program_id(0), tl.program_id(1)
    lane, keys = tl.arange(0, QUERIES), tl.arange(0, KEYS)
    rows, position, real = tl.load(block).to(tl.int64) + lane, tl.load(block + 1), lane < tl.load(block + 2)
    key_row, key_start, key_count = tl.load(block + 3).to(tl.int64), tl.load(block + 4), tl.load(block + 5)
    front, value = tl.arange(0, NOPE_HEAD)[None, :], tl.arange(0, V_DIM)[None, :]

    q += rows[:, None] * q_stride + head * q_head_stride
    q_front = tl.load(q + front, real[:, None] & (front < NOPE), other=0.0)
    if ROPE_DIM:
        rope = tl.arange(0, ROPE_DIM)[None, :]
        q_rope = tl.load(q + NOPE + rope, real[:, None], other=0.0)
    if NOPE_TAIL:
        tail = NOPE_HEAD + tl.arange(0, NOPE_TAIL)[None, :]
        q_tail = tl.load(q + tail, real[:, None] & (tail < NOPE), other=0.0)

    splits = tl.load(block + 7)
    places = (tl.load(block + 6).to(tl.int64) + lane * splits) * HEADS + head
    resumed = real & (key_start > 0) & (splits == 1)
    row_max = tl.load(lse + places, resumed, other=-1e30)
    total = resumed.to(tl.float32)
    acc = tl.load(out + places[:, None] * V_DIM + value, resumed[:, None], other=0.0).to(tl.float32)

    expanded += key_row * STRIDE + head * (NOPE + V_DIM)
    latents += key_row * (RANK + ROPE_DIM) + RANK
    seen_by_all = tl.maximum(tl.minimum(position + 1 - key_start, key_count), 0) // KEYS * KEYS
    for masked in tl.static_range(2):
        for start in range(seen_by_all if masked else 0, key_count if masked else seen_by_all, KEYS):
            # 32 bits hold these offsets, since a pass is bounded.
            key_rows = expanded + (start + keys[:, None]) * STRIDE
            scores = tl.dot(q_front, tl.trans(tl.load(key_rows + front)))
            if NOPE_TAIL:
                scores = tl.dot(q_tail, tl.trans(tl.load(key_rows + tail)), scores)
            if ROPE_DIM:
                rope_keys = tl.load(latents + (start + keys[:, None]) * (RANK + ROPE_DIM) + rope)
                scores = tl.dot(q_rope, tl.trans(rope_keys), scores)
            if mask is not None:
                tl.static_assert(KEYS == 32)
                word = tl.load(mask + rows * mask_stride + (key_start + start) // 32, real, other=0)
                scores = tl.where(word[:, None] >> keys[None, :] & 1 != 0, scores, -float("inf"))
            elif masked:
                scores = tl.where(key_start + start + keys[None, :] <= position + lane[:, None], scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
            probs, decay = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, total = new_max, total * decay + tl.sum(probs, 1)
            values = tl.load(key_rows + NOPE + value)
            acc = tl.dot(probs.to(values.dtype), values, acc * decay[:, None])
    total = tl.where(total == 0, 1.0, total)  # a token may see none of these keys
    tl.store(out + places[:, None] * V_DIM + value, acc * (1 / total)[:, None], real[:, None])
    tl.store(lse + places, row_max + tl.log2(total), real)


def attend_pass(
    q: Tensor,
    expanded: Tensor,
    latents: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    query_blocks: Tensor,
    tile: tiles.AttentionTile,
) -> None:
    _, heads, value = out.shape
    nope = expanded.shape[1] // heads - value
    rope, front = q.shape[2] - nope, max(power_of_two(nope + 1) // 2, 16)
    tail = max(power_of_two(nope - front), 16) if nope > front else 0
    launch(
        _mla_prefill,
        (query_blocks.shape[0], heads),
        *(q, q.stride(0), q.stride(1), expanded, latents, query_blocks, out, lse),
        *(mask, 0 if mask is None else mask.stride(0), scale),
        *(heads, latents.shape[1] - rope, nope, front, tail, rope, value, tile.queries, tile.keys),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def mla_prefill(
    q: Tensor, kv_up: Weight, cache: CacheRows, batch: Batch, scale: float, out: Tensor, mask: Tensor | None = None
) -> None:
    q, rank, row_dim = dense_rows(q), kv_up.columns, cache.values.shape[1]
    hopper = policy().gluon and tiles.hopper_prefill_takes(q, row_dim - rank, out.shape[2])
    runs = cdiv(SCRATCH_BYTES, (kv_up.rows + row_dim) * q.element_size() * KEY_RUN)

    def attend(tile: tiles.AttentionTile, attend_pass: Callable[..., bool | None]) -> bool:
        room = policy().multiprocessors / q.shape[1] if mask is None else 0  # a masked span fills the GPU
        settings = runs, tile.queries, room
        plan = batch.once(("passes", *settings), lambda: plan_passes(batch.prefill_spans, *settings, q.device))
        results = out.new_empty(plan.partial_rows, *out.shape[1:]) if plan.splits else out
        lse = results.new_empty(results.shape[:2], dtype=torch.float32)
        for key_runs, query_blocks in plan.passes:
            latents = q.new_empty(key_runs.shape[0] * KEY_RUN, row_dim)
            launch(
                _gather,
                (key_runs.shape[0], KEY_RUN // 16),
                *(key_runs, as_bytes(cache.values), cache.scales, batch.page_table, batch.page_table.stride(0)),
                *(latents, rank, row_dim - rank, batch.page_size, KEY_RUN, 16),
            )
            rest = latents, scale * LOG2_E.value, results, lse, mask, query_blocks, tile
            if attend_pass(q, long_linear(latents[:, :rank], kv_up), *rest) is False:
                return False
        for span, of_token in zip(batch.prefill_spans, plan.splits, strict=False):
            merge(results, lse, of_token, out[span.rows])
        return True

    on_hopper = partial(try_hopper, _HOPPER_PASS, (q.shape[1:], q.stride(0), mask is None))
    if not (hopper and attend(pick(tiles.PREFILL_HOPPER, out.shape[2]), on_hopper)):
        attend(tiles.PREFILL, attend_pass)
