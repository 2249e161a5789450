"""The tensors behind the layers' storage declarations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from latentserve.cache.storage import CacheLayout, Paged, Storage
from latentserve.ops.kv.units import Units, copy_unit
from latentserve.protocol.step import Capacity


class Cache:
    """`cache[storage]` is that declaration's tensor. Nothing is cleared: no operation reads what none has written."""

    def __init__(self, layout: CacheLayout, capacity: Capacity, device: torch.device) -> None:
        self.page_size = layout.page_size
        self._tensors: dict[Storage, Tensor] = {}
        # As bytes, because tensors of one type are copied in a single launch.
        self.paged: list[Tensor] = []  # each [pages, bytes]
        self.slotted: list[Tensor] = []  # each [slots + snapshots, bytes]
        for storage in layout.storages:
            paged = isinstance(storage, Paged)
            units = capacity.pages if paged else capacity.slots + capacity.snapshots
            tensor = torch.empty(units, *layout.unit_shape(storage), dtype=storage.dtype, device=device)
            if tensor.numel():
                (self.paged if paged else self.slotted).append(tensor.view(units, -1).view(torch.uint8))
            self._tensors[storage] = tensor.flatten(0, 1) if paged else tensor
        self._slots = Units.of(self.slotted) if self.slotted else None

    def __getitem__(self, storage: Storage) -> Tensor:
        return self._tensors[storage]

    def copy_slots(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy (source, target) pairs of slots or snapshots, in order."""
        if self._slots:
            for source, target in pairs:
                copy_unit(self._slots, source, target)
