"""What a block is, and what it is built from: its weights, by name, and a place to declare its storage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from latentserve.cache.storage import Storage
from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import Init, Loader, Part, constant
from latentserve.layers.expert_pool import PooledLayer
from latentserve.ops.batch import Batch
from latentserve.ops.depth.reference import DepthConnection
from latentserve.ops.mhc.reference import StreamMixer
from latentserve.ops.moe.reference import Experts
from latentserve.ops.norm.reference import Norm
from latentserve.ops.weight import Weight
from latentserve.parallel.experts import ExpertRanks
from latentserve.parallel.group import Group
from latentserve.parallel.place import Stage

Split = Literal["rows", "columns"] | None
S = TypeVar("S", bound=Storage)
T = TypeVar("T")

# Dummy matrices that write into the residual stream are this much smaller, so that tokens spread over the experts.
RESIDUAL_GAIN = 0.1


class Block(ABC):
    """Attention or a feed-forward network, with the norm before it. The decoder joins its output to the stream."""

    mhc: StreamMixer | None = None  # the hyper-connection that replaces its residual connection, if any
    depth: DepthConnection | None = None  # or the attention over depth that does. All blocks then have one.
    is_whole = False  # if so, it sums over the ranks and adds the residual by itself
    dense_context: int | None = None  # if it selects rows: it has less to do while `Batch.max_context` is at most this

    @property
    @abstractmethod
    def piecewise(self) -> bool:
        """Whether piecewise graphs can hold it: outside `Batch.by_span`, it reads only what `copy_inputs` fills."""

    @abstractmethod
    def __call__(self, x: Tensor, batch: Batch, cache: Cache, residual: Tensor | None) -> Tensor:
        """This rank's partial sum of f(norm(x)), [tokens, hidden]. Its last GEMM adds `residual`, if one is given."""


@dataclass(frozen=True)
class Builder:
    """`builder / "self_attn"` is the same builder, one level down in the tensors' names."""

    loader: Loader
    cache_dtype: torch.dtype
    group: Group = field(default_factory=Group)  # the ranks that split each layer (tensor parallelism)
    stage: Stage = field(default_factory=Stage)
    expert_ranks: ExpertRanks | None = None  # if given, each rank owns whole experts (expert parallelism)
    count_expert_tokens: bool = False
    pooled: Mapping[str, PooledLayer] = field(default_factory=dict)  # the layers with experts in host memory, by prefix
    storages: list[Storage] = field(default_factory=list)
    moe_layers: list[str] = field(default_factory=list)  # their prefixes
    stacked_experts: dict[str, Experts] = field(default_factory=dict)  # by the layer's prefix
    expert_counters: dict[str, Tensor] = field(default_factory=dict)  # by the layer's prefix
    preludes: list[Callable[[Batch, Cache], None]] = field(default_factory=list)  # they run before a step's first layer
    prefix: str = ""
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def __truediv__(self, name: str | int) -> "Builder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def within_replica(self) -> "Builder":
        """For layers that replicas do not run in lockstep, such as a drafter's: experts stay within the replica."""
        return replace(self, expert_ranks=self.expert_ranks and ExpertRanks(self.group, None))

    def unsplit(self) -> "Builder":
        return replace(self, group=Group())

    @property
    def dtype(self) -> torch.dtype:
        return self.loader.dtype

    @property
    def device(self) -> torch.device:
        return self.loader.device

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """A part that several layers of this stage use. The first to ask for it makes it."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def declare(self, storage: S) -> S:
        self.storages.append(storage)
        return storage

    def part(self, name: str, rows: int, columns: int, split: Split = None) -> Part:
        """The matrix `name`.weight, or this rank's share of it."""
        module = self.prefix + name
        kept_rows = self.group.share(rows, f"rows of {module}") if split == "rows" else range(rows)
        kept_columns = self.group.share(columns, f"columns of {module}") if split == "columns" else range(columns)
        return Part(module, (rows, columns), kept_rows, kept_columns)

    def stack(self, *parts: Part) -> Weight:
        """Projections of one input, as one matrix for one GEMM."""
        return self.loader.matrix(parts)

    def linear(self, name: str, rows: int, columns: int, split: Split = None) -> Weight:
        return self.stack(self.part(name, rows, columns, split))

    def output(self, name: str, rows: int, columns: int) -> Weight:
        """A block's last projection. Its input is split, so it gives a partial sum."""
        return self.loader.matrix([self.part(name, rows, columns, "columns")], gain=RESIDUAL_GAIN)

    def experts(self, parts: Sequence[tuple[Part, Part, Part]], shared: int) -> Experts:
        """This layer's experts, from the gate, up and down of each. The last `shared` ones serve every token."""
        pooled = self.pooled.get(self.prefix)
        housing = pooled.house if pooled else None
        gate_up = self.loader.matrix([part for gate, up, _ in parts for part in (gate, up)], housing=housing)
        down = self.loader.matrix([down for _, _, down in parts], gain=RESIDUAL_GAIN, housing=housing)
        self.stacked_experts[self.prefix] = experts = Experts(gate_up, down, shared=shared, fetch=pooled)
        return experts

    def norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", (size,), constant(1), self.dtype), eps)

    def tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        init: Init,
        dtype: torch.dtype = torch.float32,
        *,
        split: bool = False,
        stored_as: Sequence[tuple[int, ...]] = (),
    ) -> Tensor:
        """An unquantised tensor; with `split`, this rank's share of its first dimension."""
        name = self.prefix + name
        rows = self.group.share(shape[0], f"rows of {name}") if split else None
        return self.loader.tensor(name, shape, dtype, init, rows=rows, stored_as=stored_as)
