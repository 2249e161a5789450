"""All that one rank holds of a model: its layers, and any drafter."""

from dataclasses import dataclass

import torch

from latentserve.cache.storage import CacheLayout
from latentserve.checkpoint.loader import Loader
from latentserve.layers.builder import Builder
from latentserve.models.decoder import Decoder
from latentserve.models.drafters import Drafter, build_drafter
from latentserve.models.dspark import DSpark
from latentserve.models.source import ModelSource
from latentserve.parallel.place import Place

META = torch.device("meta")  # checks and counts, and allocates nothing


@dataclass(frozen=True)
class Assembly:
    decoder: Decoder
    drafter: Drafter | DSpark | None
    builder: Builder
    cache: CacheLayout

    @property
    def weight_bytes(self) -> int:
        return sum(loader.bytes for loader in self._loaders())

    def fill(self, seed: int) -> None:
        for loader in self._loaders():
            loader.fill(seed)

    def _loaders(self) -> list[Loader]:
        own = self.drafter.loader if isinstance(self.drafter, Drafter) else None
        return [self.builder.loader] + ([own] if own else [])


def assemble(source: ModelSource, device: torch.device, dtype: torch.dtype, place: Place) -> Assembly:
    decoder, builder = source.build(device, dtype, place)
    drafter = build_drafter(source, decoder, builder)
    cache = CacheLayout(tuple(builder.storages), source.architecture.page_size, source.options.max_drafts)
    return Assembly(decoder, drafter, builder, cache)
