"""What a layer keeps in the paged KV cache: a row for each token, with scales if it is in eight bits."""

import re

import torch
from torch import Tensor

from latentserve.cache.storage import Paged
from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Builder
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.quant.reference import LARGEST

# Where exporters put the scales of keys and of values, within the attention module.
_SCALE_NAMES = [("k_scale", "v_scale"), ("attn.k_scale", "attn.v_scale"), ("k_proj.k_scale", "v_proj.v_scale")]
_SCALE_NAMES += [("kv_scale", "kv_scale")]


class KVCache:
    def __init__(self, builder: Builder, dim: int, parts: int, value_parts: int = 0, ratio: int = 1) -> None:
        """A row has `parts` with a scale each: keys, then `value_parts`. A latent takes the keys' scale, as in vLLM."""
        self._values = builder.declare(Paged((dim,), builder.cache_dtype, ratio))
        self._scales = self._fixed_scales = None
        if builder.cache_dtype.itemsize == 1:
            self._scales = builder.declare(Paged((parts,), torch.float32, ratio))
            self._fixed_scales = _stored_scales(builder, parts - value_parts, value_parts)
        for name in {builder.prefix + name for pair in _SCALE_NAMES for name in pair}:
            if builder.loader.has(name):
                builder.loader.ignore(re.escape(name))

    def rows(self, cache: Cache) -> CacheRows:
        return CacheRows(cache[self._values], None if self._scales is None else cache[self._scales], self._fixed_scales)


class IndexKeys:
    """An indexer's paged keys: FP8 with a scale each, unless the model runs in float32."""

    def __init__(self, builder: Builder, dim: int, ratio: int = 1) -> None:
        exact = builder.dtype == torch.float32
        self.dtype = torch.float32 if exact else torch.float8_e4m3fn
        self._values = builder.declare(Paged((dim,), self.dtype, ratio))
        self._scales = None if exact else builder.declare(Paged((1,), torch.float32, ratio))

    def rows(self, cache: Cache) -> CacheRows:
        return CacheRows(cache[self._values], None if self._scales is None else cache[self._scales])


def _stored_scales(builder: Builder, key_parts: int, value_parts: int) -> Tensor | None:
    loader = builder.loader
    for keys, values in ((builder.prefix + keys, builder.prefix + values) for keys, values in _SCALE_NAMES):
        if loader.has(keys) or loader.has(values):
            # A scale that was made for the other eight-bit type is converted, so that it covers the same range.
            factor = LARGEST[loader.scheme.cache_dtype] / LARGEST[builder.cache_dtype]
            return loader.scales([keys] * key_parts + [values] * value_parts, factor)
    return None
