"""Pooling and caching entries, each with a program for every token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.compress.kernels import pool_block
from latentserve.ops.compress.window_kernels import end_angles, normalise_rows, rope_dim_of, rotate_pairs
from latentserve.ops.kv.kernels import as_bytes, store_parts
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.norm.reference import Norm
from latentserve.ops.rope.reference import Rope
from latentserve.ops.runtime.launch import launch
from latentserve.ops.runtime.pdl import pdl_wait_and_launch


@triton.jit(do_not_specialize=["decode_tokens", "capacity"])
def _pool_entries(
    inputs: tl.tensor,
    ring: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    stride: int,
    decode_tokens: int,
    capacity: int,
    HEAD_DIM: tl.constexpr,
    RATIO: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    own, ring = inputs + token * stride, ring + slot.to(tl.int64) * capacity * 2 * HEAD_DIM
    pdl_wait_and_launch()
    if (slot >= 0) & (token < decode_tokens):
        channel = tl.arange(0, 2 * HEAD_DIM)
        tl.store(ring + position % capacity * 2 * HEAD_DIM + channel, tl.load(own + channel))
    entry = tl.zeros([1, HEAD_DIM], tl.float32)
    if (slot >= 0) & ((position + 1) % RATIO == 0):
        entry = pool_block(own, ring, None, slots, token, position, stride, capacity, HEAD_DIM, RATIO, 1, RATIO)
    tl.store(out + token * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], entry)


@triton.jit
def _store_entries(
    pooled: tl.tensor,
    weight: tl.tensor,
    frequencies: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    fixed_scale: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache_rows: tl.tensor,
    stride: int,
    eps: float,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    RATIO: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_DIM)[None, :]
    slot, position = tl.load(slots + token), tl.load(positions + token)
    cos, sin = end_angles(position + 1 - RATIO, frequencies, HEAD_DIM, ROPE_DIM)
    gains = tl.load(weight + column).to(tl.float32)
    pdl_wait_and_launch()
    if (slot >= 0) & ((position + 1) % RATIO == 0):
        entry = normalise_rows(tl.load(pooled + token * stride + column).to(tl.float32), eps) * gains
        entry = rotate_pairs(entry, cos, sin)
        row, part = tl.load(cache_rows + token) // RATIO, tl.zeros([1, 1], tl.int32)
        store_parts(entry, part == 0, entries, scales, fixed_scale, row, part, part, HEAD_DIM, 1, HEAD_DIM)


def pool_entries(inputs: Tensor, ring: Tensor, batch: Batch, ratio: int, dtype: torch.dtype) -> Tensor:
    out = inputs.new_empty(len(inputs), inputs.shape[1] // 2, dtype=dtype)
    launch(
        _pool_entries,
        (len(out),),
        *(inputs, ring, out, batch.positions, batch.token_slots),
        *(inputs.stride(0), batch.num_decode_tokens, ring.shape[1], out.shape[1], ratio),
        pdl=True,
    )
    return out


def store_entries(pooled: Tensor, norm: Norm, rope: Rope, cache: CacheRows, batch: Batch, ratio: int) -> None:
    launch(
        _store_entries,
        (len(pooled),),
        *(pooled, norm.weight, rope.frequencies, as_bytes(cache.values), cache.scales, cache.fixed_scales),
        *(batch.positions, batch.token_slots, batch.cache_rows, pooled.stride(0), norm.eps),
        *(pooled.shape[1], rope_dim_of(rope), ratio),
        pdl=True,
    )
