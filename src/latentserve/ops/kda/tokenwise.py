"""The work for each token before and after the chunks of KDA. A program takes one head of one chunk.

These are kernels of their own because they need many programs on a multiprocessor, where the chunks' MMAs leave
registers for two.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.kda import common
from latentserve.ops.kda.common import CHUNK, TAPS
from latentserve.ops.kda.reference import KDACache, KDAInputs, KDAWeights

STRONGEST_DECAY = tl.constexpr(-1000.0)  # as a log2: it leaves nothing of the state, and is finite in float16


class Activated(NamedTuple):
    """Each is [heads, tokens, head_dim]. All but v are bounded, so they can have the three more bits of float16."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor  # log2(decay)


@triton.jit(do_not_specialize=["tokens"])
def activate(
    inputs: KDAInputs,
    weights: KDAWeights,
    cache: KDACache,
    spans: tl.tensor,
    chunks: tl.tensor,
    activated: Activated,
    tokens: tl.tensor,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DRAFTS: tl.constexpr,
    FLOOR: tl.constexpr,
) -> None:
    """The grid's second axis is the field of `activated`."""
    head, index, done = common.read_chunk(chunks, HEADS)
    slot, start, length, first_row = common.read_span(spans, index)
    steps, lanes, row = tl.arange(0, CHUNK)[:, None], tl.arange(0, HEAD_DIM), first_row + done
    first, cells, real = (head.to(tl.int64) * tokens + row) * HEAD_DIM, steps * HEAD_DIM + lanes, steps < length - done
    source = inputs.qkv + row * STRIDES[0] + head * HEAD_DIM, cache.recent, slot, start, done, length, head
    if tl.program_id(1) == 0:
        q = _convolve(source, weights.q_taps, 0, STRIDES[0], HEADS, HEAD_DIM, DRAFTS)
        tl.store(activated.q + first + cells, common.unit_length(q) * HEAD_DIM**-0.5, real)
    elif tl.program_id(1) == 1:
        k = _convolve(source, weights.k_taps, 1, STRIDES[0], HEADS, HEAD_DIM, DRAFTS)
        tl.store(activated.k + first + cells, common.unit_length(k), real)
    elif tl.program_id(1) == 2:
        v = _convolve(source, weights.v_taps, 2, STRIDES[0], HEADS, HEAD_DIM, DRAFTS)
        tl.store(activated.v + first + cells, v, real)
    else:
        gates = inputs.decay_gate + row * STRIDES[1] + head * HEAD_DIM
        gate = tl.load(gates + (steps * STRIDES[1] + lanes), real, 0.0)
        rate = common.log2_rate(weights, head)
        g = common.log2_decay(gate + tl.load(weights.decay_bias + head * HEAD_DIM + lanes), rate, FLOOR)
        tl.store(activated.g + first + cells, tl.maximum(g, STRONGEST_DECAY), real)


@triton.jit
def _convolve(
    source: tl.tuple,
    taps: tl.tensor,
    PART: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> tl.tensor:
    """A chunk's activated queries (part 0), keys or values."""
    CHANNELS: tl.constexpr = HEADS * HEAD_DIM
    qkv, ring, slot, start, done, length, head = source
    steps, lanes = tl.arange(0, CHUNK)[:, None], tl.arange(0, HEAD_DIM)
    total = tl.zeros((CHUNK, HEAD_DIM), tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = steps - (TAPS - 1 - tap)
        before_span = (earlier < 0) & (done == 0)  # in this form, the compiler sees that it is false for most rows
        in_ring = common.ring_row(ring, slot, start + earlier, TAPS - 1 + DRAFTS, CHANNELS) + head * HEAD_DIM
        # Choosing between whole rows: after a choice between their starts, Triton 3.9 no longer vectorises the load.
        columns = PART * CHANNELS + lanes
        rows = tl.where(before_span, in_ring + columns, qkv + earlier * STRIDE + columns)
        present = (steps < length - done) & ~(before_span & (start + earlier < 0))
        x = tl.load(rows, present, 0.0)
        total += x * tl.load(taps + (head * HEAD_DIM + lanes) * TAPS + tap)
    return total * common.sigmoid(total)


@triton.jit
def finish(
    inputs: KDAInputs,
    weights: KDAWeights,
    cache: KDACache,
    spans: tl.tensor,
    chunks: tl.tensor,
    out: tl.tensor,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    """Normalise and gate the output in place, and write a span's last rows to the ring."""
    CHANNELS: tl.constexpr = HEADS * HEAD_DIM
    RECENT: tl.constexpr = TAPS - 1 + DRAFTS
    head, index, done = common.read_chunk(chunks, HEADS)
    slot, start, length, first_row = common.read_span(spans, index)
    lanes = tl.arange(0, HEAD_DIM)
    offsets, channels = done + tl.arange(0, CHUNK)[:, None], head * HEAD_DIM + lanes
    rows, real = first_row + offsets, offsets < length
    cells = out + rows * CHANNELS + channels
    gate = tl.load(inputs.out_gate + rows * STRIDES[2] + channels, real, 0.0)
    x = tl.load(cells, real, 0.0).to(tl.float32)
    tl.store(cells, common.gated_norm(x, gate, tl.load(weights.norm.weight + lanes), weights.norm.eps), real)

    if done + CHUNK > length - RECENT:
        last = real & (offsets >= length - RECENT)
        ring = common.ring_row(cache.recent, slot, start + offsets, RECENT, CHANNELS) + channels
        for part in range(0, 3 * CHANNELS, CHANNELS):
            tl.store(ring + part, tl.load(inputs.qkv + rows * STRIDES[0] + part + channels, last), last)
    if DRAFTS:
        tl.store(cache.settled + slot * HEADS + head, start + length, done == 0)
