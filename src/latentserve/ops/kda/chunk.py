"""KDA for prefill spans, on tensor cores, in chunks of 64 tokens.

In a chunk, let G[i] be the sum of log(decay) up to token i, and pair(x)[i, j] = sum(x[i] * k[j] * exp(G[i] - G[j])).
With T = inverse(I + beta * pair(k) below the diagonal) * beta.T, and S the state before the chunk:

    u = T @ v;   w = -T @ (k * exp(G));   v_new = u + w @ S
    out = (q * exp(G)) @ S + tril(pair(q)) @ v_new
    S = exp(G[-1])[:, None] * S + (k * exp(G[-1] - G)).T @ v_new

`_prepare` computes all that does not depend on S, for every chunk at once, and `_scan` carries S through a span's
chunks. Past a span's end, k and log(decay) count as zero, which leaves S alone.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.kda import common
from latentserve.ops.kda.common import CHUNK, LEVELS
from latentserve.ops.kda.reference import KDACache, KDAInputs, KDAWeights
from latentserve.ops.kda.tokenwise import Activated, activate, finish
from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.runtime.launch import launch
from latentserve.ops.runtime.policy import policy

MASK_STAGES = tl.constexpr(2)
SCAN_COLUMNS = 64  # of the state, for one program


class Prepared(NamedTuple):
    """The factors in the module's formulas. Each is [heads, tokens, head_dim] but the last two."""

    u: Tensor
    w: Tensor
    queries: Tensor  # q * exp(G)
    keys: Tensor  # k * exp(G[-1] - G)
    scores: Tensor  # [heads, tokens, CHUNK]: tril(pair(q))
    decays: Tensor  # [tokens // CHUNK + spans, heads, head_dim] float32: exp(G[-1]), at span + first row // CHUNK


def kda_chunk(
    inputs: KDAInputs, weights: KDAWeights, cache: KDACache, batch: Batch, out: Tensor, floor: float | None = None
) -> None:
    tokens, heads, head_dim = out.shape
    spans, chunks = batch.spans[batch.num_decode_spans :], batch.once("KDA chunks", lambda: _list_chunks(batch))
    factors = [out.new_empty(heads, tokens, columns) for columns in [head_dim] * 4 + [CHUNK.value]]
    decays = out.new_empty(tokens // CHUNK.value + len(spans), heads, head_dim, dtype=torch.float32)
    prepared = Prepared._make([*factors, decays])
    # A program of `_prepare` replaces its own inputs, so they share their memory.
    fine = torch.float16 if out.dtype == torch.bfloat16 else out.dtype
    activated = Activated(prepared.queries.view(fine), prepared.keys.view(fine), prepared.u, prepared.w.view(fine))
    sources, strides = (inputs, weights, cache, spans, chunks), tuple(tl.constexpr(each.stride(0)) for each in inputs)
    sizes, programs, columns = (heads, head_dim, cache.drafts), heads * len(chunks), min(head_dim, SCAN_COLUMNS)
    stages = 3 if policy().shared_memory > 200 << 10 else 2

    launch(activate, (programs, len(activated)), *sources, activated, tokens, strides, *sizes, floor, maxnreg=168)
    arguments = activated, inputs.beta, spans, chunks, _masks(out.device), prepared
    launch(_prepare, (programs,), *arguments, tokens, inputs.beta.stride(0), heads, head_dim)
    launch(
        _scan, (head_dim // columns, heads, len(spans)), prepared, cache, spans, out, tokens, *sizes, columns, stages
    )
    launch(finish, (programs,), *sources, out, strides, *sizes, num_warps=8)


def _list_chunks(batch: Batch) -> Tensor:
    """[chunks, 2]: the index of a prefill span, and how many of its tokens come before the chunk."""
    spans = enumerate(batch.prefill_spans)
    chunks = [(index, done) for index, span in spans for done in range(0, span.length, CHUNK.value)]
    return to_device(chunks, batch.spans.device)


@functools.cache
def _masks(device: torch.device) -> Tensor:
    """[2 * LEVELS + 2, CHUNK, CHUNK]. Working these out would double a program's instructions.

    By level: the tokens whose decay lies between token i and its block's middle, and the pairs that straddle a middle.
    Last: the tokens up to i, and those after it.
    """
    i, j = torch.arange(CHUNK.value)[:, None], torch.arange(CHUNK.value)
    masks = []
    for level in range(LEVELS.value):
        middle = (i >> level | 1) << level
        masks += [(j >= middle) == (j <= i), ((i ^ j) >> level == 1) & (i > j)]
    return torch.stack([*masks, j <= i, j > i]).to(device, torch.float16)


@triton.jit(do_not_specialize=["tokens", "beta_stride", "heads"])
def _prepare(
    activated: Activated,
    betas: tl.tensor,
    spans: tl.tensor,
    chunks: tl.tensor,
    masks: tl.tensor,
    prepared: Prepared,
    tokens: tl.tensor,
    beta_stride: tl.tensor,
    heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    """One binary for each head_dim, so that the one that is tested is the one that every model and rank runs."""
    head, index, done = common.read_chunk(chunks, heads)
    _, _, length, first_row = common.read_span(spans, index)
    steps, lanes, row = tl.arange(0, CHUNK), tl.arange(0, HEAD_DIM), first_row + done
    at, real = head.to(tl.int64) * tokens + row, (steps < length - done)[:, None]
    square, wide = steps[:, None] * CHUNK + steps, steps[:, None] * HEAD_DIM + lanes
    q = tl.load(activated.q + at * HEAD_DIM + wide, real, 0.0)
    k = tl.load(activated.k + at * HEAD_DIM + wide, real, 0.0)
    g = tl.load(activated.g + at * HEAD_DIM + wide, real, 0.0)
    beta = tl.load(betas + (row + steps) * beta_stride + head, steps < length - done, 0.0)
    beta = common.sigmoid(beta.to(tl.float32))
    decays = prepared.decays + ((index + row // CHUNK) * heads + head) * HEAD_DIM
    tl.store(decays + lanes, tl.exp2(tl.sum(g.to(tl.float32), 0)))

    scores, inverse = _within_chunk(q, k, g, beta, masks, square)
    v = tl.load(activated.v + at * HEAD_DIM + wide, real, 0.0)
    tl.store(prepared.scores + at * CHUNK + square, scores.to(v.dtype), real)
    so_far = _decay_over(masks + 2 * LEVELS * CHUNK * CHUNK + square, g)
    tl.store(prepared.queries + at * HEAD_DIM + wide, q * so_far, real)
    solve = (inverse * beta[None, :]).to(k.dtype)
    tl.store(prepared.w + at * HEAD_DIM + wide, -tl.dot(solve, k * so_far), real)
    still_to_come = _decay_over(masks + (2 * LEVELS + 1) * CHUNK * CHUNK + square, g)
    tl.store(prepared.keys + at * HEAD_DIM + wide, k * still_to_come, real)
    # T in two parts: over a run of equal tokens its rows sum to almost nothing, which bfloat16 would lose.
    leading = solve.to(v.dtype)
    rest = (solve.to(tl.float32) - leading.to(tl.float32)).to(v.dtype)
    tl.store(prepared.u + at * HEAD_DIM + wide, tl.dot(rest, v, tl.dot(leading, v)), real)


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
    cache: KDACache,
    spans: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DRAFTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """All is transposed, so that what one MMA passes to the next is a left operand and stays in registers."""
    CHANNELS: tl.constexpr = HEADS * HEAD_DIM
    STORED: tl.constexpr = out.dtype.element_ty
    steps, lanes = tl.arange(0, CHUNK), tl.arange(0, HEAD_DIM)
    columns, head, index = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1), tl.program_id(2)
    slot, start, length, first_row = common.read_span(spans, index)
    state = common.state_before(cache, slot, start, head, columns, HEADS, HEAD_DIM, DRAFTS).T
    identity = (steps[:, None] == steps).to(STORED)  # only what goes into an MMA is fetched ahead
    for done in tl.range(0, length, CHUNK, num_stages=STAGES):
        row, real = first_row + done, (done + steps < length)[:, None]
        at = head.to(tl.int64) * tokens + row
        wide = steps[:, None] * HEAD_DIM
        u = tl.load(prepared.u + at * HEAD_DIM + (wide + columns), real, 0.0)
        w = tl.load(prepared.w + at * HEAD_DIM + (wide + lanes), real, 0.0)
        queries = tl.load(prepared.queries + at * HEAD_DIM + (wide + lanes), real, 0.0)
        keys = tl.load(prepared.keys + at * HEAD_DIM + (wide + lanes), real, 0.0)
        scores = tl.load(prepared.scores + at * CHUNK + (steps[:, None] * CHUNK + steps), real, 0.0)
        decay = tl.load(prepared.decays + (index + row // CHUNK) * CHANNELS + head * HEAD_DIM + lanes)

        before = state.to(STORED)
        v_new = tl.dot(before, w.T, tl.dot(u.T, identity)).to(STORED)
        result = tl.dot(v_new, scores.T, tl.dot(before, queries.T))
        state = tl.dot(v_new, keys, state * decay[None, :])
        cells = out + row * CHANNELS + head * HEAD_DIM + (steps[:, None] * CHANNELS + columns)
        tl.store(cells, result.to(STORED).T, real)
    tl.store(common.state_cells(cache, slot, head, columns, HEADS, HEAD_DIM), state.T)
