"""Grouped-query attention. A cached row is every key head, then every value head."""

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.batch import Batch
from latentserve.ops.kv.rows import CacheRows
from latentserve.ops.rope.reference import Rope, rotate
from latentserve.ops.runtime.dispatch import operation


@operation(kernel="latentserve.ops.gqa.kernels:rotate_and_store")
def rotate_and_store(qkv: Tensor, heads: int, rope: Rope, cache: CacheRows, batch: Batch) -> None:
    """Rotate the queries in place, and cache keys and values. qkv: [tokens, heads + 2 * kv heads, head_dim]."""
    rotated = (qkv.shape[1] + heads) // 2
    qkv[:, :rotated] = rotate(qkv[:, :rotated], batch.positions, rope)
    cache.write(batch.cache_rows, list(qkv[:, heads:].unbind(1)))


@operation(kernel="latentserve.ops.gqa.kernels:gqa_attention")
def gqa_attention(q: Tensor, cache: CacheRows, batch: Batch, scale: float) -> Tensor:
    """q: [tokens, heads, head_dim]. Padding gives zeros."""
    head_dim = q.shape[-1]
    parts = cache.values.shape[-1] // head_dim
    out = q.new_zeros(q.shape)
    for span in batch.host_spans():
        rows = cache.read(batch.context_rows(span), [head_dim] * parts, q.dtype)
        keys, values = rows.view(span.end, 2, 1, -1, head_dim).permute(1, 2, 3, 0, 4)
        visible = None
        if span.length > 1:
            visible = torch.ones(span.length, span.end, dtype=torch.bool, device=q.device).tril(span.start)
        queries = q[None, span.rows].transpose(1, 2)
        attended = functional.scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        out[span.rows] = attended[0].transpose(0, 1)
    return out
