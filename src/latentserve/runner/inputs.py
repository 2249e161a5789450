"""A step's numbers, packed so that one copy takes them to the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from latentserve.ops.batch import Batch, Span
from latentserve.ops.embedding.reference import locate_tokens
from latentserve.protocol.step import DECODE_SPAN, Cut, Work


class Shape(NamedTuple):
    """How much room a packed step has. A graph's shape is larger than most steps that it runs."""

    tokens: int
    spans: int

    def sections(self) -> list[slice]:
        """Token ids, positions and slots; spans; the rows, slots and positions at which a token is sampled."""
        sections, start = [], 0
        for size in (*[self.tokens] * 3, 4 * self.spans, *[self.spans] * 3):
            sections.append(slice(start, start + size))
            start += -(-size // 4) * 4  # kernels are compiled for pointers aligned to 16 bytes
        return sections


Run = tuple[int, int, int, int]  # a sequence's rows of logits, as `accept` takes them


class SampleRows(NamedTuple):
    """The rows of a batch from which tokens are sampled. Each tensor is [rows] int32."""

    work: list[Work]  # of each row
    batch_rows: Tensor
    slots: Tensor
    positions: Tensor
    token_ids: Tensor | None = None  # each row's input; only with speculation, like `runs`
    runs: Sequence[Run] = ()


class Outline(NamedTuple):
    """What layers learn of a step from the host. A graph knows only the longest context that it serves."""

    max_context: int
    prefill_spans: Sequence[Span] = ()
    cuts: Sequence[Cut] = ()
    peer_tokens: Sequence[int] = ()


class StepInputs:
    """Lays a step's work out in rows, decode spans first."""

    def __init__(self, work: list[Work], cuts: Sequence[Cut] = (), peer_tokens: Sequence[int] = ()) -> None:
        self._cuts = cuts
        self.peer_tokens = [max(count, 1) for count in peer_tokens]  # an idle replica runs a token of padding
        self.work = sorted(work, key=lambda each: len(each.token_ids) > DECODE_SPAN)
        self.sampled_work = [each for each in self.work if each.samples]
        self.spans: list[Span] = []
        tokens = 0
        for each in self.work:
            self.spans.append(Span(each.slot, each.start, len(each.token_ids), tokens))
            tokens += len(each.token_ids)
        self.prefill_spans = [span for span in self.spans if span.length > DECODE_SPAN]
        self.shape = Shape(tokens, len(self.spans))

    @property
    def outline(self) -> Outline:
        max_context = max((span.end for span in self.spans), default=1)
        return Outline(max_context, self.prefill_spans, self._cuts, self.peer_tokens)

    def pack(self, shape: Shape) -> np.ndarray:
        sections = shape.sections()
        packed = np.zeros(sections[-1].stop, np.int32)
        token_ids, positions, slots, spans, *sample_rows = (packed[section] for section in sections)
        table = np.array(self.spans, np.int32).reshape(-1, 4)
        slot, start, length, row = table.T
        used = self.shape.tokens
        token_ids[:used] = [token for each in self.work for token in each.token_ids]
        positions[:used] = np.arange(used) + np.repeat(start - row, length)
        slots[:used], slots[used:] = np.repeat(slot, length), -1
        spans[: table.size] = table.ravel()
        last_rows = (row + length - 1)[np.array([each.samples for each in self.work], bool)]
        for section, values in zip(sample_rows, (last_rows, slots[last_rows], positions[last_rows]), strict=True):
            section[: len(values)] = values
        return packed


def unpack(
    packed: Tensor, shape: Shape, outline: Outline, last_tokens: Tensor, page_table: Tensor, page_size: int
) -> Batch:
    prefill_spans = list(outline.prefill_spans)
    token_ids, positions, slots, spans = (packed[section] for section in shape.sections()[:4])
    token_ids, cache_rows = locate_tokens(token_ids, positions, slots, last_tokens, page_table, page_size)
    return Batch(
        token_ids=token_ids,
        positions=positions,
        token_slots=slots,
        cache_rows=cache_rows,
        spans=spans.view(-1, 4),
        page_table=page_table,
        page_size=page_size,
        num_decode_spans=shape.spans - len(prefill_spans),
        num_decode_tokens=prefill_spans[0].row if prefill_spans else shape.tokens,
        prefill_spans=prefill_spans,
        max_context=outline.max_context,
        cuts=outline.cuts,
        peer_tokens=outline.peer_tokens,
    )
