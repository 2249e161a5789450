"""The host tier's memory, and the copies to and from it.

A page is spread over many tensors. The computing stream packs pages into a staging buffer, or unpacks them from one,
which is quick; a second stream moves the buffers over the bus meanwhile.
"""

import os
import weakref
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
from latentserve.protocol.step import Capacity, Moves, Offload

PIECE_BYTES = 64 << 20  # crosses the bus in about the time of a decode step
BUFFERS = 4
SNAPSHOT_SHARE = 0.5  # of the host tier, for a model that has snapshots


def staging_bytes(layout: CacheLayout) -> int:
    """The most device memory that a host tier takes."""
    return BUFFERS * max(PIECE_BYTES, layout.page_bytes, layout.slot_bytes)


def add_host_tier(capacity: Capacity, layout: CacheLayout, budget: int) -> Capacity:
    """Divide one rank's bytes of host memory. What this rank does not store sets no limit of its own."""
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
    staged = max(1, min(PIECE_BYTES // page_bytes, capacity.pages))
    return replace(capacity, host_pages=pages, host_snapshots=snapshots, staged_pages=staged)


class _Kind(NamedTuple):
    """Pages, or snapshots."""

    units: Units
    host: Tensor  # [places, bytes]
    per_piece: int


class _Piece(NamedTuple):
    kind: _Kind
    pairs: list[tuple[int, int]]
    rows: Tensor  # of a staging buffer
    crossed: Any  # that buffer's event: recorded once its last copy over the bus is queued


class HostMemory:
    def __init__(self, cache: Cache, capacity: Capacity, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._bus = self._streams.Stream()
        self._pages = self._kind(cache.paged, capacity.host_pages, capacity.staged_pages)
        self._snapshots = self._kind(cache.slotted, capacity.host_snapshots, 1)
        kinds = [kind for kind in (self._pages, self._snapshots) if kind]
        size = max((kind.per_piece * kind.host.shape[1] for kind in kinds), default=0)
        buffers = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(BUFFERS)]
        self._buffers = cycle([(buffer, self._streams.Event()) for buffer in buffers])
        self._arriving: list[_Piece] = []
        for kind in kinds:  # there and back, so that the kernels are compiled now
            piece = self._piece(kind, [(0, 0)])
            self._move(piece, pack=True)
            self._move(piece, pack=False)

    @property
    def nbytes(self) -> int:
        return sum(kind.host.nbytes for kind in (self._pages, self._snapshots) if kind)

    def start(self, offload: Offload) -> None:
        """Before the step's computation."""
        for kind, pairs in self._split(offload.stashes):
            piece = self._piece(kind, pairs)
            self._move(piece, pack=True)
            self._cross(piece, to_host=True)
        for kind, pairs in self._split(offload.fetches):
            self._arriving.append(self._piece(kind, pairs))
            self._cross(self._arriving[-1], to_host=False)
            if offload.needed_now:
                self.land()

    def land(self) -> None:
        """After it. At most a piece of pages and a snapshot are still in their buffers."""
        for piece in self._arriving:
            self._move(piece, pack=False)
        self._arriving.clear()

    def _kind(self, tensors: list[Tensor], places: int, per_piece: int) -> _Kind | None:
        if not tensors or not places:
            return None
        host = torch.empty(places, sum(tensor.shape[1] for tensor in tensors), dtype=torch.uint8)
        if self._device.type == "cuda":
            _pin(host)
            weakref.finalize(self, _unpin, host).atexit = False
        return _Kind(Units.of(tensors), host, per_piece)

    def _split(self, moves: Moves) -> list[tuple[_Kind, list[tuple[int, int]]]]:
        return [
            (kind, pairs[start : start + kind.per_piece])
            for kind, pairs in ((self._pages, moves.pages), (self._snapshots, moves.snapshots))
            if kind
            for start in range(0, len(pairs), kind.per_piece)
        ]

    def _piece(self, kind: _Kind, pairs: list[tuple[int, int]]) -> _Piece:
        buffer, crossed = next(self._buffers)
        return _Piece(kind, pairs, buffer[: len(pairs) * kind.host.shape[1]].view(len(pairs), -1), crossed)

    def _move(self, piece: _Piece, pack: bool) -> None:
        ids = to_device([unit for unit, _ in piece.pairs], self._device)
        piece.crossed.wait()
        move_units(piece.kind.units, ids, piece.rows, pack)

    def _cross(self, piece: _Piece, to_host: bool) -> None:
        self._bus.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._bus):
            for row, (_, place) in zip(piece.rows, piece.pairs, strict=True):
                target, source = (piece.kind.host[place], row) if to_host else (row, piece.kind.host[place])
                target.copy_(source, non_blocking=True)
            piece.crossed.record()


def _pin(host: Tensor) -> None:
    """Not `pin_memory`, whose allocator rounds up to a power of two and never gives memory back."""
    runtime = torch.cuda.cudart()
    if (error := runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) != runtime.cudaError.success:
        raise ConfigError(
            f"{host.nbytes / 2**30:.1f} GiB of host memory could not be pinned "
            f"({runtime.cudaGetErrorString(error)}). Lower kv_offloading_size."
        )


def _unpin(host: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
