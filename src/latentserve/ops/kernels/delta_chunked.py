"""Delta attention for long spans, on tensor cores, in chunks of 64 tokens.

In a chunk, let G[i] be the sum of log(decay) up to token i, and pair(x)[i, j] = sum(x[i] * k[j] * exp(G[i] - G[j])).
With T = inverse(I + beta * pair(k) below the diagonal) * beta.T, and S the state before the chunk:

    corrections = T @ v - T @ (k * exp(G)) @ S
    out = (q * exp(G)) @ S + tril(pair(q)) @ corrections
    S = exp(G[-1])[:, None] * S + (k * exp(G[-1] - G)).T @ corrections

`_prepare` computes all that does not depend on S, for every chunk at once; `_scan` carries S through a span's chunks;
`_finish` normalises the output and writes the rings.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.delta_attention import DeltaCache, DeltaInputs, DeltaWeights
from latentserve.ops.dispatch import to_device
from latentserve.ops.kernels import delta_parts as parts
from latentserve.ops.kernels.delta_parts import TAPS
from latentserve.ops.kernels.launch import card, launch
from latentserve.ops.kernels.overlap import prefetch

LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(2**LEVELS.value)
STRONGEST_DECAY = tl.constexpr(-1000.0)  # as a log2: it leaves nothing of the state, and is finite in float16

SETTINGS: dict[str, Any] = {"prepare": {"num_warps": 4}, "scan": {"num_warps": 4}, "finish": {"num_warps": 8}}
MASK_STAGES = tl.constexpr(2)
SCAN_COLUMNS = 64  # of the state, for one program


class Prepared(NamedTuple):
    """The factors in the module's formulas. Each is [heads, tokens, width] but the last two."""

    writes: Tensor  # T @ v
    erasers: Tensor  # -T @ (k * exp(G))
    queries: Tensor  # q * exp(G)
    keys: Tensor  # k * exp(G[-1] - G)
    scores: Tensor  # [heads, tokens, CHUNK]: tril(pair(q))
    decays: Tensor  # [tokens // CHUNK + spans, heads, width] float32: exp(G[-1]), at span + first row // CHUNK


def chunked_delta(inputs: DeltaInputs, weights: DeltaWeights, cache: DeltaCache, batch: Batch, out: Tensor) -> None:
    tokens, heads, width = out.shape
    spans, chunks = batch.spans[batch.num_short_spans :], batch.once("delta chunks", lambda: _list_chunks(batch))
    factors = [out.new_empty(heads, tokens, columns) for columns in (width, width, width, width, CHUNK.value)]
    decays = out.new_empty(tokens // CHUNK.value + len(spans), heads, width, dtype=torch.float32)
    prepared = Prepared._make([*factors, decays])
    sizes: dict[str, Any] = {"HEADS": heads, "WIDTH": width, "DRAFTS": cache.drafts}
    sources, strides = (inputs, weights, cache, spans, chunks), tuple(tl.constexpr(each.stride(0)) for each in inputs)
    by_chunk, columns = (heads * len(chunks),), min(width, SCAN_COLUMNS)
    launch(_prepare, by_chunk, *sources, _masks(out.device), prepared, tokens, strides, **sizes, **SETTINGS["prepare"])
    launch(
        _scan,
        (width // columns, heads, len(spans)),
        *(prepared, cache, spans, out, tokens),
        COLUMNS=columns,
        STAGES=3 if card().shared_memory > 200 << 10 else 2,
        **sizes,
        **SETTINGS["scan"],
    )
    launch(_finish, by_chunk, *sources, out, strides, **sizes, **SETTINGS["finish"])


def _list_chunks(batch: Batch) -> Tensor:
    """[chunks, 2]: the index of a long span, and how many of its tokens come before the chunk."""
    spans = enumerate(batch.long_spans)
    chunks = [(index, done) for index, span in spans for done in range(0, span.length, CHUNK.value)]
    return to_device(chunks, batch.spans.device)


@functools.cache
def _masks(device: torch.device) -> Tensor:
    """[LEVELS + 1, 2, CHUNK, CHUNK]. Reading these takes a program half as long as working them out.

    By level: the tokens whose decay lies between token i and its block's middle, and the pairs that straddle a middle.
    Last: the tokens up to i, and those after it.
    """
    i, j = torch.arange(CHUNK.value)[:, None], torch.arange(CHUNK.value)
    masks = []
    for level in range(LEVELS.value):
        middle = (i >> level | 1) << level
        masks += [(j >= middle) == (j <= i), ((i ^ j) >> level == 1) & (i > j)]
    return torch.stack([*masks, j <= i, j > i]).to(device, torch.float16)


@triton.jit(do_not_specialize=["tokens"])
def _prepare(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    cache: DeltaCache,
    spans: tl.tensor,
    chunks: tl.tensor,
    masks: tl.tensor,
    prepared: Prepared,
    tokens: tl.tensor,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = HEADS * WIDTH
    STORED: tl.constexpr = inputs.qkv.dtype.element_ty  # type: ignore[attr-defined]
    # Queries, keys and T are at most about one, so they can have the three more bits of float16.
    FINE: tl.constexpr = tl.float16 if STORED.is_bf16() else STORED
    chunk, head = chunks + tl.program_id(0) // HEADS * 2, tl.program_id(0) % HEADS
    index, done = tl.load(chunk), tl.load(chunk + 1)
    slot, start, length, first_row = parts.read_span(spans, index)
    steps, lanes = tl.arange(0, CHUNK), tl.arange(0, WIDTH)
    row, channels, real = first_row + done, head * WIDTH + lanes, (steps < length - done)[:, None]
    qkv, gates = inputs.qkv + row * STRIDES[0] + head * WIDTH, inputs.gates + row * STRIDES[1] + head * WIDTH
    _prefetch_later_inputs(qkv, gates, length - done, STRIDES, CHANNELS, WIDTH)

    source = qkv, cache.recent, slot, start, done, length, head
    q = _convolve(source, weights.q_taps, 0, STRIDES[0], HEADS, WIDTH, DRAFTS)
    q = (parts.unit_length(q) * WIDTH**-0.5).to(FINE)
    k = parts.unit_length(_convolve(source, weights.k_taps, 1, STRIDES[0], HEADS, WIDTH, DRAFTS)).to(FINE)
    gate = tl.load(gates + (steps[:, None] * STRIDES[1] + lanes), real, -float("inf")).to(tl.float32)
    g = parts.log2_rate(weights, head) * parts.softplus(gate + tl.load(weights.decay_bias + channels))
    tl.store(prepared.decays + (index + row // CHUNK) * CHANNELS + channels, tl.exp2(tl.sum(g, 0)))
    g = tl.maximum(g, STRONGEST_DECAY).to(FINE)
    beta = tl.load(inputs.beta + (row + steps) * STRIDES[2] + head, steps < length - done, -float("inf"))
    beta = parts.sigmoid(beta.to(tl.float32))

    at = head.to(tl.int64) * tokens + row
    square, wide = steps[:, None] * CHUNK + steps, steps[:, None] * WIDTH + lanes
    scores, inverse = _within_chunk(q, k, g, beta, masks, square)
    tl.store(prepared.scores + at * CHUNK + square, scores.to(STORED), real)
    so_far = _decay_over(masks + 2 * LEVELS * CHUNK * CHUNK + square, g)
    tl.store(prepared.queries + at * WIDTH + wide, q * so_far, real)
    solve = inverse * beta[None, :]
    tl.store(prepared.erasers + at * WIDTH + wide, -tl.dot(solve.to(FINE), k * so_far), real)
    still_to_come = _decay_over(masks + (2 * LEVELS + 1) * CHUNK * CHUNK + square, g)
    tl.store(prepared.keys + at * WIDTH + wide, k * still_to_come, real)
    v = _convolve(source, weights.v_taps, 2, STRIDES[0], HEADS, WIDTH, DRAFTS)
    tl.store(prepared.writes + at * WIDTH + wide, tl.dot(solve.to(STORED), v.to(STORED)), real)


@triton.jit
def _prefetch_later_inputs(
    qkv: tl.tensor,
    gates: tl.tensor,
    rows: tl.tensor,
    STRIDES: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Two programs fill a multiprocessor's registers, which is too few to hide each other's waits for memory."""
    halves = tl.arange(0, 2 * CHUNK)
    steps, lanes = tl.minimum(halves // 2, rows - 1), halves % 2 * (WIDTH // 2)
    prefetch(qkv + (steps * STRIDES[0] + CHANNELS + lanes))
    prefetch(gates + (steps * STRIDES[1] + lanes))
    prefetch(qkv + (steps * STRIDES[0] + 2 * CHANNELS + lanes))


@triton.jit
def _convolve(
    source: tl.tuple,
    taps: tl.tensor,
    PART: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> tl.tensor:
    """A chunk's activated queries (part 0), keys or values. Rows past the span's end are zero."""
    CHANNELS: tl.constexpr = HEADS * WIDTH
    qkv, ring, slot, start, done, length, head = source
    steps, lanes = tl.arange(0, CHUNK)[:, None], tl.arange(0, WIDTH)
    total = tl.zeros((CHUNK, WIDTH), tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = steps - (TAPS - 1 - tap)
        before_span = (earlier < 0) & (done == 0)  # in this form, the compiler sees that it is false for most rows
        in_ring = parts.ring_row(ring, slot, start + earlier, TAPS - 1 + DRAFTS, CHANNELS) + head * WIDTH
        rows = tl.where(before_span, in_ring, qkv + earlier * STRIDE)
        present = (steps < length - done) & ~(before_span & (start + earlier < 0))
        x = tl.load(rows + (PART * CHANNELS + lanes), present, 0.0)
        total += x * tl.load(taps + (head * WIDTH + lanes) * TAPS + tap)
    return total * parts.sigmoid(total)


@triton.jit
def _within_chunk(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, beta: tl.tensor, masks: tl.tensor, square: tl.tensor
) -> tl.tuple:
    """tril(pair(q)), and the inverse in T.

    exp(G[i]) * exp(-G[j]) would overflow under strong decay. So blocks of 2, 4, ... tokens are taken in turn, each for
    the pairs that straddle its middle: the decay from j to the middle, and from there to i, are both at most one.
    The same order inverts the matrix, a block from its two halves.
    """
    diagonal = tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)
    scores, inverse = tl.where(diagonal, tl.dot(q, k.T), 0.0).to(k.dtype), diagonal.to(k.dtype)
    for level in tl.range(LEVELS, num_stages=MASK_STAGES):
        to_middle = _decay_over(masks + 2 * level * CHUNK * CHUNK + square, g)
        straddles = tl.load(masks + (2 * level + 1) * CHUNK * CHUNK + square)
        keys = k * to_middle
        scores += tl.dot(q * to_middle, keys.T).to(k.dtype) * straddles
        corner = (tl.dot(keys, keys.T) * -beta[:, None]).to(k.dtype) * straddles
        inverse += tl.dot(tl.dot(inverse, corner).to(k.dtype), inverse).to(k.dtype)
    return scores, inverse


@triton.jit
def _decay_over(mask: tl.tensor, g: tl.tensor) -> tl.tensor:
    """The decay over the tokens in each row of the mask. Unlike G[i] - G[j], a sum of like signs loses no digits."""
    return tl.exp2(tl.dot(tl.load(mask).to(g.dtype), g)).to(g.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _scan(
    prepared: Prepared,
    cache: DeltaCache,
    spans: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DRAFTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """All is transposed, so that what one product passes to the next is a left operand and stays in registers."""
    CHANNELS: tl.constexpr = HEADS * WIDTH
    STORED: tl.constexpr = out.dtype.element_ty
    steps, lanes = tl.arange(0, CHUNK), tl.arange(0, WIDTH)
    columns, head, index = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1), tl.program_id(2)
    slot, start, length, first_row = parts.read_span(spans, index)
    state = parts.state_before(cache, slot, start, head, columns, HEADS, WIDTH, DRAFTS).T
    identity = (steps[:, None] == steps).to(STORED)  # only what goes into a product is fetched ahead
    for done in tl.range(0, length, CHUNK, num_stages=STAGES):
        row, real = first_row + done, (done + steps < length)[:, None]
        at = head.to(tl.int64) * tokens + row
        wide = steps[:, None] * WIDTH
        writes = tl.load(prepared.writes + at * WIDTH + (wide + columns), real, 0.0)
        erasers = tl.load(prepared.erasers + at * WIDTH + (wide + lanes), real, 0.0)
        queries = tl.load(prepared.queries + at * WIDTH + (wide + lanes), real, 0.0)
        keys = tl.load(prepared.keys + at * WIDTH + (wide + lanes), real, 0.0)
        scores = tl.load(prepared.scores + at * CHUNK + (steps[:, None] * CHUNK + steps), real, 0.0)
        decay = tl.load(prepared.decays + (index + row // CHUNK) * CHANNELS + head * WIDTH + lanes)

        before = state.to(STORED)
        corrections = tl.dot(before, erasers.T, tl.dot(writes.T, identity)).to(STORED)
        result = tl.dot(corrections, scores.T, tl.dot(before, queries.T))
        state = tl.dot(corrections, keys, state * decay[None, :])
        tl.store(out + row * CHANNELS + head * WIDTH + (steps[:, None] * CHANNELS + columns), result.to(STORED).T, real)
    tl.store(parts.state_cells(cache, slot, head, columns, HEADS, WIDTH), state.T)


@triton.jit
def _finish(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    cache: DeltaCache,
    spans: tl.tensor,
    chunks: tl.tensor,
    out: tl.tensor,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = HEADS * WIDTH
    RECENT: tl.constexpr = TAPS - 1 + DRAFTS
    chunk, head = chunks + tl.program_id(0) // HEADS * 2, tl.program_id(0) % HEADS
    slot, start, length, first_row = parts.read_span(spans, tl.load(chunk))
    done, lanes = tl.load(chunk + 1), tl.arange(0, WIDTH)
    offsets, channels = done + tl.arange(0, CHUNK)[:, None], head * WIDTH + lanes
    rows, real = first_row + offsets, offsets < length
    cells = out + rows * CHANNELS + channels
    gate = tl.load(inputs.gates + rows * STRIDES[1] + CHANNELS + channels, real, 0.0)
    x = tl.load(cells, real, 0.0).to(tl.float32)
    tl.store(cells, parts.gated_norm(x, gate, tl.load(weights.norm.weight + lanes), weights.norm.eps), real)

    if done + CHUNK > length - RECENT:
        last = real & (offsets >= length - RECENT)
        ring = parts.ring_row(cache.recent, slot, start + offsets, RECENT, CHANNELS) + channels
        for part in range(0, 3 * CHANNELS, CHANNELS):
            tl.store(ring + part, tl.load(inputs.qkv + rows * STRIDES[0] + part + channels, last), last)
    if DRAFTS:
        tl.store(cache.settled + slot * HEADS + head, start + length, done == 0)
