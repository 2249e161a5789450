"""Attention's inputs and output where one vector is both key and value, and the window of the latest such vectors.

Decode spans write to a ring before they read it, within a kernel that has the rows at hand. So a ring has room for a
decode span beside the rows that are looked back on. Prefill spans read it first, and end with `keep_last_rows`.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.rope.reference import Rope, rotate
from latentserve.ops.runtime.dispatch import operation, to_device
from latentserve.ops.sparse.reference import Selection
from latentserve.protocol.step import DECODE_SPAN


def ring_history(reach: int) -> int:
    """The rows that a ring must hold if a token reads the last `reach`, its own included."""
    return reach - 1 + DECODE_SPAN


def rotate_end(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    """Reference: rotate the last values of x, [tokens, ..., head_dim]."""
    rope_dim = 2 * len(rope.frequencies)
    return torch.cat([x[..., :-rope_dim], rotate(x[..., -rope_dim:], positions, rope)], -1)


def keep_decode_rows(ring: Tensor, rows: Tensor, batch: Batch) -> None:
    """Reference: write the decode spans' part of rows, [tokens, width], to the ring."""
    real = (batch.decode_slots() >= 0).nonzero()[:, 0]
    ring[batch.token_slots[real], batch.positions[real] % ring.shape[1]] = rows[real]


def look_back(ring: Tensor, rows: Tensor, batch: Batch, reach: int, absent: float) -> Tensor:
    """Reference: each token's row of [tokens, width] and those before it, newest first: [tokens, reach, width].

    Padding and the places before position 0 are `absent`. The decode spans' rows also go to the ring.
    """
    out = rows.new_full((len(rows), reach, rows.shape[1]), absent)
    for span in batch.host_spans():
        before = torch.arange(span.start - reach + 1, span.start, device=ring.device)
        old = torch.where(before[:, None] < 0, absent, ring[span.slot, before % ring.shape[1]])
        out[span.rows] = torch.cat([old, rows[span.rows]]).unfold(0, reach, 1).flip(2).mT
    keep_decode_rows(ring, rows, batch)
    return out


@operation(kernel="latentserve.ops.compress.window_kernels:prepare_heads")
def prepare_heads(
    q: Tensor, kv: Tensor, norm: Norm, rope: Rope, ring: Tensor, batch: Batch, head_norm: bool = True
) -> Tensor:
    """Rotate q, [tokens, heads, head_dim], in place; with `head_norm`, after a norm without a weight.

    Returns kv, [tokens, head_dim], normalised and rotated. The decode spans' rows of that also go to the ring.
    """
    heads = torch.rms_norm(q.float(), q.shape[-1:], eps=norm.eps) if head_norm else q.float()
    q.copy_(rotate_end(heads, batch.positions, rope))
    keys = rotate_end(rms_norm.reference(kv.float(), norm), batch.positions, rope).to(kv.dtype)
    keep_decode_rows(ring, keys, batch)
    return keys


@operation(kernel="latentserve.ops.compress.window_kernels:rotate_back")
def rotate_back(attended: Tensor, positions: Tensor, rope: Rope) -> None:
    """Values were rotated with their keys. Undo the query's own angle, in place, to leave only the distances."""
    attended.copy_(rotate_end(attended, -positions, rope))


@operation(kernel="latentserve.ops.compress.window_kernels:select_ring_rows")
def select_ring_rows(batch: Batch, window: int, capacity: int) -> Selection:
    """Each decode token's window, oldest row first, in a ring that is flattened to [slots * capacity, head_dim]."""
    decode_tokens = batch.num_decode_tokens
    slots, positions = batch.token_slots[:decode_tokens], batch.positions[:decode_tokens]
    counts = torch.where(slots < 0, 0, (positions + 1).clamp(max=window))
    seen = (positions + 1 - counts)[:, None] + torch.arange(window, device=slots.device)
    rows = slots.clamp(min=0)[:, None] * capacity + seen % capacity
    firsts = torch.arange(decode_tokens, device=slots.device) * window
    return Selection(rows.flatten().int(), torch.stack([firsts, counts], 1).int())


def decode_windows(batch: Batch, window: int, capacity: int) -> Selection:
    """`select_ring_rows`, once for all layers."""
    return batch.once(("ring rows", window), lambda: select_ring_rows(batch, window, capacity))


def share_windows(batch: Batch, ends: Tensor, window: int, block: int, capacity: int) -> None:
    """From now on in this batch, a token sees its whole block, which ends at `ends`, and the window before that."""
    batch.once(
        ("ring rows", window), lambda: select_ring_rows(replace(batch, positions=ends), window + block, capacity)
    )


def prefill_windows(ring: Tensor, keys: Tensor, batch: Batch, window: int) -> tuple[CacheRows, Selection]:
    """What the prefill spans' tokens see: a copy of each span's ring, followed by this step's keys."""
    capacity, decode_tokens = ring.shape[1], batch.num_decode_tokens

    def plan() -> Selection:
        rows, ranges, listed = [], [], 0
        for index, span in enumerate(batch.prefill_spans):
            old = np.arange(max(span.start - window + 1, 0), span.start)
            new = np.arange(span.length)
            first_new = len(batch.prefill_spans) * capacity + span.row - decode_tokens
            rows += [index * capacity + old % capacity, first_new + new]
            counts = np.minimum(span.start + new + 1, window)
            ranges.append(np.stack([listed + len(old) + new + 1 - counts, counts], 1))
            listed += len(old) + span.length
        return Selection(*(to_device(np.concatenate(each), ring.device) for each in (rows, ranges)))

    rows = torch.cat([*(ring[span.slot] for span in batch.prefill_spans), keys[decode_tokens:]])
    return CacheRows(rows), batch.once(("prefill windows", window, capacity), plan)


@operation(kernel="latentserve.ops.compress.window_kernels:copy_to_ring")
def copy_to_ring(rows: Tensor, sources: Tensor, ring: Tensor, targets: Tensor) -> None:
    """`sources` and `targets` are int64. The targets count the rows of all slots, and differ."""
    ring.flatten(0, 1).index_copy_(0, targets, rows.index_select(0, sources))


def keep_last_rows(ring: Tensor, rows: Tensor, batch: Batch) -> None:
    """Write as many as fit of each prefill span's last rows, out of [tokens, width], to the ring.

    A cut's snapshot gets the last rows before the cut.
    """
    capacity = ring.shape[1]

    def plan() -> tuple[Tensor, Tensor]:
        sources, targets = [], []
        to_snapshots = [before._replace(slot=snapshot) for before, _, snapshot in batch.cut_spans()]
        for span in batch.prefill_spans + to_snapshots:
            kept = np.arange(max(span.length - capacity, 0), span.length)
            sources.append(span.row + kept)
            targets.append(span.slot * capacity + (span.start + kept) % capacity)
        source, target = (to_device(np.concatenate(each), ring.device, torch.int64) for each in (sources, targets))
        return source, target

    if batch.prefill_spans:
        sources, targets = batch.once(("last rows", capacity), plan)
        copy_to_ring(rows, sources, ring, targets)
