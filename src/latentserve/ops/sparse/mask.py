"""A selection as a mask over positions, for the prefill spans that attend in the expanded form."""

import torch
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.runtime.dispatch import operation
from latentserve.ops.sparse.reference import Selection

_WORD_RUN = 128  # the attention kernels read a mask for up to this many keys at once


def selection_mask(selection: Selection, batch: Batch, pages: int) -> Tensor:
    """[tokens, words] int32, in which bit p % 32 of word p // 32 says that the token selected position p.

    Only the prefill spans' rows are filled. `pages` is the size of the cache.
    """
    longest = max(span.end for span in batch.prefill_spans)
    mask = batch.positions.new_zeros(len(batch.positions), -(-longest // _WORD_RUN) * _WORD_RUN // 32)
    places = batch.once("page places", lambda: _page_places(batch, pages))
    for span in batch.prefill_spans:
        set_bits(selection.tokens(span.rows), places, batch.page_size, mask[span.rows])
    return mask


def _page_places(batch: Batch, pages: int) -> Tensor:
    """The inverse of the spans' page tables. Sequences that share a page have it in the same place."""
    places = batch.positions.new_zeros(pages)
    for span in batch.prefill_spans:
        own = batch.page_table[span.slot, : -(-span.end // batch.page_size)]
        places[own] = torch.arange(len(own), dtype=places.dtype, device=places.device)
    return places


@operation(kernel="latentserve.ops.sparse.mask_kernels:set_bits")
def set_bits(selection: Selection, places: Tensor, page_size: int, mask: Tensor) -> None:
    first, count = selection.ranges.long().unbind(1)
    tokens, within = (torch.arange(int(count.max()), device=count.device) < count[:, None]).nonzero(as_tuple=True)
    rows = selection.rows[first[tokens] + within]
    positions = places[rows // page_size] * page_size + rows % page_size
    mask.index_put_((tokens, positions // 32), 1 << positions % 32, accumulate=True)
