"""What a layer keeps between steps. A sequence is its pages, one slot and one length."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class Paged:
    """One row for every `ratio` tokens, kept and shareable. Its tensor is [pages * page_size / ratio, *shape].

    Entry `i` of a sequence is at row `page * per_page + i % per_page`, where `page = page_table[slot, i // per_page]`.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    ratio: int = 1


@dataclass(frozen=True, eq=False)
class Ring:
    """The last `history` rows, in the sequence's slot. Its tensor is [slots, history + most drafts, *shape].

    Position `p` is at `[slot, p % tensor.shape[1]]`. A step reads older rows from the ring and newer ones from its own
    activations, and then writes as many of its last rows as fit. Rows before position 0 are never read.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    history: int


@dataclass(frozen=True, eq=False)
class State:
    """One value, in the sequence's slot. Its tensor is [slots, *shape]. A span that starts at 0 reads it as zero."""

    shape: tuple[int, ...]
    dtype: torch.dtype


Storage = Paged | Ring | State


@dataclass(frozen=True)
class CacheLayout:
    """Everything that a model's layers have declared."""

    storages: tuple[Storage, ...]
    page_size: int
    max_drafts: int = 0

    def unit_shape(self, storage: Storage) -> tuple[int, ...]:
        """The shape of one page, or of one slot."""
        if isinstance(storage, Paged):
            return (self.page_size // storage.ratio, *storage.shape)
        if isinstance(storage, Ring):
            return (storage.history + self.max_drafts, *storage.shape)
        return storage.shape

    @property
    def page_bytes(self) -> int:
        return sum(self._unit_bytes(storage) for storage in self.storages if isinstance(storage, Paged))

    @property
    def slot_bytes(self) -> int:
        return sum(self._unit_bytes(storage) for storage in self.storages if not isinstance(storage, Paged))

    def _unit_bytes(self, storage: Storage) -> int:
        return math.prod(self.unit_shape(storage)) * storage.dtype.itemsize
