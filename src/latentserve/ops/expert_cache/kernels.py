"""The expert cache's two kernels. The second reads pinned memory itself, so a graph needs no help from the host."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.expert_cache.reference import MARGIN, MEMORY, MOST_OF_MEMORY, Misses, Regions
from latentserve.ops.runtime.launch import cdiv, launch, power_of_two
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.runtime.policy import policy

# A program on each multiprocessor has this much in flight. The bus needs about 100 KiB in all to stay busy.
_CHUNK_BYTES = 16384
_COMPARISONS = 8192  # of an id with an expert, at once


@triton.jit(do_not_specialize=["pairs"])
def _find_misses(
    ids: tl.tensor,
    pairs: int,
    slots: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    moves: tl.tensor,
    totals: tl.tensor,
    AWAY: tl.constexpr,
    ROUTED: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    MOST_COUNTED: tl.constexpr,
    MARGIN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert = tl.arange(0, PADDED)
    real = expert < ROUTED
    pdl_wait_and_launch()
    slot, score = tl.load(slots + expert, real, other=0), tl.load(scores + expert, real, other=0.0)
    matches = tl.zeros((BLOCK, PADDED), tl.int32)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        matches += (tl.load(ids + pair, pair < pairs, other=-1)[:, None] == expert[None, :]).to(tl.int32)
    uses = tl.where(real, tl.sum(matches, 0), 0)
    choices = tl.sum(uses).to(tl.float32)
    counted = tl.minimum(choices, MOST_COUNTED)
    score = score * (1 - counted / WINDOW) + uses.to(tl.float32) * (counted / tl.maximum(choices, 1.0))

    missed, idle = (uses > 0) & (slot < 2 * AWAY), (uses == 0) & (slot >= 2 * AWAY)
    high, low = tl.max(tl.where(missed, score, -1.0)), tl.min(tl.where(idle, score, 1e9))
    best = tl.min(tl.where(missed & (score == high), expert, PADDED))
    worst = tl.min(tl.where(idle & (score == low), expert, PADDED))
    swaps = (high > low) & ((high - low) * (high - low) > MARGIN * (high + low)) & (best < PADDED) & (worst < PADDED)
    both = swaps & ((expert == best) | (expert == worst))
    moved = tl.where(both, tl.sum(tl.where(both, slot, 0)) - slot, slot)
    move = moves + 2 * (tl.cumsum(missed.to(tl.int32), 0) - 1)
    needed, absent = tl.sum((uses > 0).to(tl.int32)), tl.sum(missed.to(tl.int32))

    tl.debug_barrier()  # several warps may load the same entry, and only one stores it
    tl.store(scores + expert, score, real)
    tl.store(slots + expert, moved, both)
    tl.store(move, slot % AWAY, missed)
    tl.store(move + 1, moved, missed)
    tl.store(count, absent)
    tl.atomic_add(totals, needed.to(tl.int64), sem="relaxed")
    tl.atomic_add(totals + 1, (needed - absent).to(tl.int64), sem="relaxed")


def find_misses(ids: Tensor, slots: Tensor, scores: Tensor, misses: Misses) -> None:
    routed, padded = len(scores), power_of_two(len(scores))
    launch(
        _find_misses,
        (1,),
        *(ids, ids.numel(), slots, scores, *misses, len(misses.moves), routed, padded),
        *(float(MEMORY * routed), MOST_OF_MEMORY * MEMORY * routed, MARGIN, max(min(_COMPARISONS // padded, 64), 2)),
        num_warps=4,
        pdl=True,
    )


@triton.jit
def _copy_chunk(
    source: tl.tensor, target: tl.tensor, chunk: tl.tensor, evicts: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    offsets = chunk * CHUNK + tl.arange(0, CHUNK)
    inside = offsets < WIDTH
    arriving = tl.load(source + offsets, inside)
    if evicts:  # the bus has a lane for each direction, so the write-back travels beside the other chunks' reads
        leaving = tl.load(target + offsets, inside)
        tl.debug_barrier()
        tl.store(source + offsets, leaving, inside)
    tl.store(target + offsets, arriving, inside)


@triton.jit
def _copy_misses(
    host: tl.tensor,
    pool: tl.tensor,
    count: tl.tensor,
    moves: tl.tensor,
    WIDTHS: tl.constexpr,
    IN_POOL: tl.constexpr,
    IN_HOST: tl.constexpr,
    REGIONS: tl.constexpr,
    STAGING: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    pdl_wait_and_launch()
    for item in range(tl.program_id(0), tl.load(count) * CHUNKS, tl.num_programs(0)):
        move, chunk = moves + 2 * (item // CHUNKS), item % CHUNKS
        place, slot = tl.load(move).to(tl.int64), tl.load(move + 1).to(tl.int64)
        for region in tl.static_range(REGIONS):
            if (chunk >= 0) & (chunk * CHUNK < WIDTHS[region]):
                source = host + (place * WIDTHS[region] + IN_HOST[region])
                target = pool + (slot * WIDTHS[region] + IN_POOL[region])
                _copy_chunk(source, target, chunk, slot >= STAGING, WIDTHS[region], CHUNK)
            chunk -= (WIDTHS[region] + CHUNK - 1) // CHUNK


def copy_misses(host: Tensor, pool: Tensor, regions: Regions, misses: Misses) -> None:
    chunks = sum(cdiv(width, _CHUNK_BYTES) for width in regions.widths)
    launch(
        _copy_misses,
        (policy().multiprocessors,),
        *(host, pool, misses.number, misses.moves, *regions, len(regions.widths), 2 * len(misses.moves)),
        *(chunks, _CHUNK_BYTES),
        num_warps=8,
        num_stages=1,
        pdl=True,
    )
