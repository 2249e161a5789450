"""Blocks that work on four residual streams. Between blocks the streams are one tensor, [tokens, 4 * hidden]."""

from dataclasses import dataclass

from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import constant, normal
from latentserve.layers.builder import Block, Builder
from latentserve.ops.batch import Batch
from latentserve.ops.mhc.reference import SHARES, STREAMS, StreamMixer, read_streams, write_streams


@dataclass(frozen=True)
class HyperConfig:
    hidden: int
    norm_eps: float
    eps: float
    iterations: int

    def mixer(self, builder: Builder, name: str, writes: bool) -> StreamMixer:
        rows, columns = STREAMS + SHARES * writes, STREAMS * self.hidden
        return StreamMixer(
            projection=builder.tensor(f"{name}_fn", (rows, columns), normal(columns**-0.5)),
            base=builder.tensor(f"{name}_base", (rows,), constant(0)),
            scale=builder.tensor(f"{name}_scale", (3 if writes else 1,), constant(1)),
            norm_eps=self.norm_eps,
            eps=self.eps,
            iterations=self.iterations,
        )


def open_streams(x: Tensor, batch: Batch, cache: Cache) -> Tensor:
    return x.repeat(1, STREAMS)


class HyperConnection:
    """Takes the place of the residual connection around `branch`, which therefore adds none."""

    def __init__(self, builder: Builder, name: str, config: HyperConfig, branch: Block) -> None:
        self.mixer, self.branch = config.mixer(builder, name, writes=True), branch

    def __call__(self, streams: Tensor, batch: Batch, cache: Cache) -> Tensor:
        x, shares = read_streams(streams, self.mixer)
        return write_streams(streams, self.branch(x, batch, cache), shares)


class CloseStreams:
    def __init__(self, builder: Builder, name: str, config: HyperConfig) -> None:
        self.mixer = config.mixer(builder, name, writes=False)

    def __call__(self, streams: Tensor) -> Tensor:
        return read_streams(streams, self.mixer)[0]
