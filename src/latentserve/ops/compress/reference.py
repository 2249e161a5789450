"""Pooling each block of `ratio` tokens into one cached entry."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.batch import Batch, Span
from latentserve.ops.compress.window import keep_decode_rows, rotate_end
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.rope.reference import Rope
from latentserve.ops.runtime.dispatch import operation
from latentserve.ops.sparse.reference import Selection


class Pooling(NamedTuple):
    """Each channel of an entry is a mean of its tokens' values, weighted by the softmax of their gates.

    An entry that reaches over two blocks takes the first half of the previous block's channels, and the second half
    of its own block's.
    """

    gate_bias: Tensor  # [ratio, blocks * head_dim] float32, by a token's place in its block
    norm: Norm | None = None  # of an entry. Without one, an entry has one block and is not rotated either.
    rope: Rope | None = None  # an entry is rotated by the first position of its own block

    @property
    def ratio(self) -> int:
        return len(self.gate_bias)

    @property
    def head_dim(self) -> int:
        return self.gate_bias.shape[1] if self.norm is None else len(self.norm.weight)

    @property
    def blocks(self) -> int:
        return self.gate_bias.shape[1] // self.head_dim


@operation(kernel="latentserve.ops.compress.kernels:compress")
def compress(inputs: Tensor, pooling: Pooling, ring: Tensor, entries: CacheRows, batch: Batch) -> None:
    """Cache an entry for each block that this step completes.

    inputs: [tokens, 2 * blocks * head_dim] float32, values and then gates. Earlier steps' inputs come from the ring,
    and the decode spans' are added to it.
    """
    ratio = pooling.ratio
    for span in batch.host_spans():
        first, last = span.start // ratio, span.end // ratio
        if first < last:
            pooled = _pool(_block_inputs(inputs, ring, span, pooling), pooling, first)
            if pooling.norm is not None and pooling.rope is not None:
                starts = torch.arange(first, last, device=inputs.device) * ratio
                pooled = rotate_end(rms_norm.reference(pooled, pooling.norm), starts, pooling.rope)
            entries.write(batch.context_rows(span, ratio)[first:], [pooled])
    keep_decode_rows(ring, inputs, batch)


@operation(kernel="latentserve.ops.compress.kernels:select_all_entries")
def select_all_entries(batch: Batch, ratio: int) -> Selection:
    """For each token, the entries of all blocks that end at or before it. A slot's tokens share one list."""
    most = batch.max_context // ratio + 1
    rows = batch.page_table.new_zeros(len(batch.page_table), most)
    for span in batch.host_spans():
        rows[span.slot, : span.end // ratio] = batch.context_rows(span, ratio).int()
    slots = batch.token_slots
    counts = torch.where(slots < 0, 0, (batch.positions + 1) // ratio)
    return Selection(rows.flatten(), torch.stack([slots.clamp(min=0) * most, counts], 1))


@operation(kernel="latentserve.ops.compress.kernels:select_pooled_tokens")
def select_pooled_tokens(entries: Selection, batch: Batch, ratio: int, k: int) -> Selection:
    """The tokens of each token's entries, of which it has up to `k`, and then those of its unfinished block.

    A page holds whole blocks, so the tokens of the entry in row r are in the rows from r * ratio on.
    """
    first, count = entries.ranges.long().unbind(1)
    places = torch.arange(k + 1, device=count.device)
    blocks = entries.rows[(first[:, None] + places).clamp(max=len(entries.rows) - 1)]
    blocks = torch.where(places < count[:, None], blocks, batch.cache_rows[:, None] // ratio)
    rows = blocks[..., None] * ratio + torch.arange(ratio, device=count.device)
    counts = torch.where(batch.token_slots < 0, 0, count * ratio + (batch.positions + 1) % ratio)
    firsts = torch.arange(len(count), device=count.device) * (k + 1) * ratio
    return Selection(rows.flatten().int(), torch.stack([firsts, counts], 1).int())


def _block_inputs(inputs: Tensor, ring: Tensor, span: Span, pooling: Pooling) -> Tensor:
    """[blocks, ratio, values or gates, channels] of all that the span's entries pool; zeros before position 0."""
    ratio = pooling.ratio
    begin = (span.start // ratio + 1 - pooling.blocks) * ratio
    old = ring[span.slot, torch.arange(max(begin, 0), span.start, device=ring.device) % ring.shape[1]]
    rows = functional.pad(torch.cat([old, inputs[span.rows]]), (0, 0, max(-begin, 0), 0))
    return rows[: span.end // ratio * ratio - begin].view(-1, ratio, 2, pooling.gate_bias.shape[1])


def _pool(blocks: Tensor, pooling: Pooling, first_entry: int) -> Tensor:
    values, gates = blocks[:, :, 0], blocks[:, :, 1] + pooling.gate_bias
    if pooling.blocks == 2:
        if first_entry == 0:
            gates[0] = -torch.inf
        head_dim = pooling.head_dim
        values, gates = (torch.cat([each[:-1, :, :head_dim], each[1:, :, head_dim:]], 1) for each in (values, gates))
    return (values * gates.softmax(1)).sum(1)
