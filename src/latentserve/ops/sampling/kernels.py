"""Sampling without sorting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.norm.kernels import dense_rows
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.numerics import LOWEST_KEY, first_largest, from_key, to_key
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.sampling import reference as sampling
from latentserve.ops.sampling.reference import SamplerState

_BLOCK = 2048
_SETTINGS, _IN_PROMPT = tl.constexpr(len(sampling.SETTINGS)), tl.constexpr(sampling.IN_PROMPT)
_GOLDEN, _MIX_A, _MIX_B = tl.constexpr(sampling.GOLDEN), tl.constexpr(sampling.MIX_A), tl.constexpr(sampling.MIX_B)
_LOWEST_TEMPERATURE = tl.constexpr(sampling.LOWEST_TEMPERATURE)


@triton.jit
def _penalise(
    logits: tl.tensor,
    stride: int,
    slots: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    settings += slot * _SETTINGS
    presence, frequency, repetition = tl.load(settings + 4), tl.load(settings + 5), tl.load(settings + 6)
    count = tl.load(counts + slot * VOCAB + tokens, tokens < VOCAB, other=0)
    x, drawn = tl.load(logits + row * stride + tokens, count != 0, other=0.0), count & (_IN_PROMPT - 1)
    x = tl.where(x > 0, x / repetition, x * repetition) - (frequency * drawn + tl.where(drawn > 0, presence, 0.0))
    tl.store(logits + row * stride + tokens, x, count != 0)


def penalise(logits: Tensor, slots: Tensor, state: SamplerState) -> None:
    rows, vocab = logits.shape
    arguments = logits, logits.stride(0), slots, state.settings, state.counts, vocab, _BLOCK
    launch(_penalise, (rows, cdiv(vocab, _BLOCK)), *arguments)


@triton.jit
def _weight_from(
    logits: tl.tensor,
    keys: tl.tensor,
    largest: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """For each of four keys, the total odds of the logits at or above it. At sharpness 0 that is their number."""
    totals = tl.zeros((4, BLOCK // 4), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = tl.load(logits + tokens, tokens < VOCAB, other=-float("inf"))
        odds = tl.where(x > -float("inf"), tl.exp((tl.maximum(x - largest, -3e38)) * sharpness), 0.0)
        above = tl.where(to_key(x)[None, :] >= keys[:, None], odds[None, :], 0.0)
        totals += tl.sum(tl.reshape(above, (4, BLOCK // 4, 4)), 2)
    return tl.sum(totals, 1)


@triton.jit
def _highest_key_reaching(
    goal: tl.tensor,
    low: tl.tensor,
    logits: tl.tensor,
    largest: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest key from `low` on whose weight reaches the goal. Each pass over the logits narrows it fivefold."""
    low, high = low.to(tl.int64), to_key(largest).to(tl.int64)
    while low < high:
        keys = low + ((high - low) * (tl.arange(0, 4) + 1) + 4) // 5
        reached = _weight_from(logits, keys.to(tl.int32), largest, sharpness, VOCAB, BLOCK) >= goal
        high = tl.min(tl.where(reached, high, keys - 1))
        low = tl.max(tl.where(reached, keys, low))
    return low.to(tl.int32)


@triton.jit
def _find_cutoffs(
    logits: tl.tensor,
    stride: int,
    slots: tl.tensor,
    settings: tl.tensor,
    cutoffs: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    settings += tl.load(slots + row) * _SETTINGS
    temperature = tl.maximum(tl.load(settings), _LOWEST_TEMPERATURE)
    top_k, top_p, min_p = tl.load(settings + 1), tl.load(settings + 2), tl.load(settings + 3)
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(logits + tokens, tokens < VOCAB, other=-float("inf")))
    largest = tl.max(peaks)
    low = to_key(tl.where(min_p > 0, largest + temperature * tl.log(tl.maximum(min_p, 1e-37)), -float("inf")))
    if top_k > 0:
        low = _highest_key_reaching(top_k, low, logits, largest, 0.0, VOCAB, BLOCK)
    if top_p < 1:
        total = tl.max(_weight_from(logits, low + tl.zeros((4,), tl.int32), largest, 1 / temperature, VOCAB, BLOCK))
        low = _highest_key_reaching(top_p * total, low, logits, largest, 1 / temperature, VOCAB, BLOCK)
    tl.store(cutoffs + row, from_key(low))


def find_cutoffs(logits: Tensor, slots: Tensor, state: SamplerState) -> Tensor:
    logits, (rows, vocab) = dense_rows(logits), logits.shape
    cutoffs = logits.new_empty(rows)
    launch(_find_cutoffs, (rows,), logits, logits.stride(0), slots, state.settings, cutoffs, vocab, 8192, num_warps=32)
    return cutoffs


@triton.jit
def _shift(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (x >> BITS) & ((1 << (64 - BITS)) - 1)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ _shift(x, 30)) * _MIX_A
    x = (x ^ _shift(x, 27)) * _MIX_B
    return x ^ _shift(x, 31)


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    stream = _mix(_mix(seed) + (position.to(tl.int64) + 1) * _GOLDEN)
    bits = _mix(stream + (tokens.to(tl.int64) + 1) * _GOLDEN)
    uniform = tl.minimum((_shift(bits, 24).to(tl.float32) + 0.5) * 2.0**-40, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (0.5 + uniform / 3))  # 1 - uniform would round a small one away
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))


@triton.jit
def _draw_in_blocks(
    logits: tl.tensor,
    stride: int,
    slots: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    cutoffs: tl.tensor,
    winners: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, tokens = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait_and_launch()
    slot = tl.load(slots + row)
    scores = tl.load(logits + row * stride + tokens, tokens < VOCAB, other=0.0)
    if cutoffs is not None:
        scores = tl.where(scores < tl.load(cutoffs + row), -float("inf"), scores)
    temperature = tl.load(settings + slot * _SETTINGS)
    if temperature > 0:
        scores += temperature * _gumbel(tl.load(seeds + slot), tl.load(positions + row), tokens)
    key, token = first_largest(tl.where(tokens < VOCAB, to_key(scores), LOWEST_KEY), tokens)
    winner = winners + 2 * (row * tl.num_programs(1) + tl.program_id(1))
    tl.store(winner, key)
    tl.store(winner + 1, token)


@triton.jit
def _draw_among_blocks(
    winners: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    last_tokens: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCKS_PADDED: tl.constexpr,
    RECORD: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    winners += 2 * (row * BLOCKS + tl.minimum(tl.arange(0, BLOCKS_PADDED), BLOCKS - 1))
    pdl_wait_and_launch()
    slot = tl.load(slots + row).to(tl.int64)
    _, token = first_largest(tl.load(winners), tl.load(winners + 1))
    tl.store(out + row, token)
    if RECORD:
        tl.store(last_tokens + slot, token)
        tl.atomic_add(counts + slot * VOCAB + token, 1, sem="relaxed")


def sample_tokens(
    logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState, cutoffs: Tensor | None, record: bool = True
) -> Tensor:
    logits, (rows, vocab) = dense_rows(logits), logits.shape
    blocks = cdiv(vocab, _BLOCK)
    winners, out = (logits.new_empty(shape, dtype=torch.int32) for shape in ((rows, blocks, 2), (rows,)))
    inputs = logits, logits.stride(0), slots, positions, state.settings, state.seeds, cutoffs
    launch(_draw_in_blocks, (rows, blocks), *inputs, winners, vocab, _BLOCK, pdl=True)
    outputs = state.counts, state.last_tokens, out, vocab, blocks, power_of_two(blocks), record
    launch(_draw_among_blocks, (rows,), winners, slots, *outputs, num_warps=1, pdl=True)
    return out
