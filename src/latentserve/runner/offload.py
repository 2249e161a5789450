"""The host tier's memory, and the copies to and from it.

A page is spread over many tensors. The compute stream packs pages into a staging buffer, or unpacks them from one,
which is quick; a second stream moves the buffers over the bus meanwhile.
"""

import os
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latentserve.cache.storage import CacheLayout
from latentserve.cache.tensors import Cache
from latentserve.errors import ConfigError
from latentserve.ops.kv.units import Units, move_units
from latentserve.ops.runtime.dispatch import to_device
from latentserve.ops.runtime.pinned import host_bytes, pin
from latentserve.protocol.step import Capacity, Moves, Offload

BUFFER_BYTES = 64 << 20  # crosses the bus in about the time of a decode step
BUFFERS = 4
SNAPSHOT_SHARE = 0.5  # of the host tier, for a model that has snapshots


def staging_bytes(layout: CacheLayout) -> int:
    """The most device memory that a host tier takes."""
    return BUFFERS * max(BUFFER_BYTES, layout.page_bytes, layout.slot_bytes)


def add_host_tier(capacity: Capacity, layout: CacheLayout, budget: int) -> Capacity:
    """Divide one rank's host memory between pages and snapshots. A kind that it does not store sets no limit."""
    if capacity.has_slot_state and not capacity.snapshots:
        raise ConfigError("kv_offloading_size needs snapshots for this model, and none fits. Raise snapshot_memory_gb.")
    if hasattr(os, "sysconf") and budget >= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise ConfigError(f"kv_offloading_size asks for {budget / 2**30:.0f} GiB, more than the host has. Lower it.")
    page_bytes, slot_bytes = max(layout.page_bytes, 1), layout.slot_bytes
    snapshots = int(budget * SNAPSHOT_SHARE) // max(slot_bytes, 1) if capacity.has_slot_state else 0
    pages = (budget - snapshots * slot_bytes) // page_bytes
    if not pages or (capacity.has_slot_state and not snapshots):
        least = 2 * max(page_bytes, slot_bytes) / 2**30
        raise ConfigError(f"kv_offloading_size is too small to hold a prefix. Give at least {least:.3g} GiB a rank.")
    staged = max(1, min(BUFFER_BYTES // page_bytes, capacity.pages))
    return replace(capacity, host_pages=pages, host_snapshots=snapshots, staged_pages=staged)


class _Kind(NamedTuple):
    """Pages, or snapshots."""

    units: Units
    host: Tensor  # [places, bytes]
    per_buffer: int


class _Transfer(NamedTuple):
    """As much as one staging buffer holds."""

    kind: _Kind
    pairs: list[tuple[int, int]]  # as in `Moves`
    rows: Tensor  # of a staging buffer
    copied: Any  # that buffer's event: recorded once its last copy over the bus is queued


class HostMemory:
    def __init__(self, cache: Cache, capacity: Capacity, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._copy_stream = self._streams.Stream()
        self._pages = self._kind(cache.paged, capacity.host_pages, capacity.staged_pages)
        self._snapshots = self._kind(cache.slotted, capacity.host_snapshots, 1)
        kinds = [kind for kind in (self._pages, self._snapshots) if kind]
        size = max((kind.per_buffer * kind.host.shape[1] for kind in kinds), default=0)
        buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(BUFFERS)]
        self._buffers = cycle([(buffer, self._streams.Event()) for buffer in buffers])
        self._arriving: list[_Transfer] = []
        for kind in kinds:  # there and back, so that the kernels are compiled now
            transfer = self._transfer(kind, [(0, 0)])
            self._stage(transfer, pack=True)
            self._stage(transfer, pack=False)

    @property
    def nbytes(self) -> int:
        return sum(kind.host.nbytes for kind in (self._pages, self._snapshots) if kind)

    def start(self, offload: Offload) -> None:
        """Before the step's forward pass."""
        for kind, pairs in self._split(offload.stashes):
            transfer = self._transfer(kind, pairs)
            self._stage(transfer, pack=True)
            self._copy(transfer, to_host=True)
        for kind, pairs in self._split(offload.fetches):
            self._arriving.append(self._transfer(kind, pairs))
            self._copy(self._arriving[-1], to_host=False)
            if offload.needed_now:
                self.finish()

    def finish(self) -> None:
        """After the forward pass. Unpacks what was fetched beside it: at most a buffer of pages, and a snapshot."""
        for transfer in self._arriving:
            self._stage(transfer, pack=False)
        self._arriving.clear()

    def _kind(self, tensors: list[Tensor], places: int, per_buffer: int) -> _Kind | None:
        if not tensors or not places:
            return None
        host = host_bytes(places * sum(tensor.shape[1] for tensor in tensors)).view(places, -1)
        pin([host], self, self._device, "kv_offloading_size")
        return _Kind(Units.of(tensors), host, per_buffer)

    def _split(self, moves: Moves) -> list[tuple[_Kind, list[tuple[int, int]]]]:
        return [
            (kind, pairs[start : start + kind.per_buffer])
            for kind, pairs in ((self._pages, moves.pages), (self._snapshots, moves.snapshots))
            if kind
            for start in range(0, len(pairs), kind.per_buffer)
        ]

    def _transfer(self, kind: _Kind, pairs: list[tuple[int, int]]) -> _Transfer:
        buffer, copied = next(self._buffers)
        return _Transfer(kind, pairs, buffer[: len(pairs) * kind.host.shape[1]].view(len(pairs), -1), copied)

    def _stage(self, transfer: _Transfer, pack: bool) -> None:
        ids = to_device([unit for unit, _ in transfer.pairs], self._device)
        transfer.copied.wait()
        move_units(transfer.kind.units, ids, transfer.rows, pack)

    def _copy(self, transfer: _Transfer, to_host: bool) -> None:
        self._copy_stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._copy_stream):
            for row, (_, place) in zip(transfer.rows, transfer.pairs, strict=True):
                target, source = (transfer.kind.host[place], row) if to_host else (row, transfer.kind.host[place])
                target.copy_(source, non_blocking=True)
            transfer.copied.record()
