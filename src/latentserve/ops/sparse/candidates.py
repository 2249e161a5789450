"""Selection in two levels: one indexer also keeps the best blocks of entries, and later ones score only those."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.batch import Batch
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.runtime.dispatch import operation
from latentserve.ops.sparse.reference import (
    IndexQueries,
    Selection,
    empty_selection,
    scored_runs,
    select_rows,
    top_k,
    visible_entries,
)


class Candidates(NamedTuple):
    """A token's candidates are a list of blocks, by position. Block `b` is the cache rows from `b * size` on."""

    blocks: int  # at most. The newest, which may be unfinished, is always one of them.
    size: int  # entries in a block, which never spans two pages

    @property
    def entries(self) -> int:
        return self.blocks * self.size


@operation(kernel="latentserve.ops.sparse.candidate_kernels:block_scores")
def block_scores(scores: Tensor, visible: Tensor, candidates: Candidates) -> Tensor:
    """Each block's best score, and infinity for the newest: [tokens, at least all blocks] float32.

    visible, [tokens] int32, counts entries. Only visible blocks matter, and only if there are too many to keep.
    """
    best = functional.max_pool1d(scores, candidates.size, ceil_mode=True)
    newest = (visible[:, None] - 1) // candidates.size
    return best.masked_fill(torch.arange(best.shape[1], device=best.device) == newest, torch.inf)


def select_and_nominate(
    queries: IndexQueries,
    keys: CacheRows,
    batch: Batch,
    k: int,
    ratio: int,
    candidates: Candidates,
    share: slice | None = None,
) -> tuple[Selection, Tensor]:
    """What `select_rows` gives, and the candidates, [tokens, blocks] int32."""
    selection, nominated = empty_selection(batch, k), empty_selection(batch, candidates.blocks)
    visible = visible_entries(batch, slice(None), ratio)
    # Counted in entries, and moved on so that an unfinished block is visible.
    rounded_up = replace(batch, positions=visible + (candidates.size - 2), page_size=batch.page_size // ratio)
    for tokens, scores in scored_runs(queries, keys, batch, min(k, candidates.entries), ratio, share):
        top_k(scores, batch, tokens, ratio, k, selection)
        best = block_scores(scores, visible[tokens], candidates)
        top_k(best, rounded_up, tokens, candidates.size, candidates.blocks, nominated)
    return selection, nominated.rows.view(-1, candidates.blocks)


def select_within(
    queries: IndexQueries, keys: CacheRows, batch: Batch, k: int, ratio: int, candidates: Candidates, nominated: Tensor
) -> Selection:
    """Every token's `k` best entries among its candidates."""
    return select_rows(queries, keys, batch.once(candidates, lambda: _as_pages(batch, ratio, candidates, nominated)), k)


def _as_pages(batch: Batch, ratio: int, candidates: Candidates, nominated: Tensor) -> Batch:
    """A batch in which each token is a sequence of its own, whose pages are its candidate blocks."""
    visible, tokens = visible_entries(batch, slice(None), ratio), len(nominated)
    last = visible - 1
    last = torch.minimum(last, last % candidates.size + (candidates.entries - candidates.size))
    slots = torch.arange(tokens, dtype=torch.int32, device=last.device)
    return replace(
        batch,
        positions=last,
        token_slots=slots,
        spans=torch.stack([slots, last, torch.ones_like(last), slots], 1),
        page_table=nominated,
        page_size=candidates.size,
        num_decode_spans=tokens,
        num_decode_tokens=tokens,
        prefill_spans=[],
        max_context=min(batch.max_context // ratio, candidates.entries),
        _memo={},
    )
