"""One rank's place in a layout: its share of the model, and the groups that it talks to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from latentserve.errors import ConfigError
from latentserve.parallel.experts import ExpertRanks
from latentserve.parallel.group import Group
from latentserve.parallel.layout import Layout

# For start-up: takes a few plain values from every rank, and gives each of them all. It waits for the slowest.
Gather = Callable[[Sequence[Any]], list[Sequence[Any]]]


@dataclass(frozen=True)
class Stage:
    """A step of the pipeline. Each link is a group of two, whose first rank sends."""

    index: int = 0
    count: int = 1
    inlet: Group | None = None
    outlet: Group | None = None

    def layers(self, total: int) -> range:
        """Earlier stages take the remainder: the first has the small dense layers, and the last has the head."""
        if total < self.count:
            raise ConfigError(f"The model's {total} layers cannot be split among {self.count} stages.")
        each, rest = divmod(total, self.count)
        start = self.index * each + min(self.index, rest)
        return range(start, start + each + (self.index < rest))


@dataclass(frozen=True)
class Place:
    tensor: Group = field(default_factory=Group)
    stage: Stage = Stage()
    experts: ExpertRanks | None = None  # only with expert parallelism
    gather: Gather = lambda values: [values]
    can_capture: bool = True  # whether the collectives can run in a CUDA graph
    ranks_on_device: int = 1

    @property
    def is_whole(self) -> bool:
        """Whether this rank reads every tensor of the checkpoint, if only in part."""
        return self.stage.count == 1 and self.experts is None


ALONE = Place()  # every group is of one

# Takes the ranks of every group of one kind, and returns the group that this rank is in, if any.
MakeGroup = Callable[[list[list[int]]], Group | None]


def find_place(layout: Layout, rank: int, make_group: MakeGroup | None = None) -> Place:
    """Without `make_group`, the groups are stand-ins. With it, every rank must call this at the same time."""

    def stand_in(groups: list[list[int]]) -> Group | None:
        return next((Group(ranks.index(rank), len(ranks)) for ranks in groups if rank in ranks), None)

    def group(groups: list[list[int]]) -> Group | None:
        return (make_group if make_group and len(groups[0]) > 1 else stand_in)(groups)

    stages, replicas, shards = range(layout.pipeline), range(layout.data), range(layout.tensor)
    tensor = group([[layout.rank(s, r, t) for t in shards] for s in stages for r in replicas]) or Group()
    experts = None
    if layout.expert:
        peers = group([[layout.rank(s, r, t) for r in replicas] for s in stages for t in shards])
        experts = ExpertRanks(tensor, peers if layout.exchanges_tokens else None)
    pairs = ([[layout.rank(s, r, t), layout.rank(s + 1, r, t)] for r in replicas for t in shards] for s in stages[:-1])
    links = [None, *map(group, pairs), None]
    stage = layout.position(rank).stage
    return Place(tensor, Stage(stage, layout.pipeline, links[stage], links[stage + 1]), experts)
