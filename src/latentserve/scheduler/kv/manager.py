"""Hands out pages and slots, and finds cached prefixes. Integers only.

Steps run on a device in the order in which they were planned. So a page may be published once the step that fills it
is planned, and a page or slot may be handed out again while an earlier step that names it is still in flight.
"""

import sys
from collections.abc import Container
from dataclasses import dataclass, field

from latentserve.protocol.step import DECODE_SPAN, CacheOrders, Capacity, Cut
from latentserve.scheduler.kv.pages import PagePool
from latentserve.scheduler.kv.prefix import PrefixKeys
from latentserve.scheduler.kv.snapshots import SnapshotPool
from latentserve.scheduler.kv.tiers import HostTier

# A long prompt leaves snapshots this far apart, for later prompts that share only its beginning.
SNAPSHOT_INTERVAL = 8192


@dataclass(slots=True)
class Lease:
    """What one running sequence holds."""

    keys: PrefixKeys
    slot: int
    cached_len: int  # tokens that it was admitted with
    snapshot_stops: list[int]  # lengths at which a snapshot is still to be taken, descending
    pages: list[int] = field(default_factory=list)
    reserved: int = 0  # tokens that those have room for
    next_commit: int = 0  # below this length `commit` has nothing to do
    published: int = 0  # leading pages that have been offered to the prefix cache
    promised: int = 0  # pages that its prompt has yet to take
    upcoming: set[bytes] = field(default_factory=set)  # keys of the prompt's pages that it has yet to publish


class KVCacheManager:
    def __init__(self, capacity: Capacity, prefix_caching: bool, tiers: list[HostTier]) -> None:
        self.page_size, self.slots = capacity.page_size, capacity.slots
        self._has_slot_state = capacity.has_slot_state
        self._prefix_caching = prefix_caching and (capacity.snapshots > 0 or not capacity.has_slot_state)
        self._tiers = tiers
        self._pages = PagePool(capacity.pages, [tier.pages.stash for tier in tiers])
        snapshot_ids = range(capacity.slots, capacity.slots + capacity.snapshots)
        self._snapshots = SnapshotPool(snapshot_ids, [tier.snapshots.stash for tier in tiers])
        self._free_slots = list(reversed(range(capacity.slots)))
        self._promised = 0  # over all leases
        self._upcoming: set[bytes] = set()  # likewise; no key is in two
        # Of the step being planned:
        self._orders = CacheOrders()
        self._fetching: list[int] = []  # pages of a prefix that a tier is completing, held until the step is closed
        self._writing: set[int] = set()  # the slots that have page writes in it

    @property
    def usage(self) -> float:
        return 1 - self._pages.free / self._pages.size

    @property
    def can_admit(self) -> bool:
        """Not once the step fetches a prefix in the background: those pages are published before they have arrived."""
        return bool(self._free_slots) and not (self._fetching and not any(tier.needed_now for tier in self._tiers))

    def missing_pages(self, keys: PrefixKeys, reusable: int) -> int:
        """How many more pages must come free before the sequence fits."""
        matched = self._match(keys, reusable)
        return 0 if matched is None else self._missing(keys, matched[: self._last_snapshot(keys, len(matched))])

    def own_pages(self, lease: Lease) -> int:
        """Those that it holds or was promised, beyond its prefix hit."""
        return len(lease.pages) + lease.promised - lease.cached_len // self.page_size

    def cached_len(self, keys: PrefixKeys, reusable: int) -> int:
        """The tokens that `admit` would find on the device."""
        return self._last_snapshot(keys, len(self._match(keys, reusable) or ())) * self.page_size

    def admit(self, keys: PrefixKeys, reusable: int, beside_others: bool = False) -> Lease | None:
        """A slot and the longest cached prefix within `reusable` tokens; None if the sequence must wait.

        All of a prompt must fit, or it would only be preempted halfway. Its pages are promised: no later admission
        counts on them. With `beside_others`, the step already has work, which must not wait for a tier.
        """
        fetched = (self._fetch_prefix(tier, keys, reusable, beside_others) for tier in self._tiers)
        if not self.can_admit or not all(fetched):
            return None
        matched = self._match(keys, reusable)
        if matched is None:
            return None
        hit = matched[: self._last_snapshot(keys, len(matched))]
        if self._missing(keys, hit):
            return None
        stops = self._snapshot_stops(len(hit) * self.page_size, len(matched) * self.page_size, len(keys.tokens))
        lease = Lease(keys, self._free_slots.pop(), len(hit) * self.page_size, stops, published=len(hit))
        for page in hit:
            self._pages.hold(page)
            self._append(lease, page)
        if hit and self._has_slot_state:
            self._orders.restores.append((self._snapshots.use(keys[len(hit) - 1]), lease.slot))
        lease.promised = self._pages_for(len(keys.tokens)) - len(hit)
        self._promised += lease.promised
        if self._prefix_caching:
            lease.upcoming = {keys[index] for index in self._unpublished(lease, len(keys.tokens))} - self._upcoming
            self._upcoming |= lease.upcoming
        return lease

    def next_stop(self, lease: Lease, start: int, end: int) -> int:
        """The furthest that a chunk meant to reach `end` may go. A prefill span may pass one snapshot on its way."""
        stops = lease.snapshot_stops
        if not stops or stops[-1] >= end:
            return end
        end = min(end, stops[-2]) if len(stops) > 1 else end
        return end if end - start > DECODE_SPAN else stops[-1]

    def reserve(self, lease: Lease, length: int) -> bool:
        """Hold pages for `length` tokens, if there are enough."""
        missing = self._pages_for(length) - len(lease.pages)
        if missing > 0 and missing > self._pages.free:
            return False
        while lease.reserved < length:
            self._append(lease, self._pages.allocate())
            if lease.promised:
                lease.promised -= 1
                self._promised -= 1
        return True

    def commit(self, lease: Lease, length: int) -> None:
        """The planned steps compute `length` tokens. Call this once nothing more joins the step being planned."""
        if not self._prefix_caching:
            lease.next_commit = sys.maxsize
            return
        for index in self._unpublished(lease, length):
            self._pages.publish(lease.pages[index], key := lease.keys[index])
            if key in lease.upcoming:
                lease.upcoming.remove(key)
                self._upcoming.remove(key)
            lease.published += 1
        while lease.snapshot_stops and lease.snapshot_stops[-1] <= length:
            stop = lease.snapshot_stops.pop()
            key = lease.keys[stop // self.page_size - 1]
            if key in self._snapshots:
                continue
            if stop == length:
                self._orders.saves.append((lease.slot, self._snapshots.allocate(key)))
            elif not self._snapshots.would_replace_unwritten:  # whose own write could come later, and win
                self._orders.cuts.append(Cut(lease.slot, stop, self._snapshots.allocate(key)))
        lease.next_commit = min([(lease.published + 1) * self.page_size, *lease.snapshot_stops[-1:]])

    def release(self, lease: Lease) -> None:
        for page in reversed(lease.pages):  # the end of a prefix is evicted before its beginning
            self._pages.release(page)
        self._free_slots.append(lease.slot)
        self._promised -= lease.promised
        self._upcoming -= lease.upcoming
        if lease.slot in self._writing:  # preempted from the step being planned, whose orders may outlast it
            self._writing.remove(lease.slot)
            self._orders.page_writes = [write for write in self._orders.page_writes if write[0] != lease.slot]

    def take_orders(self) -> CacheOrders:
        """Closes the step being planned."""
        orders, self._orders = self._orders, CacheOrders()
        for tier in self._tiers:
            tier.close_step(orders)
        while self._fetching:
            self._pages.release(self._fetching.pop())
        self._writing.clear()
        self._snapshots.unwritten.clear()
        return orders

    def forget(self, keys: PrefixKeys) -> None:
        """Take every prefix of the tokens out of the prefix cache. Sequences that hold its pages keep them."""
        for index in range((len(keys.tokens) - keys.lookahead) // self.page_size):
            self._pages.forget(key := keys[index])
            self._snapshots.forget(key)
            for tier in self._tiers:
                tier.forget(key)

    def reset_prefix_cache(self) -> None:
        self._pages.forget_all()
        self._snapshots.forget_all()
        for tier in self._tiers:
            tier.forget_all()

    def _fetch_prefix(self, tier: HostTier, keys: PrefixKeys, reusable: int, beside_others: bool) -> bool:
        """Bring what the tier has of the prefix into the device's prefix cache, where `admit` finds it like any other.

        While other sequences run, it comes a part a step, beside their work. Returns whether the sequence may start.
        """
        count, most = 0, reusable // self.page_size if self._prefix_caching else 0
        while count < most and (self._pages.find(keys[count]) is not None or keys[count] in tier.pages):
            count += 1
        prefix = [keys[index] for index in range(self._last_snapshot(keys, count, tier.snapshots))]
        missing = [key for key in prefix if self._pages.find(key) is None]
        snapshot = prefix[-1] if self._has_slot_state and prefix and prefix[-1] not in self._snapshots else None
        if not missing and snapshot is None:
            return True
        present = [page for page in map(self._pages.find, prefix) if page is not None]
        if tier.needed_now or self._missing(keys, present):
            return False
        for page in present:
            self._pages.hold(page)
        self._fetching += present
        for key in reversed(missing):
            tier.pages.keep(key)
        now = tier.needed_now = not beside_others
        for key in missing if now else missing[: tier.pages_per_step]:
            page = self._pages.allocate()
            self._pages.publish(page, key)
            self._fetching.append(page)
            tier.pages.fetch(key, page)
        if snapshot is not None:
            tier.snapshots.keep(snapshot)
            if now or len(missing) <= tier.pages_per_step:
                tier.snapshots.fetch(snapshot, self._snapshots.allocate(snapshot))
        return now

    def _match(self, keys: PrefixKeys, reusable: int) -> list[int] | None:
        """The cached pages; None if a running prompt is about to fill the next one, which is worth waiting for."""
        pages: list[int] = []
        for index in range(reusable // self.page_size if self._prefix_caching else 0):
            page = self._pages.find(keys[index])
            if page is None:
                return None if keys[index] in self._upcoming else pages
            pages.append(page)
        return pages

    def _missing(self, keys: PrefixKeys, hit: list[int]) -> int:
        needed = self._pages_for(len(keys.tokens)) - sum(map(self._pages.is_held, hit))
        return max(0, needed + self._promised - self._pages.free)

    def _last_snapshot(self, keys: PrefixKeys, pages: int, in_tier: Container[bytes] = ()) -> int:
        """How many of the pages can be reused: with slot state, only those up to a snapshot."""
        while self._has_slot_state and pages and not (keys[pages - 1] in self._snapshots or keys[pages - 1] in in_tier):
            pages -= 1
        return pages

    def _snapshot_stops(self, cached: int, matched: int, length: int) -> list[int]:
        if not (self._has_slot_state and self._prefix_caching):
            return []
        # A repeat of the prompt must compute its last token, so it can start no later than this.
        last_boundary = (length - 1) // self.page_size * self.page_size
        stops = {last_boundary, matched, *range(0, last_boundary, SNAPSHOT_INTERVAL)}
        return sorted((stop for stop in stops if stop > cached), reverse=True)

    def _unpublished(self, lease: Lease, length: int) -> range:
        # A token that is still being sampled is not yet known, and so neither is its page's key.
        return range(lease.published, min(length, len(lease.keys.tokens) - lease.keys.lookahead) // self.page_size)

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _append(self, lease: Lease, page: int) -> None:
        self._orders.page_writes.append((lease.slot, len(lease.pages), page))
        self._writing.add(lease.slot)
        lease.pages.append(page)
        lease.reserved += self.page_size
