"""All that one rank holds of a model: its layers, and any drafter."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from latentserve.cache.storage import CacheLayout
from latentserve.checkpoint.loader import Loader
from latentserve.layers.builder import Builder
from latentserve.layers.expert_pool import ExpertPool, PoolPlan
from latentserve.models.decoder import Decoder
from latentserve.models.drafters import Drafter, build_drafter
from latentserve.models.dspark import DSpark
from latentserve.models.source import ModelSource
from latentserve.ops.moe.reference import Experts
from latentserve.parallel.place import Place

META = torch.device("meta")  # checks and counts, and allocates nothing


@dataclass(frozen=True)
class Assembly:
    decoder: Decoder
    drafter: Drafter | DSpark | None
    builder: Builder
    cache: CacheLayout
    experts: dict[str, Experts]  # by layer, without the drafter's: it runs several times a step, and stays on the card
    pools: list[ExpertPool]

    @property
    def weight_bytes(self) -> int:
        """On the device and in host memory together."""
        return sum(loader.bytes for loader in self._loaders())

    def fill(self, seed: int) -> None:
        for pool in self.pools:
            pool.prepare()
        for loader in self._loaders():
            loader.fill(seed)

    def _loaders(self) -> list[Loader]:
        own = self.drafter.loader if isinstance(self.drafter, Drafter) else None
        return [self.builder.loader] + ([own] if own else [])


def assemble(
    source: ModelSource, device: torch.device, dtype: torch.dtype, place: Place, plans: Sequence[PoolPlan] = ()
) -> Assembly:
    pools = [ExpertPool(plan, device) for plan in plans]
    decoder, builder = source.build(device, dtype, place, pools)
    experts = dict(builder.stacked_experts)
    drafter = build_drafter(source, decoder, builder)
    cache = CacheLayout(tuple(builder.storages), source.architecture.page_size, source.options.max_drafts)
    return Assembly(decoder, drafter, builder, cache, experts, pools)
