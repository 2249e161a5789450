"""Copies of a slot at page boundaries, from which a prefix hit restores what pages do not hold."""

from collections import OrderedDict


class SnapshotPool:
    """A snapshot is copied on a hit and never held, so the least recently used one can always be replaced."""

    def __init__(self, ids: range) -> None:
        self._ids = ids
        self._id_of: OrderedDict[bytes, int] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._id_of

    def use(self, key: bytes) -> int:
        self._id_of.move_to_end(key)
        return self._id_of[key]

    def allocate(self, key: bytes) -> int:
        full = len(self._id_of) == len(self._ids)
        self._id_of[key] = self._id_of.popitem(last=False)[1] if full else self._ids[len(self._id_of)]
        return self._id_of[key]

    def forget_all(self) -> None:
        self._id_of.clear()
