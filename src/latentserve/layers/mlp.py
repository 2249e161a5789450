"""The dense MLP, with SwiGLU."""

from torch import Tensor

from latentserve.cache.tensors import Cache
from latentserve.layers.builder import Block, Builder
from latentserve.ops.batch import Batch
from latentserve.ops.gemm.reference import Limit, gated_linear, linear
from latentserve.ops.norm.reference import Norm

ProjectionNames = tuple[str, str, str]  # gate, up, down
USUAL_NAMES: ProjectionNames = ("gate_proj", "up_proj", "down_proj")


class MLP(Block):
    piecewise = True

    def __init__(
        self,
        builder: Builder,
        hidden: int,
        intermediate_size: int,
        norm: Norm | None,
        names: ProjectionNames = USUAL_NAMES,
        limit: Limit = None,
    ) -> None:
        self.norm, self.limit = norm, limit
        self.gate_up = builder.stack(*(builder.part(name, intermediate_size, hidden, "rows") for name in names[:2]))
        self.down = builder.output(names[2], hidden, intermediate_size)

    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        return linear(gated_linear(x, self.gate_up, norm=self.norm, limit=self.limit), self.down, residual=residual)
