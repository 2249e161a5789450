"""Which tokens a program of the experts' GEMMs multiplies. A pair is `token * choices + choice`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.gemm.tiles import ANY, Table, pick
from latentserve.ops.runtime.launch import launch
from latentserve.ops.runtime.pdl import pdl_wait_and_launch

UNSORTED_TOKENS = 16  # they fit the smallest tile, so a program finds its expert's among the ids, which saves a launch
_SORTING: Table[tuple[int, int]] = [(64, (64, 2)), (512, (512, 16)), (ANY, (2048, 16))]  # by tokens: block, warps


class Assignment(NamedTuple):
    experts: int
    ids: Tensor  # [tokens, choices] int32
    counts: Tensor | None  # [experts] int32, if the pairs are sorted
    members: Tensor | None  # [experts, tokens] int32: each expert's pairs
    slots: Tensor | None  # [experts] int32: see `Experts.fetch`

    def blocks(self, tokens: int, tile_tokens: int) -> int:
        """How many values `index` takes."""
        pairs = tokens * self.ids.shape[1]
        return pairs if self.counts is None else min(self.experts, pairs) + pairs // tile_tokens


@triton.jit
def _sorted_block(
    index: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The index-th block of pairs: its expert (`EXPERTS` or more if there is none), its pairs, and which are real."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.load(counts + experts, experts < EXPERTS, other=0)
    blocks = tl.cdiv(sizes, BLOCK_M)
    before = tl.cumsum(blocks, 0) <= index
    expert = tl.sum(before.to(tl.int32))
    offsets = (index - tl.sum(tl.where(before, blocks, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    real = offsets < tl.sum(tl.where(experts == expert, sizes, 0))
    return expert, tl.load(members + expert * tokens + offsets, real, other=0), real


@triton.jit
def _unsorted_block(
    index: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Likewise, with a row for each token. `index` is a pair, and an expert's first pair stands for all of them."""
    token, choice = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, triton.next_power_of_2(CHOICES))[None, :]
    expert, every = tl.load(ids + index), token * CHOICES + choice
    chosen = tl.load(ids + every, (token < tokens) & (choice < CHOICES), other=-1)
    pairs = tl.min(tl.where(chosen == expert, every, BLOCK_M * CHOICES), 1)
    real = pairs < BLOCK_M * CHOICES
    return tl.where((expert >= 0) & (tl.min(pairs) == index), expert, EXPERTS), tl.where(real, pairs, 0), real


@triton.jit
def find_block(
    index: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    if counts is None:
        expert, pairs, real = _unsorted_block(index, ids, tokens, EXPERTS, CHOICES, BLOCK_M)
    else:
        expert, pairs, real = _sorted_block(index, counts, members, tokens, EXPERTS, BLOCK_M)
    return expert, pairs.to(tl.int64), real


@triton.jit(do_not_specialize=["tokens"])
def _assign(
    ids: tl.tensor, counts: tl.tensor, members: tl.tensor, tokens: int, CHOICES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A token chooses an expert at most once, so the places are counted over tokens and not over pairs."""
    expert, count = tl.program_id(0), 0
    pdl_wait_and_launch()
    for start in range(0, tokens, BLOCK):
        token, own = start + tl.arange(0, BLOCK), tl.full([BLOCK], -1, tl.int32)
        for choice in tl.static_range(CHOICES):
            pair = token * CHOICES + choice
            own = tl.where(tl.load(ids + pair, token < tokens, other=-1) == expert, pair, own)
        found = (own >= 0).to(tl.int32)
        tl.store(members + expert * tokens + count + tl.cumsum(found, 0) - 1, own, own >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


def assign(ids: Tensor, experts: int, slots: Tensor | None) -> Assignment:
    tokens = ids.shape[0]
    if tokens <= UNSORTED_TOKENS:
        return Assignment(experts, ids, None, None, slots)
    counts, members = ids.new_empty(experts), ids.new_empty(experts, tokens, dtype=torch.int32)
    block, warps = pick(_SORTING, tokens)
    launch(_assign, (experts,), ids, counts, members, tokens, ids.shape[1], block, num_warps=warps, pdl=True)
    return Assignment(experts, ids, counts, members, slots)
