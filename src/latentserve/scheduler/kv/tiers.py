"""A second tier of the prefix cache, in host memory. Integers only.

What the device evicts is stashed there. A waiting sequence's prefix is fetched back into the device's prefix cache,
where `admit` finds it like any other. If other sequences are running, it is fetched a piece a step, beside their work.
"""

from collections import OrderedDict

from latentserve.protocol.step import CacheOrders, Capacity, Offload
from latentserve.scheduler.kv.manager import CacheManager, Lease
from latentserve.scheduler.kv.prefix import PrefixKeys


class HostPool:
    """Places for pages, or for snapshots. The least recently used is replaced."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._place_of: OrderedDict[bytes, int] = OrderedDict()
        self._busy: set[bytes] = set()  # keys that the step being planned reads or writes
        self._fetched: list[bytes] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._place_of

    def keep(self, key: bytes) -> None:
        """Until the step is closed."""
        self._place_of.move_to_end(key)
        self._busy.add(key)

    def stash(self, key: bytes) -> int | None:
        """Where to copy to; None if the content is here already, or this step uses every place."""
        place = None
        if key not in self._place_of:
            if len(self._busy) == self._size:
                return None
            full = len(self._place_of) == self._size
            place = self._place_of[key] = self._place_of.popitem(last=False)[1] if full else len(self._place_of)
        self.keep(key)
        return place

    def fetch(self, key: bytes) -> int:
        self._fetched.append(key)
        return self._place_of[key]

    def close_step(self) -> None:
        for key in self._fetched:  # the device has these again, so they are the first to go
            self._place_of.move_to_end(key, last=False)
        self._fetched.clear()
        self._busy.clear()

    def forget_all(self) -> None:
        self._place_of.clear()


class TieredCacheManager(CacheManager):
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        super().__init__(capacity, prefix_caching)
        self._piece = capacity.staged_pages
        self._host_pages, self._host_snapshots = HostPool(capacity.host_pages), HostPool(capacity.host_snapshots)
        self._pages.on_evict, self._snapshots.on_evict = self._stash_page, self._stash_snapshot
        self._offload = Offload()
        self._held: list[int] = []  # pages of the prefix being fetched, until the step is closed
        self._has_work = False

    def admit(self, keys: PrefixKeys, reusable: int) -> Lease | None:
        return super().admit(keys, reusable) if self._free_slots and self._recall(keys, reusable) else None

    def reserve(self, lease: Lease, length: int) -> bool:
        reserved = super().reserve(lease, length)
        self._has_work |= reserved
        return reserved

    def take_orders(self) -> CacheOrders:
        orders = super().take_orders()
        if self._offload != Offload():
            orders.offload, self._offload = self._offload, Offload()
        while self._held:
            self._pages.release(self._held.pop())
        self._host_pages.close_step()
        self._host_snapshots.close_step()
        self._has_work = False
        return orders

    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        self._host_pages.forget_all()
        self._host_snapshots.forget_all()

    def _recall(self, keys: PrefixKeys, reusable: int) -> bool:
        """Fetch what the host has of the prefix. Returns whether the sequence may start in this step."""
        prefix = self._longest_prefix(keys, reusable)
        missing = [key for key in prefix if self._pages.find(key) is None]
        snapshot = prefix[-1] if self._has_slot_state and prefix and prefix[-1] not in self._snapshots else None
        if not missing and snapshot is None:
            return True
        present = [page for page in map(self._pages.find, prefix) if page is not None]
        if self._offload.needed_now or not self._fits(keys, present):
            return False
        for page in present:
            self._pages.hold(page)
        self._held += present
        for key in reversed(missing):
            self._host_pages.keep(key)
        now = self._offload.needed_now = not self._has_work
        for key in missing if now else missing[: self._piece]:
            self._fetch_page(key)
        if snapshot is not None:
            self._host_snapshots.keep(snapshot)
            if now or len(missing) <= self._piece:
                place = self._host_snapshots.fetch(snapshot)
                self._offload.fetches.snapshots.append((self._snapshots.allocate(snapshot), place))
        return now

    def _longest_prefix(self, keys: PrefixKeys, reusable: int) -> list[bytes]:
        """The keys of the hit that both tiers give together."""
        prefix = []
        for index in range(reusable // self.page_size if self._prefix_caching else 0):
            if self._pages.find(keys[index]) is None and keys[index] not in self._host_pages:
                break
            prefix.append(keys[index])
        while self._has_slot_state and prefix and not self._has_snapshot(prefix[-1]):
            prefix.pop()
        return prefix

    def _has_snapshot(self, key: bytes) -> bool:
        return key in self._snapshots or key in self._host_snapshots

    def _fetch_page(self, key: bytes) -> None:
        page = self._pages.allocate()
        self._pages.publish(page, key)
        self._held.append(page)
        self._offload.fetches.pages.append((page, self._host_pages.fetch(key)))

    def _stash_page(self, key: bytes, page: int) -> None:
        if (place := self._host_pages.stash(key)) is not None:
            self._offload.stashes.pages.append((page, place))

    def _stash_snapshot(self, key: bytes, snapshot: int) -> None:
        if snapshot not in self._snapshots.unwritten and (place := self._host_snapshots.stash(key)) is not None:
            self._offload.stashes.snapshots.append((snapshot, place))
