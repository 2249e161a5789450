"""Hyper-connections: four residual streams, which each block reads and writes with weights that depend on the token."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.ops.runtime.dispatch import operation

STREAMS = 4
SHARES = STREAMS + STREAMS * STREAMS  # of the block's output in each stream, then of each old stream in each new one


class StreamMixer(NamedTuple):
    """All float32. After the last layer the streams are only read, and there are just the first rows and scale."""

    projection: Tensor  # [STREAMS + SHARES, STREAMS * hidden]: logits of the weights for reading, then of the shares
    base: Tensor  # [STREAMS + SHARES], added to the scaled logits
    scale: Tensor  # [3]: for reading, for the output's shares and for the streams' shares
    norm_eps: float
    eps: float
    iterations: int  # of Sinkhorn's algorithm

    @property
    def writes(self) -> bool:
        return len(self.base) > STREAMS


@operation(kernel="latentserve.ops.mhc.kernels:read_streams")
def read_streams(streams: Tensor, mixer: StreamMixer) -> tuple[Tensor, Tensor]:
    """For streams of [tokens, STREAMS * hidden], a block's input and the float32 shares that `write_streams` takes.

    The shares are [tokens, SHARES], or [tokens, 0] for a mixer that only reads.
    """
    exact = streams.float()
    logits = torch.rms_norm(exact, exact.shape[-1:], eps=mixer.norm_eps) @ mixer.projection.T
    logits = logits * mixer.scale[(torch.arange(len(mixer.base), device=logits.device) // STREAMS).clamp(max=2)]
    logits = logits + mixer.base
    reading = logits[:, :STREAMS].sigmoid() + mixer.eps
    x = (reading[..., None] * exact.unflatten(1, (STREAMS, -1))).sum(1).to(streams.dtype)
    if not mixer.writes:
        return x, logits[:, :0]
    carried = _sinkhorn(logits[:, 2 * STREAMS :].unflatten(1, (STREAMS, STREAMS)), mixer)
    return x, torch.cat([2 * logits[:, STREAMS : 2 * STREAMS].sigmoid(), carried.flatten(1)], 1)


@operation(kernel="latentserve.ops.mhc.kernels:write_streams")
def write_streams(streams: Tensor, output: Tensor, shares: Tensor) -> Tensor:
    """The streams after a block whose result is `output`, [tokens, hidden]."""
    placed, carried = shares[:, :STREAMS], shares[:, STREAMS:].unflatten(1, (STREAMS, STREAMS))
    kept = carried.mT @ streams.float().unflatten(1, (STREAMS, -1))
    return (kept + placed[..., None] * output[:, None]).flatten(1).to(streams.dtype)


def _sinkhorn(logits: Tensor, mixer: StreamMixer) -> Tensor:
    """Make rows and columns of [tokens, old stream, new stream] sum to about one, so that the streams cannot grow."""
    matrix = logits.softmax(2) + mixer.eps
    for step in range(2 * mixer.iterations - 1):
        matrix = matrix / (matrix.sum(1 + step % 2, keepdim=True) + mixer.eps)
    return matrix
