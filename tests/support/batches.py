"""Batches for operations that are tested without an engine."""

import torch

from latentserve.ops.batch import Batch, Span
from latentserve.ops.embedding.reference import locate_tokens
from latentserve.protocol.step import DECODE_SPAN


def pages_needed(spans, page_size=64):
    return sum(-(-(start + length) // page_size) for start, length in spans)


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
