"""Tiers of the prefix cache below the device. What the device evicts is stashed in them, until it is fetched back."""

from collections import OrderedDict

from latentserve.protocol.step import CacheOrders, Capacity, Moves, Offload


class TierPool:
    """A tier's places for pages, or for snapshots. The least recently used is replaced."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._place_of: OrderedDict[bytes, int] = OrderedDict()
        self._forgotten: list[int] = []  # places
        # Of the step being planned: the keys that it reads or writes, and its (device, tier) pairs to copy.
        self._busy: set[bytes] = set()
        self._stashes: list[tuple[int, int]] = []
        self._fetches: dict[bytes, tuple[int, int]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._place_of

    def keep(self, key: bytes) -> None:
        """Protect an entry until the step is closed."""
        self._place_of.move_to_end(key)
        self._busy.add(key)

    def stash(self, key: bytes, source: int) -> None:
        """Nothing is copied if the content is here already, or if this step uses every place."""
        if key not in self._place_of:
            if len(self._busy) == self._size:
                return
            self._place_of[key] = self._free_place()
            self._stashes.append((source, self._place_of[key]))
        self.keep(key)

    def fetch(self, key: bytes, target: int) -> None:
        self._fetches[key] = target, self._place_of[key]

    def close_step(self) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
        """Returns the step's stashes and fetches."""
        for key in self._fetches:  # the device has these again, so they are the first to go
            self._place_of.move_to_end(key, last=False)
        moves = self._stashes, list(self._fetches.values())
        self._busy, self._stashes, self._fetches = set(), [], {}
        return moves

    def forget(self, key: bytes) -> None:
        if key in self._place_of:
            self._forgotten.append(self._place_of.pop(key))

    def forget_all(self) -> None:
        self._forgotten.clear()
        self._place_of.clear()

    def _free_place(self) -> int:
        if self._forgotten:
            return self._forgotten.pop()
        return self._place_of.popitem(last=False)[1] if len(self._place_of) == self._size else len(self._place_of)


class HostTier:
    """Pinned host memory. `runner/offload.py` makes the copies."""

    def __init__(self, capacity: Capacity) -> None:
        self.pages, self.snapshots = TierPool(capacity.host_pages), TierPool(capacity.host_snapshots)
        self.pages_per_step = capacity.staged_pages  # that can be fetched beside a step's work
        self.needed_now = False  # whether the step being planned waits for its fetches

    def close_step(self, orders: CacheOrders) -> None:
        stashes, fetches = map(Moves, self.pages.close_step(), self.snapshots.close_step())
        if (offload := Offload(stashes, fetches, self.needed_now)) != Offload():
            orders.offload = offload
        self.needed_now = False

    def forget(self, key: bytes) -> None:
        self.pages.forget(key)
        self.snapshots.forget(key)

    def forget_all(self) -> None:
        self.pages.forget_all()
        self.snapshots.forget_all()
