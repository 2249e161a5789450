"""Batches for operations that are tested without an engine."""

from dataclasses import fields

import torch

from latentserve.ops.batch import Batch, Span
from latentserve.ops.embedding.reference import locate_tokens
from latentserve.protocol.step import DECODE_SPAN
from latentserve.runner.piecewise import copy_inputs


def pages_needed(spans, page_size=64):
    return sum(-(-(start + length) // page_size) for start, length in spans)


def as_pieces_see(batch, leave_gap=None, size=None):
    """Only a piecewise graph's inputs, padded to `size`. By default a gap runs at once, on the real rows."""
    tokens = len(batch.token_ids)
    names = ("token_ids", "positions", "token_slots", "given_decode_slots")
    inputs = {name: batch.token_ids.new_zeros(size or tokens) for name in names}
    padded = Batch(**{field.name: inputs.get(field.name) for field in fields(batch)})
    padded.leave_gap = leave_gap or (lambda work, rows: work(batch, *(each[:tokens] for each in rows)))
    copy_inputs(batch, padded)
    return padded


def make_batch(spans, device, *, padding=0, page_size=64, first_page=0):
    """spans: (cached length, new tokens), the short ones first. Slots and pages are shuffled.

    It uses slots below `len(spans)` and `pages_needed(spans)` pages from `first_page` on. `padding` adds that many
    padding tokens and spans, as a CUDA graph would.
    """
    slots, pages = torch.randperm(len(spans)).tolist(), torch.randperm(pages_needed(spans, page_size)) + first_page
    columns = -(-max(start + length for start, length in spans) // (16 * page_size)) * 16
    table, placed, positions, token_slots = torch.zeros(len(spans), columns, dtype=torch.int32), [], [], []
    for slot, (start, length) in zip(slots, spans, strict=True):
        count = pages_needed([(start, length)], page_size)
        table[slot, :count], pages = pages[:count], pages[count:]
        placed.append(Span(slot, start, length, len(positions)))
        positions += range(start, start + length)
        token_slots += [slot] * length
    prefill_spans = [span for span in placed if span.length > DECODE_SPAN]
    assert placed[len(placed) - len(prefill_spans) :] == prefill_spans and not (padding and prefill_spans)

    def tensor(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    positions, token_slots, table = (
        tensor(positions + [0] * padding),
        tensor(token_slots + [-1] * padding),
        table.to(device),
    )
    token_ids, rows = locate_tokens.reference(positions * 0, positions, token_slots, tensor(slots), table, page_size)
    return Batch(
        token_ids=token_ids,
        positions=positions,
        token_slots=token_slots,
        cache_rows=rows,
        spans=tensor(placed + [Span(0, 0, 0, 0)] * padding),
        page_table=table,
        page_size=page_size,
        num_decode_spans=len(placed) - len(prefill_spans) + padding,
        num_decode_tokens=prefill_spans[0].row if prefill_spans else len(positions),
        prefill_spans=prefill_spans,
        max_context=max(span.end for span in placed),
    )
