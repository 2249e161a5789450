"""The paged rows of an attention layer, with their scales if they are kept in eight bits."""

import torch

from latentserve.cache.storage import Paged
from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Builder
from latentserve.ops.cache_rows import CacheRows


class AttentionCache:
    def __init__(self, builder: Builder, width: int, parts: int) -> None:
        self._values = builder.declare(Paged((width,), builder.cache_dtype))
        self._scales = builder.declare(Paged((parts,), torch.float32)) if builder.cache_dtype.itemsize == 1 else None

    def rows(self, cache: Cache) -> CacheRows:
        return CacheRows(cache[self._values], None if self._scales is None else cache[self._scales])
