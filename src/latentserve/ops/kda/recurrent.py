"""KDA for decode spans: one program takes a head of a sequence from convolution to gated norm."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.kda import common
from latentserve.ops.kda.common import TAPS, USED_ONCE
from latentserve.ops.kda.reference import KDACache, KDAInputs, KDAWeights
from latentserve.ops.runtime.launch import cdiv, launch
from latentserve.ops.runtime.pdl import pdl_wait_and_launch, prefetch
from latentserve.ops.runtime.policy import policy


def kda_recurrent(
    inputs: KDAInputs, weights: KDAWeights, cache: KDACache, batch: Batch, out: Tensor, floor: float | None = None
) -> None:
    _, heads, head_dim = out.shape
    launch(
        _kda_recurrent,
        (heads, batch.num_decode_spans),
        *(inputs, tuple(each.stride(0) for each in inputs), weights, cache),
        *(batch.spans, batch.token_slots, out, batch.num_decode_tokens),
        HEADS=heads,
        HEAD_DIM=head_dim,
        DRAFTS=cache.drafts,
        AHEAD=cdiv(policy().multiprocessors, heads),  # further ahead, states leave L2 before they are read
        FLOOR=floor,
        pdl=True,
    )


@triton.jit(do_not_specialize=["tokens"])
def _kda_recurrent(
    inputs: KDAInputs,
    strides: tl.tuple,
    weights: KDAWeights,
    cache: KDACache,
    spans: tl.tensor,
    token_slots: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DRAFTS: tl.constexpr,
    AHEAD: tl.constexpr,
    FLOOR: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = HEADS * HEAD_DIM
    RECENT: tl.constexpr = TAPS - 1 + DRAFTS
    head, index, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, HEAD_DIM)
    channels = head * HEAD_DIM + lanes
    slot, start, length, first_row = common.read_span(spans, index)
    is_padding = tl.load(token_slots + index) < 0  # of the token with this index, which may be another span's
    settled = tl.maximum(start + 1, start + length - DRAFTS)

    # The slot was last written before the batch's own tensors were, so it too may be read ahead of the wait.
    state = common.state_before(cache, slot, start, head, lanes, HEADS, HEAD_DIM, DRAFTS)
    q_window = _window(cache.recent, channels, slot, start, RECENT, CHANNELS)
    k_window = _window(cache.recent, CHANNELS + channels, slot, start, RECENT, CHANNELS)
    v_window = _window(cache.recent, 2 * CHANNELS + channels, slot, start, RECENT, CHANNELS)
    q_taps, k_taps = _taps(weights.q_taps, channels), _taps(weights.k_taps, channels)
    v_taps, norm_weight = _taps(weights.v_taps, channels), tl.load(weights.norm.weight + lanes)
    rate, decay_bias = common.log2_rate(weights, head), tl.load(weights.decay_bias + channels)
    # Few programs fit on the GPU, and memory would idle while they compute. So each fetches a later one's state.
    later = tl.load(spans + 4 * (index + AHEAD), index + AHEAD < tl.num_programs(1), -1)
    if later >= 0:
        lines = tl.arange(0, HEAD_DIM * HEAD_DIM // 32) * 32
        prefetch(cache.state + (later.to(tl.int64) * HEADS + head) * (HEAD_DIM * HEAD_DIM) + lines)
    tl.debug_barrier()  # the rings are about to be overwritten
    pdl_wait_and_launch()

    for step in range(length):
        position, row = start + step, first_row + step
        qkv = inputs.qkv + row * strides[0] + channels
        new_q, new_k, new_v = tl.load(qkv), tl.load(qkv + CHANNELS), tl.load(qkv + 2 * CHANNELS)
        decay_gate = tl.load(inputs.decay_gate + row * strides[1] + channels)
        out_gate = tl.load(inputs.out_gate + row * strides[2] + channels)
        beta = common.sigmoid(tl.load(inputs.beta + row * strides[3] + head).to(tl.float32))
        _store_three(
            common.ring_row(cache.recent, slot, position, RECENT, CHANNELS) + channels, new_q, new_k, new_v, CHANNELS
        )

        q, q_window = _convolve(q_window, new_q, q_taps)
        k, k_window = _convolve(k_window, new_k, k_taps)
        v, v_window = _convolve(v_window, new_v, v_taps)
        q, k = common.unit_length(q) * HEAD_DIM**-0.5, common.unit_length(k)
        decay = tl.exp2(common.log2_decay(decay_gate.to(tl.float32) + decay_bias, rate, FLOOR))

        state *= decay[:, None]
        v_new = beta * (v - tl.sum(state * k[:, None], 0))
        state = common.add_outer(state, k, v_new)
        cells = common.state_cells(cache, slot, head, lanes, HEADS, HEAD_DIM)
        tl.store(cells, state, position + 1 == settled, eviction_policy=USED_ONCE)
        result = common.gated_norm(tl.sum(state * q[:, None], 0), out_gate, norm_weight, weights.norm.eps)
        tl.store(out + row * CHANNELS + channels, result)
        if DRAFTS:
            if position >= settled:
                update = common.ring_row(cache.updates, slot, position, DRAFTS, CHANNELS) + channels
                _store_three(update, decay, k, v_new, CHANNELS)

    if DRAFTS:
        tl.store(cache.settled + slot * HEADS + head, settled, length > 0)
    tl.store(out + index * CHANNELS + channels, 0.0, is_padding)
    for token in range(index + tl.num_programs(1), tokens, tl.num_programs(1)):
        tl.store(out + token * CHANNELS + channels, 0.0, tl.load(token_slots + token) < 0)


@triton.jit
def _window(
    ring: tl.tensor, channels: tl.tensor, slot: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tuple:
    """The three rows before `start`, oldest first."""
    return (
        tl.load(common.ring_row(ring, slot, start - 3, ROWS, CHANNELS) + channels, start >= 3, 0.0),
        tl.load(common.ring_row(ring, slot, start - 2, ROWS, CHANNELS) + channels, start >= 2, 0.0),
        tl.load(common.ring_row(ring, slot, start - 1, ROWS, CHANNELS) + channels, start >= 1, 0.0),
    )


@triton.jit
def _taps(taps: tl.tensor, channels: tl.tensor) -> tl.tuple:
    first = taps + channels * TAPS
    return tl.load(first), tl.load(first + 1), tl.load(first + 2), tl.load(first + 3)


@triton.jit
def _convolve(window: tl.tuple, new: tl.tensor, taps: tl.tuple) -> tl.tuple:
    """The activated sum, and the next token's window."""
    total = window[0] * taps[0] + window[1] * taps[1] + window[2] * taps[2] + new * taps[3]
    return total * common.sigmoid(total), (window[1], window[2], new)


@triton.jit
def _store_three(row: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, CHANNELS: tl.constexpr) -> None:
    tl.store(row, first)
    tl.store(row + CHANNELS, second)
    tl.store(row + 2 * CHANNELS, third)
