"""A step's tokens, as layers and operations see them."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.protocol.step import Cut

T = TypeVar("T")
SpanWork = Callable[..., None]  # see `Batch.by_span`
# Set while a decode graph is captured: ends its current piece, and takes the work that is to follow each replay of it.
cut_graph: ContextVar[Callable[[Callable[[], None]], None] | None] = ContextVar("cut_graph", default=None)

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


@dataclass
class Batch:
    """A flat run of tokens from many sequences: the decode spans first, then the prefill spans.

    A CUDA graph pads: a padding token has slot -1, cache row -1 and position 0, and a padding span has length 0.
    Padding writes nothing to the cache. Kernels learn of decode spans from the tensors alone.
    """

    token_ids: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32
    token_slots: Tensor  # [tokens] int32
    cache_rows: Tensor  # [tokens] int64: page * page_size + position % page_size
    spans: Tensor  # [spans, 4] int32, the fields of `Span`
    page_table: Tensor  # [slots, pages] int32. Entries past a sequence's end are stale.
    page_size: int
    num_decode_spans: int
    num_decode_tokens: int
    prefill_spans: list[Span]
    max_context: int  # no span ends past this; in a graph it is the most that the graph serves
    cuts: Sequence[Cut] = ()  # at most one in a span
    peer_tokens: Sequence[int] = ()  # of each replica that exchanges tokens; if empty, all have as many as this one
    leave_gap: Callable[[SpanWork, tuple[Tensor, ...]], None] | None = None  # set while a piecewise graph is captured
    given_decode_slots: Tensor | None = None  # a piecewise graph's input, since it knows no spans
    selection: tuple[Tensor, Tensor] | None = None  # the latest indexer's `Selection`, set within `by_span`
    handed_on: dict[str, Tensor] = field(default_factory=dict)  # likewise for later layers; each is [tokens, width]
    selection_mask: Tensor | None = None  # `selection` as `mla_prefill` takes it, once a layer has needed it
    _memo: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Memoise `make()` for this step, so that the layers share it."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def decode_slots(self) -> Tensor:
        """`token_slots`, with -1 for the prefill spans' tokens too. A kernel must wait before it reads this."""
        if self.given_decode_slots is not None:
            return self.given_decode_slots
        if not self.prefill_spans:
            return self.token_slots
        slots, decodes = self.token_slots, self.num_decode_tokens
        return self.once("decode slots", lambda: functional.pad(slots[:decodes], (0, len(slots) - decodes), value=-1))

    def by_span(self, work: SpanWork, *rows: Tensor) -> None:
        """Call `work(batch, *rows)`: the part of a block that depends on spans, the paged KV cache or peers.

        Piecewise graphs leave a gap for it. Its inputs and its output are among `rows`, each [tokens, ...].
        """
        if self.leave_gap is None:
            work(self, *rows)
        else:
            self.leave_gap(work, rows)

    def on_host(self, work: SpanWork, *rows: Tensor) -> None:
        """Like `by_span`, for work in which the host takes part. Decode graphs leave a gap for it too."""
        if cut := cut_graph.get():
            cut(partial(work, replace(self, selection=None, handed_on={}, _memo={}), *rows))
        else:
            self.by_span(work, *rows)

    def cut_spans(self) -> list[tuple[Span, Span, int]]:
        """For each cut: the part of its span before it, the part after it, and its snapshot."""
        by_slot, parts = {span.slot: span for span in self.prefill_spans}, []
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
