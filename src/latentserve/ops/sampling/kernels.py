"""Penalties, and sampling by the Gumbel-max trick."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.runtime.launch import cdiv, dense_rows, launch, power_of_two
from latentserve.ops.runtime.numerics import LOG2_E, LOWEST_KEY, first_largest, from_key, to_key
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.sampling.reference import GOLDEN, IN_PROMPT, MIX_A, MIX_B, SETTINGS, SamplerState

_BLOCK = 2048
_SETTINGS, _IN_PROMPT = tl.constexpr(len(SETTINGS)), tl.constexpr(IN_PROMPT)
_GOLDEN, _MIX_A, _MIX_B = tl.constexpr(GOLDEN), tl.constexpr(MIX_A), tl.constexpr(MIX_B)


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
def _shift(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (x >> BITS) & ((1 << (64 - BITS)) - 1)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ _shift(x, 30)) * _MIX_A
    x = (x ^ _shift(x, 27)) * _MIX_B
    return x ^ _shift(x, 31)


@triton.jit
def _random_bits(stream: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return _mix(stream + (tokens.to(tl.int64) + 1) * _GOLDEN)


@triton.jit
def _gumbel(bits: tl.tensor) -> tl.tensor:
    uniform = tl.minimum((_shift(bits, 24).to(tl.float32) + 0.5) * 2.0**-40, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (0.5 + uniform / 3))  # 1 - uniform would round a small one away
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))


@triton.jit
def _gumbel_bound(bits: tl.tensor) -> tl.tensor:
    """A cheap upper bound: the noise is below -log(uniform), and a float's bits are at most its logarithm, scaled."""
    uniform = _shift(bits, 33).to(tl.int32).to(tl.float32)  # times 2 ** 31, rounded down
    return (127 + 31.001 - uniform.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23) * (1 / LOG2_E)


@triton.jit
def _beats(key: tl.tensor, token: tl.tensor, other_key: tl.tensor, other_token: tl.tensor) -> tl.tensor:
    return (key > other_key) | ((key == other_key) & (token < other_token))


@triton.jit
def _nan_wins(x: tl.tensor) -> tl.tensor:
    """So the search for the best token also finds a broken row, with no reduction of its own."""
    return tl.where(x == x, x, float("inf"))


@triton.jit
def _sample_in_blocks(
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
    logits += row * stride
    cutoff = -float("inf") if cutoffs is None else tl.load(cutoffs + row)
    scores = _nan_wins(tl.load(logits + tokens, tokens < VOCAB, other=-float("inf")))
    scores = tl.where(scores < cutoff, -float("inf"), scores)
    temperature = tl.load(settings + slot * _SETTINGS)
    if temperature > 0:
        # Exact noise would be most of the work, so only tokens whose bound can still win get it: usually one.
        stream = _mix(_mix(tl.load(seeds + slot)) + (tl.load(positions + row).to(tl.int64) + 1) * _GOLDEN)
        bounds = to_key(scores + temperature * _gumbel_bound(_random_bits(stream, tokens)))
        key, token = to_key(tl.full((), -float("inf"), tl.float32)), tl.program_id(1) * BLOCK
        bound, rival = first_largest(bounds, tokens)
        while _beats(bound, rival, key, token):
            exact = to_key(_nan_wins(tl.load(logits + rival)) + temperature * _gumbel(_random_bits(stream, rival)))
            if _beats(exact, rival, key, token):
                key, token = exact, rival
            bounds = tl.where(tokens == rival, LOWEST_KEY, bounds)
            bound, rival = first_largest(bounds, tokens)
    else:
        key, token = first_largest(tl.where(tokens < VOCAB, to_key(scores), LOWEST_KEY), tokens)
    winner = winners + 2 * (row * tl.num_programs(1) + tl.program_id(1))
    tl.store(winner, key)
    tl.store(winner + 1, token)


@triton.jit
def _sample_among_blocks(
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
    key, token = first_largest(tl.load(winners), tl.load(winners + 1))
    tl.store(out + row, token)
    tl.store(out + tl.num_programs(0) + row, (tl.abs(from_key(key)) == float("inf")).to(tl.int32))
    if RECORD:
        tl.store(last_tokens + slot, token)
        tl.atomic_add(counts + slot * VOCAB + token, 1, sem="relaxed")


def sample_tokens(
    logits: Tensor, slots: Tensor, positions: Tensor, state: SamplerState, cutoffs: Tensor | None, record: bool = True
) -> Tensor:
    logits, (rows, vocab) = dense_rows(logits), logits.shape
    blocks = cdiv(vocab, _BLOCK)
    winners, out = (logits.new_empty(shape, dtype=torch.int32) for shape in ((rows, blocks, 2), (2, rows)))
    inputs = logits, logits.stride(0), slots, positions, state.settings, state.seeds, cutoffs
    launch(_sample_in_blocks, (rows, blocks), *inputs, winners, vocab, _BLOCK, pdl=True)
    outputs = state.counts, state.last_tokens, out, vocab, blocks, power_of_two(blocks), record
    launch(_sample_among_blocks, (rows,), winners, slots, *outputs, num_warps=1, pdl=True)
    return out
