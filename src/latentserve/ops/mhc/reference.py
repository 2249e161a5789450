"""Hyper-connections: four residual streams, which each block reads and writes with weights that depend on the token."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from latentserve.ops.runtime.dispatch import operation

STREAMS = 4
SHARES = STREAMS + STREAMS * STREAMS  # of the block's output in each stream, then of each old stream in each new one
# Streams that are read one block late are followed by this many columns, which keep their rows aligned. The first hold
# the weights for that read, and the next what rounding to the streams' type took off them.
TAIL = 16


class StreamMixer(NamedTuple):
    """All float32. After the last layer the streams are only read, and there are just the first rows and scale."""

    projection: Tensor  # [STREAMS + SHARES, STREAMS * hidden]: logits of the weights for reading, then of the shares
    base: Tensor  # [STREAMS + SHARES], added to the scaled logits
    scale: Tensor  # [3]: for reading, for the output's shares and for the streams' shares
    norm_eps: float
    eps: float
    iterations: int  # of Sinkhorn's algorithm
    late: bool = False  # whether its weights for reading serve the next block. If so, the streams have a tail.

    @property
    def writes(self) -> bool:
        return len(self.base) > STREAMS


@operation(kernel="latentserve.ops.mhc.kernels:read_streams")
def read_streams(streams: Tensor, mixer: StreamMixer) -> tuple[Tensor, Tensor]:
    """For streams of [tokens, STREAMS * hidden], a block's input and the float32 shares that `write_streams` takes.

    The shares are [tokens, SHARES], or [tokens, 0] for a mixer that only reads. Those of a late mixer end with its
    STREAMS weights for reading.
    """
    exact = streams[:, : mixer.projection.shape[1]].float()
    logits = torch.rms_norm(exact, exact.shape[-1:], eps=mixer.norm_eps) @ mixer.projection.T
    logits = logits * mixer.scale[(torch.arange(len(mixer.base), device=logits.device) // STREAMS).clamp(max=2)]
    logits = logits + mixer.base
    reading = logits[:, :STREAMS].sigmoid() + mixer.eps
    x = read_late.reference(streams) if mixer.late else _weigh(exact, reading).to(streams.dtype)
    if not mixer.writes:
        return x, logits[:, :0]
    carried = _sinkhorn(logits[:, 2 * STREAMS :].unflatten(1, (STREAMS, STREAMS)), mixer)
    placed = 2 * logits[:, STREAMS : 2 * STREAMS].sigmoid()
    return x, torch.cat([placed, carried.flatten(1), *[reading] * mixer.late], 1)


@operation(kernel="latentserve.ops.mhc.kernels:read_late")
def read_late(streams: Tensor) -> Tensor:
    """The sum of the streams, by the weights in their tail."""
    exact, tail = streams.float().tensor_split([-TAIL], 1)
    return _weigh(exact, tail[:, :STREAMS] + tail[:, STREAMS : 2 * STREAMS]).to(streams.dtype)


def open_late(embeddings: Tensor) -> Tensor:
    """Equal streams, with a tail that reads the first."""
    tail = torch.eye(1, TAIL, dtype=embeddings.dtype, device=embeddings.device)
    return torch.cat([*[embeddings] * STREAMS, tail.expand(len(embeddings), -1)], 1)


@operation(kernel="latentserve.ops.mhc.kernels:write_streams")
def write_streams(streams: Tensor, output: Tensor, shares: Tensor) -> Tensor:
    """The streams after a block whose result is `output`, [tokens, hidden]."""
    placed, carried = shares[:, :STREAMS], shares[:, STREAMS:SHARES].unflatten(1, (STREAMS, STREAMS))
    kept = carried.mT @ streams[:, : STREAMS * output.shape[1]].float().unflatten(1, (STREAMS, -1))
    written = (kept + placed[..., None] * output[:, None]).flatten(1).to(streams.dtype)
    if shares.shape[1] == SHARES:
        return written
    rounded = shares[:, SHARES:].to(streams.dtype)
    rest = functional.pad(shares[:, SHARES:] - rounded, (0, TAIL - 2 * STREAMS))
    return torch.cat([written, rounded, rest.to(streams.dtype)], 1)


@operation(kernel="latentserve.ops.mhc.kernels:write_and_read_streams")
def write_and_read_streams(
    streams: Tensor, output: Tensor, shares: Tensor, mixer: StreamMixer
) -> tuple[Tensor, Tensor, Tensor]:
    """The streams after a block, and then the input and the shares of the next, whose mixer this is."""
    written = write_streams.reference(streams, output, shares)
    return written, *read_streams.reference(written, mixer)


def _weigh(streams: Tensor, weights: Tensor) -> Tensor:
    return (weights[..., None] * streams.unflatten(1, (STREAMS, -1))).sum(1)


def _sinkhorn(logits: Tensor, mixer: StreamMixer) -> Tensor:
    """Make rows and columns of [tokens, old stream, new stream] sum to about one, so that the streams cannot grow."""
    matrix = logits.softmax(2) + mixer.eps
    for step in range(2 * mixer.iterations - 1):
        matrix = matrix / (matrix.sum(1 + step % 2, keepdim=True) + mixer.eps)
    return matrix
