"""How many ranks there are, and what each one does. Integers only."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from latentserve.errors import ConfigError
from latentserve.options import EngineOptions


class Position(NamedTuple):
    stage: int = 0
    replica: int = 0
    shard: int = 0  # among the tensor-parallel ranks


@dataclass(frozen=True)
class Layout:
    """Ranks that talk most are neighbours, and so share a machine: the shards of a replica, then a stage's replicas."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    expert: bool = False

    @classmethod
    def of(cls, options: EngineOptions) -> "Layout":
        tensor, data = options.tensor_parallel_size, options.data_parallel_size
        layout = cls(tensor, options.pipeline_parallel_size, data, options.enable_expert_parallel and tensor * data > 1)
        if layout.ranks % options.nnodes:
            raise ConfigError(
                f"{layout.ranks} ranks (the tensor, pipeline and data parallel sizes multiplied) cannot be spread "
                f"evenly over nnodes={options.nnodes}. Give every machine the same number."
            )
        if options.node_rank >= options.nnodes:
            raise ConfigError(f"node_rank={options.node_rank} must be below nnodes={options.nnodes}.")
        if options.master_port > 65535:
            raise ConfigError(f"master_port={options.master_port} is out of range. Use a port up to 65535.")
        if layout.pipeline > 1 and options.async_scheduling:
            raise ConfigError("async_scheduling does not apply to a pipeline, whose stages overlap. Leave it out.")
        return layout

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.data

    @property
    def exchanges_tokens(self) -> bool:
        """Whether replicas compute experts for each other, so that none may sit out a step."""
        return self.expert and self.data > 1

    def position(self, rank: int) -> Position:
        return Position(*divmod(rank // self.tensor, self.data), rank % self.tensor)

    def rank(self, stage: int, replica: int, shard: int) -> int:
        return (stage * self.data + replica) * self.tensor + shard

    def __str__(self) -> str:
        sizes = {"tensor": self.tensor, "pipeline": self.pipeline, "data": self.data}
        flags = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
        return " ".join(flags + ["--enable-expert-parallel"] * self.expert) or "one device"


def layouts_of(ranks: int) -> Iterator[Layout]:
    """Every way of using this many ranks, those with the fewest stages and replicas first."""
    for pipeline in _divisors(ranks):
        for data in _divisors(ranks // pipeline):
            layout = Layout(ranks // pipeline // data, pipeline, data)
            yield layout
            if pipeline < ranks:
                yield replace(layout, expert=True)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
