"""Copies of a slot at page boundaries, from which a prefix hit restores what pages do not hold."""

from collections import OrderedDict

from latentserve.scheduler.kv.pages import OnEvict


class SnapshotPool:
    """A snapshot is copied on a hit and never held, so the least recently used one can always be replaced."""

    def __init__(self, ids: range, on_evict: OnEvict) -> None:
        self._ids, self._on_evict = ids, on_evict
        self._id_of: OrderedDict[bytes, int] = OrderedDict()
        self._forgotten: list[int] = []
        self.unwritten: set[int] = set()  # allocated for the step being planned, which is yet to fill them

    def __contains__(self, key: bytes) -> bool:
        return key in self._id_of

    @property
    def would_replace_unwritten(self) -> bool:
        return len(self._id_of) == len(self._ids) and next(iter(self._id_of.values())) in self.unwritten

    def use(self, key: bytes) -> int:
        self._id_of.move_to_end(key)
        return self._id_of[key]

    def allocate(self, key: bytes) -> int:
        if self._forgotten:
            id = self._forgotten.pop()
        elif len(self._id_of) < len(self._ids):
            id = self._ids[len(self._id_of)]
        else:
            evicted, id = self._id_of.popitem(last=False)
            for stash in () if id in self.unwritten else self._on_evict:
                stash(evicted, id)
        self._id_of[key] = id
        self.unwritten.add(id)
        return id

    def forget(self, key: bytes) -> None:
        if key in self._id_of:
            self._forgotten.append(self._id_of.pop(key))

    def forget_all(self) -> None:
        self._forgotten.clear()
        self._id_of.clear()
