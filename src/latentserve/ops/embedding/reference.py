"""A step's first operations: where its tokens stand in the cache, and their embeddings."""

import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import operation


@operation(kernel="latentserve.ops.embedding.kernels:locate_tokens")
def locate_tokens(
    token_ids: Tensor, positions: Tensor, token_slots: Tensor, last_tokens: Tensor, page_table: Tensor, page_size: int
) -> tuple[Tensor, Tensor]:
    """Return each token's id and cache row. An id of -1 stands for the last token sampled in that slot."""
    slots = token_slots.clamp(min=0).long()
    rows = page_table[slots, positions // page_size].long() * page_size + positions % page_size
    return torch.where(token_ids < 0, last_tokens[slots], token_ids), torch.where(token_slots < 0, -1, rows)


@operation(kernel="latentserve.ops.embedding.kernels:embed")
def embed(token_ids: Tensor, table: Tensor, first_id: int = 0) -> Tensor:
    """Rows of a table that starts at `first_id`; zeros for the ids that it does not hold."""
    index = token_ids.long() - first_id
    held = (index >= 0) & (index < len(table))
    return torch.where(held[:, None], table[index * held], 0)
