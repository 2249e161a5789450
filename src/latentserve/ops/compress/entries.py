"""Entries in two stages, pooled and then cached, for an entry that is also the input of its indexer key."""

import torch
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.compress.window import look_back, rotate_end
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.norm.reference import Norm, rms_norm
from latentserve.ops.rope.reference import Rope
from latentserve.ops.runtime.dispatch import operation


@operation(kernel="latentserve.ops.compress.entry_kernels:pool_entries")
def pool_entries(inputs: Tensor, ring: Tensor, batch: Batch, ratio: int, dtype: torch.dtype) -> Tensor:
    """[tokens, head_dim]: for a token that ends a block, the block's values weighted by the softmax of their gates.

    The other rows are zero. inputs and the ring are those of `compress`, for entries of one block.
    """
    values, gates = look_back(ring, inputs, batch, ratio, absent=0).chunk(2, -1)
    return torch.where(_ends_block(batch, ratio)[:, None], (values * gates.softmax(1)).sum(1), 0).to(dtype)


@operation(kernel="latentserve.ops.compress.entry_kernels:store_entries")
def store_entries(pooled: Tensor, norm: Norm, rope: Rope, cache: CacheRows, batch: Batch, ratio: int) -> None:
    """Normalise the rows of the tokens that end a block, rotate them by its first position, and cache them."""
    entries = rotate_end(rms_norm.reference(pooled.float(), norm), batch.positions + 1 - ratio, rope)
    cache.write(torch.where(_ends_block(batch, ratio), batch.cache_rows // ratio, -1), [entries])


def _ends_block(batch: Batch, ratio: int) -> Tensor:
    return (batch.token_slots >= 0) & ((batch.positions + 1) % ratio == 0)
