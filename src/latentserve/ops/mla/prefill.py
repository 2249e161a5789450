"""MLA prefill: the expanded form.

The contexts are gathered from the cache and expanded in passes of bounded size. A span whose context takes several
passes carries its result and LSE (log-sum-exp) from each to the next.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import SCRATCH_BYTES, Batch, Span
from latentserve.ops.gemm.kernels import long_linear
from latentserve.ops.gemm.tiles import pick
from latentserve.ops.kv.kernels import as_bytes, load_unscaled
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.mla import tiles
from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.runtime.launch import cdiv, dense_rows, launch, power_of_two
from latentserve.ops.runtime.numerics import LOG2_E
from latentserve.ops.runtime.policy import policy, try_hopper
from latentserve.ops.weight import Weight

# Gathered contexts are padded with zeros to a multiple of this, so that keys are loaded without masks.
_KEY_RUN = 128
_HOPPER_PASS = "latentserve.ops.mla.prefill_hopper:attend_pass"


class Pass(NamedTuple):
    key_runs: Tensor  # [runs, 3]: slot, first position, the context's length
    query_blocks: Tensor  # [blocks, 6]: row, position and count of the queries, then the same of their keys


def plan_passes(spans: list[Span], runs_per_pass: int, queries: int, device: torch.device) -> list[Pass]:
    passes: list[tuple[list[tuple[int, ...]], list[tuple[int, ...]]]] = [([], [])]
    for span in spans:
        start = 0
        while start < span.end:
            if len(passes[-1][0]) == runs_per_pass:
                passes.append(([], []))
            runs, blocks = passes[-1]
            end = min(span.end, start + (runs_per_pass - len(runs)) * _KEY_RUN)
            for done in range(0, span.length, queries):
                position, count = span.start + done, min(queries, span.length - done)
                if (keys := min(end, position + count) - start) > 0:
                    blocks.append((span.row + done, position, count, len(runs) * _KEY_RUN, start, keys))
            runs += [(span.slot, position, end) for position in range(start, end, _KEY_RUN)]
            start = end
    # The longest blocks go first, so that the GPU does not end on them.
    return [
        Pass(to_device(runs, device), to_device(sorted(blocks, key=lambda block: -block[5]), device))
        for runs, blocks in passes
    ]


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
    block, head = query_blocks + 6 * tl.program_id(0), tl.program_id(1)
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

    places, resumed = rows * HEADS + head, real & (key_start > 0)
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
    total = tl.where(total == 0, 1.0, total)  # a mask may hide all of a token's first pass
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
) -> None:
    (_, heads, value), tile = out.shape, tiles.PREFILL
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
    tile = pick(tiles.PREFILL_HOPPER, out.shape[2]) if hopper else tiles.PREFILL
    runs = cdiv(SCRATCH_BYTES, (kv_up.rows + row_dim) * q.element_size() * _KEY_RUN)

    def passes(queries: int) -> list[Pass]:
        return batch.once(("passes", runs, queries), lambda: plan_passes(batch.prefill_spans, runs, queries, q.device))

    lse, variant = q.new_empty(q.shape[:2], dtype=torch.float32), (q.shape[1:], q.stride(0), mask is None)
    for index, (key_runs, query_blocks) in enumerate(passes(tile.queries)):
        latents = q.new_empty(key_runs.shape[0] * _KEY_RUN, row_dim)
        launch(
            _gather,
            (key_runs.shape[0], _KEY_RUN // 16),
            *(key_runs, as_bytes(cache.values), cache.scales, batch.page_table, batch.page_table.stride(0), latents),
            *(rank, row_dim - rank, batch.page_size, _KEY_RUN, 16),
        )
        arguments = q, long_linear(latents[:, :rank], kv_up), latents, scale * LOG2_E.value, out, lse, mask
        if not (hopper and try_hopper(_HOPPER_PASS, variant, *arguments, query_blocks, tile)):
            attend_pass(*arguments, passes(tiles.PREFILL.queries)[index].query_blocks)
        del arguments  # the expanded keys and values, before the next pass allocates its own
