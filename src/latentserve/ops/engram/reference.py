"""The device's part of a lookup: the n-grams that go to the host, and what becomes of the rows that return."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.batch import Batch
from latentserve.ops.compress.window import look_back
from latentserve.ops.mhc.reference import STREAMS
from latentserve.ops.runtime.dispatch import operation

NO_TOKEN = -1  # before the start of a sequence
LEAST_MATCH = 1e-6


class Gate(NamedTuple):
    query_weight: Tensor  # [STREAMS, hidden] float32
    key_weight: Tensor
    eps: float


@operation(kernel="latentserve.ops.engram.kernels:recent_tokens")
def recent_tokens(ring: Tensor, batch: Batch, out: Tensor) -> None:
    """Fill out, [tokens, n] int32, with each token's id and those before it, newest first.

    Earlier steps' ids come from the ring, [slots, capacity, 1], and the decode spans' are added to it.
    """
    out.copy_(look_back(ring, batch.token_ids[:, None], batch, out.shape[1], NO_TOKEN)[..., 0])


@operation(kernel="latentserve.ops.engram.kernels:decode_rows")
def decode_rows(values: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    """From the bytes of FP8 values, [tokens, columns], and of E8M0 scales for equal groups of them; both contiguous."""
    groups = values.view(torch.float8_e4m3fn).float().unflatten(1, (exponents.shape[1], -1))
    return (groups * exponents.view(torch.float8_e8m0fnu).float()[..., None]).flatten(1).to(dtype)


@operation(kernel="latentserve.ops.engram.kernels:add_gated")
def add_gated(streams: Tensor, found: Tensor, gate: Gate) -> Tensor:
    """Each stream gains the value, by how well it matches its key. Columns after the streams stay as they are.

    found: [tokens, (STREAMS + 1) * hidden], a key for each stream and then the value.
    """
    hidden = gate.key_weight.shape[1]
    old = streams[:, : STREAMS * hidden].float().unflatten(1, (STREAMS, hidden))
    keys, value = found.float().unflatten(1, (-1, hidden)).split(STREAMS, 1)
    queries, keys = (torch.rms_norm(each, (hidden,), eps=gate.eps) for each in (old, keys))
    match = (queries * gate.query_weight * keys * gate.key_weight).sum(-1, keepdim=True) * hidden**-0.5
    new = old + match.abs().clamp(min=LEAST_MATCH).sqrt().copysign(match).sigmoid() * value
    return torch.cat([new.flatten(1).to(streams.dtype), streams[:, STREAMS * hidden :]], 1)
