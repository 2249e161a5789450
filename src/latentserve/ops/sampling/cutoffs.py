"""The exact cutoff of min-p, top-k and top-p, in two passes over a row of logits and without sorting.

Top-k and top-p ask the same question: which is the highest logit at which the weights from the top reach a goal? For
top-k a token weighs 1, and for top-p its odds. A sample of the row predicts the answer to within a few thousand tokens.
One pass weighs all above that bracket and collects what is inside it, which then fits in registers and is bisected.
The sample decides only the speed: a bracket that misses, or holds too much, is corrected by further passes.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.runtime.launch import cdiv, dense_rows, launch, power_of_two
from latentserve.ops.runtime.numerics import LOG2_E, from_key, to_key
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.sampling.reference import LOWEST_TEMPERATURE, SETTINGS, SamplerState

# Tokens in a tile of the row, in the sample, and at most in a bracket.
BLOCK = 8192
_SETTINGS, _LOWEST_TEMPERATURE = tl.constexpr(len(SETTINGS)), tl.constexpr(LOWEST_TEMPERATURE)
_LOWEST_FINITE = tl.constexpr(-3.4028234663852886e38)
_TOP_BIN, _WIDEST = tl.constexpr(4095), tl.constexpr(200.0)  # the prediction bins this much below the largest logit


@triton.jit
def _tile(logits: tl.tensor, tile: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[BLOCK / 4, 4]. A thread holds whole rows of four, so sums along them are free."""
    tokens = tile * BLOCK + tl.arange(0, BLOCK // 4)[:, None] * 4 + tl.arange(0, 4)
    return tl.load(logits + tokens, tokens < VOCAB, other=-float("inf"))


@triton.jit
def _weights(x: tl.tensor, largest: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """The odds against the likeliest token, or 1 if there is no `sharpness`."""
    if sharpness is None:
        weights = tl.full(x.shape, 1.0, tl.float32)
    else:
        weights = tl.exp2((x - largest) * sharpness)
    return weights


@triton.jit
def _softmax_terms(
    logits: tl.tensor, sharpness: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit, and the sum of all odds."""
    peaks, sums = tl.full((BLOCK // 4,), _LOWEST_FINITE, tl.float32), tl.zeros((BLOCK // 4,), tl.float32)
    for tile in tl.range(tl.cdiv(VOCAB, BLOCK), loop_unroll_factor=2):
        x = _tile(logits, tile, VOCAB, BLOCK)
        higher = tl.maximum(peaks, tl.max(x, 1))
        sums = sums * _weights(peaks, higher, sharpness) + tl.sum(_weights(x, higher[:, None], sharpness), 1)
        peaks = higher
    largest = tl.max(peaks)
    return largest, tl.sum(sums * _weights(peaks, largest, sharpness))


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low | high) - ((low ^ high) >> 1)  # rounds up, and cannot overflow


@triton.jit
def _bisect(keys: tl.tensor, weights: tl.tensor, goal: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The highest key up to `high` from which the weights reach the goal, or else `low`."""
    while low < high:
        middle = _middle(low, high)
        reached = tl.sum(tl.where(keys >= middle, weights, 0)) >= goal
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low


@triton.jit
def _predict(
    logits: tl.tensor,
    goal: tl.tensor,
    low: tl.tensor,
    largest: tl.tensor,
    sharpness: tl.tensor,
    total: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The first and last key of a bracket that fills about four fifths of a block."""
    RATIO: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    MARGIN: tl.constexpr = BLOCK * 2 // (5 * RATIO)  # in ranks of the sample
    tokens = tl.arange(0, BLOCK) // 4 * (4 * RATIO) + tl.arange(0, BLOCK) % 4
    x = tl.load(logits + tokens, tokens < VOCAB, other=-float("inf"))
    bottom = tl.min(tl.where(x >= tl.maximum(from_key(low), largest - _WIDEST), x, largest))
    step = tl.maximum((largest - bottom) / _TOP_BIN, 1e-30)
    bins = tl.where(x >= bottom, (x - bottom) * (1 / step), -1.0).to(tl.int32)
    lowest, highest = tl.full((), 0, tl.int32), tl.full((), _TOP_BIN, tl.int32)
    if sharpness is None:
        rank = (goal / RATIO).to(tl.int32)
    else:
        # A sample says little about the few likeliest tokens, and much about the rest. So it estimates the odds below
        # a bin, and the known total gives those above.
        weights = RATIO * _weights(x, largest, sharpness)
        unsampled = total - tl.sum(weights)
        goal = goal * (unsampled + tl.sum(tl.where(bins >= 0, weights, 0.0))) - unsampled
        rank = tl.sum((bins >= _bisect(bins, weights, goal, lowest, highest)).to(tl.int32))
    first_bin, first, last = _bisect(bins, 1, rank + MARGIN, lowest, highest), low, to_key(largest)
    if rank > MARGIN:
        last = tl.minimum(to_key(bottom + step * (_bisect(bins, 1, rank - MARGIN, first_bin, highest) + 1)), last)
    if first_bin > 0:
        first = tl.maximum(tl.minimum(to_key(bottom + step * first_bin), last), low)
    return first, tl.maximum(last, first)


@triton.jit
def _weigh(
    logits: tl.tensor,
    floor: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    largest: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The weight from `floor` on, from `first` on, and above `last`.

    Also, for each of a block's places, a bit for each tile whose logit there is in the bracket.
    """
    kept = tl.zeros((BLOCK // 4,), tl.float32)
    reach, above, inside = kept, kept, tl.zeros((BLOCK // 4, 4), tl.int32)
    for tile in tl.range(tl.cdiv(VOCAB, BLOCK), loop_unroll_factor=2):
        x = _tile(logits, tile, VOCAB, BLOCK)
        weights = _weights(x, largest, sharpness)
        kept += tl.sum(tl.where(x >= floor, weights, 0.0), 1)
        reach += tl.sum(tl.where(x >= first, weights, 0.0), 1)
        above += tl.sum(tl.where(x > last, weights, 0.0), 1)
        inside = tl.where((x >= first) & ~(x > last), inside | (1 << tile), inside)
    return tl.sum(kept), tl.sum(reach), tl.sum(above), tl.reshape(inside, (BLOCK,))


@triton.jit
def _count_bits(bits: tl.tensor) -> tl.tensor:
    bits = (bits & 0x55555555) + ((bits >> 1) & 0x55555555)
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return (((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def _collect(logits: tl.tensor, inside: tl.tensor, counts: tl.tensor, scratch: tl.tensor) -> tl.tensor:
    """The logits that `inside` marks, as one block that is padded with -inf."""
    BLOCK: tl.constexpr = inside.shape[0]
    lanes, places = tl.arange(0, BLOCK), tl.cumsum(counts, 0) - counts
    for _ in range(tl.max(counts)):
        lowest = inside & -inside
        tile = ((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127  # its exponent
        tl.store(scratch + places, tile * BLOCK + lanes, inside != 0)
        inside, places = inside ^ lowest, places + 1
    held = lanes < tl.sum(counts)
    tl.debug_barrier()
    return tl.load(logits + tl.load(scratch + lanes, held, other=0), held, other=-float("inf"))


@triton.jit
def _cutoff(
    logits: tl.tensor,
    setting: tl.tensor,
    low: tl.tensor,
    largest: tl.tensor,
    sharpness: tl.tensor,
    total: tl.tensor,
    scratch: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The key of top-k's cutoff among the logits from `low` on, or with `sharpness` that of top-p.

    Also returns the last bracket's logits, and whether they include all that are kept.
    """
    floor, high = from_key(low), to_key(largest)
    first, last = _predict(logits, setting, low, largest, sharpness, total, VOCAB, BLOCK)
    x, whole = tl.full((BLOCK,), -float("inf"), tl.float32), low != low
    while low < high:
        sums = _weigh(logits, floor, from_key(first), from_key(last), largest, sharpness, VOCAB, BLOCK)
        kept, reach, above, inside = sums
        goal = tl.minimum(setting, kept) if sharpness is None else tl.maximum(setting * kept, 1.0)
        if above >= goal:
            low = last + 1
        elif reach < goal:
            high = first - 1
        else:
            low, high, counts = first, last, _count_bits(inside)
            if tl.sum(counts) <= BLOCK:
                x, whole = _collect(logits, inside, counts, scratch), above == 0
                low = _bisect(to_key(x), _weights(x, largest, sharpness), goal - above, low, high)
                high = low
        first, last = _middle(low, high), high
    return low, x, whole


@triton.jit
def _find_cutoffs(
    logits: tl.tensor,
    stride: int,
    slots: tl.tensor,
    settings: tl.tensor,
    scratch: tl.tensor,
    cutoffs: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_launch()
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    scratch += row * BLOCK
    settings += tl.load(slots + row) * _SETTINGS
    temperature = tl.maximum(tl.load(settings), _LOWEST_TEMPERATURE)
    top_k, top_p, min_p = tl.load(settings + 1), tl.load(settings + 2), tl.load(settings + 3)
    sharpness = LOG2_E / temperature
    largest, total = _softmax_terms(logits, sharpness, VOCAB, BLOCK)
    floor = tl.where(min_p > 0, largest + temperature * tl.log(tl.maximum(min_p, 1e-37)), _LOWEST_FINITE)
    low = to_key(tl.maximum(floor, _LOWEST_FINITE))
    if top_k > 0:
        low, x, whole = _cutoff(logits, top_k, low, largest, None, total, scratch, VOCAB, BLOCK)
        if whole & (top_p < 1):
            odds = tl.where(x >= from_key(low), _weights(x, largest, sharpness), 0.0)
            low, top_p = _bisect(to_key(x), odds, tl.maximum(top_p * tl.sum(odds), 1.0), low, to_key(largest)), 1.0
    if top_p < 1:
        low = _cutoff(logits, top_p, low, largest, sharpness, total, scratch, VOCAB, BLOCK)[0]
    tl.store(cutoffs + row, from_key(low))


def find_cutoffs(logits: Tensor, slots: Tensor, state: SamplerState) -> Tensor:
    logits, (rows, vocab) = dense_rows(logits), logits.shape
    block = max(BLOCK, power_of_two(cdiv(vocab, 32)))  # a tile is a bit of an int32
    scratch, cutoffs = slots.new_empty(rows, block), logits.new_empty(rows)
    inputs = logits, logits.stride(0), slots, state.settings
    launch(_find_cutoffs, (rows,), *inputs, scratch, cutoffs, vocab, block, pdl=True, num_warps=16)
    return cutoffs
