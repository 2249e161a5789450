"""What the recurrent and the chunked kernels of KDA share."""

import triton
import triton.language as tl

from latentserve.ops.kda import reference
from latentserve.ops.kda.reference import KDACache, KDAWeights
from latentserve.ops.runtime.numerics import LOG2_E

TAPS = tl.constexpr(reference.TAPS)
LENGTH_EPS = tl.constexpr(reference.LENGTH_EPS)
LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(2**LEVELS.value)
# A step reads and writes a state once. Kept in L2, it would push out those that were fetched ahead.
USED_ONCE = tl.constexpr("evict_first")


@triton.jit
def read_span(spans: tl.tensor, index: tl.tensor) -> tl.tuple:
    fields = spans + 4 * index
    return tl.load(fields).to(tl.int64), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3).to(tl.int64)


@triton.jit
def read_chunk(chunks: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """This program's head, its span's index, and how many of that span's tokens come before its chunk."""
    fields = chunks + tl.program_id(0) // heads * 2
    return tl.program_id(0) % heads, tl.load(fields), tl.load(fields + 1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(-x * LOG2_E))  # cheaper than a division
    return root * root


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """By the series of log(1 + y) = 2 atanh(y / (2 + y)), which is quick and keeps the digits of a small y."""
    y = tl.exp2(-tl.abs(x) * LOG2_E)
    root = tl.rsqrt(2 + y)
    z = y * root * root
    s = z * z
    return tl.maximum(x, 0) + z * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9 + s * (2 / 11))))))


@triton.jit
def log2_rate(weights: KDAWeights, head: tl.tensor) -> tl.tensor:
    """Times the softplus, this is log2(decay)."""
    return -tl.exp(tl.load(weights.log_rate + head)) * LOG2_E


@triton.jit
def log2_decay(x: tl.tensor, rate: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    """x is the gate with its bias, and `rate` is from `log2_rate`."""
    if FLOOR is None:
        result = rate * softplus(x)
    else:
        result = sigmoid(x * rate * (-1 / LOG2_E)) * (FLOOR * LOG2_E)
    return result


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + LENGTH_EPS)


@triton.jit
def gated_norm(x: tl.tensor, gate: tl.tensor, weight: tl.tensor, eps: tl.tensor) -> tl.tensor:
    scale = tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / x.shape[-1] + eps)
    return x * scale * weight.to(tl.float32) * sigmoid(gate.to(tl.float32))


@triton.jit
def ring_row(
    ring: tl.tensor, slot: tl.tensor, position: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    return ring + (slot * ROWS + position % ROWS) * (3 * CHANNELS)


@triton.jit
def state_cells(
    cache: KDACache, slot: tl.tensor, head: tl.tensor, columns: tl.tensor, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    matrix = cache.state + (slot * HEADS + head) * (HEAD_DIM * HEAD_DIM)
    return matrix + (tl.arange(0, HEAD_DIM)[:, None] * HEAD_DIM + columns)


@triton.jit
def state_before(
    cache: KDACache,
    slot: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> tl.tensor:
    """Some columns of the state after `start` tokens: the stored one, with the accepted drafts folded in."""
    state = tl.load(state_cells(cache, slot, head, columns, HEADS, HEAD_DIM), start > 0, 0.0, eviction_policy=USED_ONCE)
    if DRAFTS:
        CHANNELS: tl.constexpr = HEADS * HEAD_DIM
        for position in range(tl.load(cache.settled + slot * HEADS + head, start > 0, 0), start):
            update = ring_row(cache.updates, slot, position, DRAFTS, CHANNELS) + head * HEAD_DIM
            decay, key = tl.load(update + tl.arange(0, HEAD_DIM)), tl.load(update + CHANNELS + tl.arange(0, HEAD_DIM))
            state = add_outer(state * decay[:, None], key, tl.load(update + 2 * CHANNELS + columns))
    return state


@triton.jit
def add_outer(state: tl.tensor, key: tl.tensor, v_new: tl.tensor) -> tl.tensor:
    """An explicit fma, so that a draft folded in later is rounded as it was at first."""
    return tl.fma(tl.broadcast_to(key[:, None], state.shape), tl.broadcast_to(v_new[None, :], state.shape), state)
