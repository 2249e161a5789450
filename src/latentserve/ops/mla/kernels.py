"""MLA's KV cache write and query absorption. Decode and prefill attention each have a module."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.gemm.weight_loads import row_scales_of, scale_rows, weight_arguments
from latentserve.ops.kv.kernels import as_bytes, store_parts
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.norm.kernels import normalise
from latentserve.ops.norm.reference import Norm
from latentserve.ops.rope.kernels import cos_sin, load_rotated, rope_arguments, rotate_in_place
from latentserve.ops.rope.reference import Rope
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.weight import Weight


@triton.jit(do_not_specialize=["tokens", "absorb"])
def _store_and_absorb(
    q: tl.tensor,
    q_stride: int,
    q_head_stride: int,
    kv: tl.tensor,
    kv_stride: int,
    norm_weight: tl.tensor,
    eps: float,
    positions: tl.tensor,
    cache_rows: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    fixed_scales: tl.tensor,
    q_latent: tl.tensor,
    tokens: int,
    absorb: int,
    frequencies: tl.tensor,
    magnitude: float,
    ADJACENT: tl.constexpr,
    row_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    LOAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORED_COLUMNS: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_ROWS: tl.constexpr,
    NOPE: tl.constexpr,
    NOPE_PADDED: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Two jobs in one launch: a program for each token's rotation and row, then those that absorb the queries."""
    program = tl.program_id(0)
    if program < tokens:
        token = program.to(tl.int64)
        row, one = tl.load(cache_rows + token), tl.zeros((1, 1), tl.int32)
        if frequencies is not None:
            cos, sin = cos_sin(tl.load(positions + token), frequencies, magnitude, ADJACENT, ROPE_DIM, ROPE_DIM)
        pdl_wait_and_launch()
        kv += token * kv_stride
        latent = normalise(kv, norm_weight, eps, COLUMNS, COLUMNS)[None, :]
        if frequencies is None:
            if ROPE_DIM:
                key = tl.load(kv + COLUMNS + tl.arange(0, ROPE_DIM)[None, :]).to(tl.float32)
        else:
            key = load_rotated(kv + COLUMNS + one, one == 0, cos, sin, ADJACENT, ROPE_DIM)
            for first in tl.static_range(0, HEADS, 32):
                heads = first + tl.arange(0, 32)[:, None]
                rope_part = q + token * q_stride + heads * q_head_stride + NOPE
                rotate_in_place(rope_part, heads < HEADS, cos, sin, ADJACENT, ROPE_DIM)
        ROW_DIM: tl.constexpr = COLUMNS + ROPE_DIM
        PARTS: tl.constexpr = 2 if ROPE_DIM else 1
        real = row + one >= 0
        store_parts(latent, real, cache, cache_scales, fixed_scales, row, one, 0, ROW_DIM, PARTS, COLUMNS)
        if ROPE_DIM:
            store_parts(key, real, cache, cache_scales, fixed_scales, row, one + 1, COLUMNS, ROW_DIM, PARTS, ROPE_DIM)
    else:
        BLOCKS: tl.constexpr = COLUMNS // BLOCK
        job, nope = program - tokens, tl.arange(0, NOPE_PADDED)
        start, head = job % BLOCKS * BLOCK, job // BLOCKS % HEADS
        rows = (head * HEAD_ROWS + tl.minimum(nope, NOPE - 1)).to(tl.int64)
        key_up = LOAD(values, scales, rows, start, COLUMNS, SCALE_BLOCK, BLOCK)
        key_up = scale_rows(key_up, row_scales, rows).to(q.dtype.element_ty)
        pdl_wait_and_launch()
        block = (job // (BLOCKS * HEADS) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        wanted = (block < absorb) & (nope[None, :] < NOPE)
        queries = tl.load(q + block * q_stride + head * q_head_stride + nope[None, :], wanted, other=0.0)
        places = (block * HEADS + head) * COLUMNS + start + tl.arange(0, BLOCK)[None, :]
        tl.store(q_latent + places, tl.dot(queries, key_up), block < absorb)


def store_and_absorb(
    q: Tensor, kv: Tensor, norm: Norm, rope: Rope | None, kv_up: Weight, cache: CacheRows, batch: Batch, absorb: int
) -> Tensor:
    (tokens, heads, head_dim), rank = q.shape, kv_up.columns
    rope_dim = kv.shape[1] - rank
    q_latent = q.new_empty(absorb, heads, rank)
    block_tokens, block = 16 if absorb <= 64 else 64, min(rank, 64)
    launch(
        _store_and_absorb,
        (tokens + cdiv(absorb, block_tokens) * heads * (rank // block),),
        *(q, q.stride(0), q.stride(1), kv, kv.stride(0), *norm, batch.positions, batch.cache_rows),
        *(as_bytes(cache.values), cache.scales, cache.fixed_scales, q_latent, tokens, absorb),
        **rope_arguments(rope),
        row_scales=row_scales_of(kv_up),
        **weight_arguments(kv_up),
        HEADS=heads,
        HEAD_ROWS=kv_up.rows // heads,
        NOPE=head_dim - rope_dim,
        NOPE_PADDED=max(power_of_two(head_dim - rope_dim), 16),
        ROPE_DIM=rope_dim,
        TOKENS=block_tokens,
        BLOCK=block,
        pdl=True,
    )
    return q_latent
