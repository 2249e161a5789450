"""A step's tokens, as layers and operations see them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from latentserve.ops.dispatch import Operation

T = TypeVar("T")
SpanWork = Callable[..., None]  # see `Batch.by_span`

# Up to this many new tokens, a sequence takes the decode kernels, which need no sizes from the host.
SHORT_SPAN = 16
# The most that one operation may allocate for work that grows with the context.
SCRATCH_BYTES = 512 << 20


class Span(NamedTuple):
    """The tokens that one sequence has in a step."""

    slot: int
    start: int  # position of the first one, which is also the length already cached
    length: int
    row: int  # index of the first one in the batch

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.length)


class Cut(NamedTuple):
    """A snapshot that is taken within a long span, so that the step need not end there.

    It begins as a copy of the slot before the step. Each layer brings its own part of it up to `length` tokens.
    """

    slot: int
    length: int
    snapshot: int  # addressed like a slot


@dataclass
class Batch:
    """A flat run of tokens from many sequences: the short spans first, then the long ones.

    A CUDA graph pads: a padding token has slot -1, cache row -1 and position 0, and a padding span has length 0.
    Padding writes nothing to the cache. Kernels learn of short spans from the tensors alone.
    """

    token_ids: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32
    token_slots: Tensor  # [tokens] int32
    cache_rows: Tensor  # [tokens] int64: page * page_size + position % page_size
    spans: Tensor  # [spans, 4] int32, the fields of `Span`
    page_table: Tensor  # [slots, pages] int32. Entries past a sequence's end are stale.
    page_size: int
    num_short_spans: int
    num_short_tokens: int
    long_spans: list[Span]
    max_context: int  # no span ends past this; in a graph it is `max_model_len`
    cuts: Sequence[Cut] = ()  # at most one in a span
    leave_gap: Callable[[SpanWork, tuple[Tensor, ...]], None] | None = None  # set while a graph with gaps is recorded
    _memo: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What every layer would otherwise work out again in this step."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def by_span(self, work: SpanWork, *rows: Tensor) -> None:
        """Call `work(batch, *rows)`: all of a block that depends on where the tokens stand.

        Its inputs and its output are among the `rows`, which have one for each token.
        """
        if self.leave_gap is None:
            work(self, *rows)
        else:
            self.leave_gap(work, rows)

    def cut_spans(self) -> list[tuple[Span, Span, int]]:
        """For each cut: the part of its span before it, the part after it, and its snapshot."""
        by_slot, parts = {span.slot: span for span in self.long_spans}, []
        for slot, length, snapshot in self.cuts:
            span = by_slot[slot]
            before = span._replace(length=length - span.start)
            parts.append((before, Span(slot, length, span.end - length, span.row + before.length), snapshot))
        return parts

    def host_spans(self) -> list[Span]:
        """All real spans. This waits for the device, so only references may call it."""
        return self.once("spans", lambda: [Span(*row) for row in self.spans.tolist() if row[2]])

    def context_rows(self, span: Span, ratio: int = 1) -> Tensor:
        """Where a `Paged` tensor holds the span's context, new tokens included: [span.end // ratio] int64."""

        def find() -> Tensor:
            per_page = self.page_size // ratio
            entries = torch.arange(span.end // ratio, device=self.page_table.device)
            return self.page_table[span.slot, entries // per_page].long() * per_page + entries % per_page

        return self.once((span, ratio), find)


@Operation
def locate_tokens(
    token_ids: Tensor, positions: Tensor, token_slots: Tensor, last_tokens: Tensor, page_table: Tensor, page_size: int
) -> tuple[Tensor, Tensor]:
    """Return each token's id and cache row. An id of -1 stands for the last token drawn in that slot."""
    slots = token_slots.clamp(min=0).long()
    rows = page_table[slots, positions // page_size].long() * page_size + positions % page_size
    return torch.where(token_ids < 0, last_tokens[slots], token_ids), torch.where(token_slots < 0, -1, rows)


@Operation
def embed(token_ids: Tensor, table: Tensor, first_id: int = 0) -> Tensor:
    """Rows of a table that starts at `first_id`; zeros for the ids that it does not hold."""
    index = token_ids.long() - first_id
    held = (index >= 0) & (index < len(table))
    return torch.where(held[:, None], table[index * held], 0)
