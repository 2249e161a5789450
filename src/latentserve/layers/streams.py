"""The weights of hyper-connections (mHC), which keep four residual streams as one tensor of [tokens, 4 * hidden]."""

from dataclasses import dataclass

from latentserve.checkpoint.loader import constant, normal
from latentserve.layers.builder import Builder
from latentserve.ops.mhc.reference import SHARES, STREAMS, StreamMixer


@dataclass(frozen=True)
class StreamsConfig:
    hidden: int
    norm_eps: float
    eps: float
    sinkhorn_iterations: int
    late: bool = False  # whether a block reads the streams with the weights of the block before

    def mixer(self, builder: Builder, name: str, writes: bool = True) -> StreamMixer:
        rows, columns = STREAMS + SHARES * writes, STREAMS * self.hidden
        projection = builder.tensor(f"{name}_fn", (rows, columns), normal(columns**-0.5))
        base = builder.tensor(f"{name}_base", (rows,), constant(0))
        scale = builder.tensor(f"{name}_scale", (3 if writes else 1,), constant(1))
        return StreamMixer(projection, base, scale, self.norm_eps, self.eps, self.sinkhorn_iterations, self.late)
