"""The latest responses, for `previous_response_id` and item references."""

import threading
from collections import OrderedDict
from typing import NamedTuple

MAX_STORE_BYTES = 256 << 20
MAX_ENTRY_BYTES = 32 << 20  # or a chain of responses could grow past any body
_OVERHEAD_BYTES = 512  # of Python's objects for one entry


class Entry(NamedTuple):
    """As JSON. It holds the whole conversation, so it outlives the responses before it."""

    input: bytes  # an item a line: one call for all of them would hold the GIL, and so every stream
    output: tuple[bytes, ...]
    response: bytes

    @property
    def size(self) -> int:
        return len(self.input) + sum(map(len, self.output)) + len(self.response) + _OVERHEAD_BYTES


class Store:
    """Forgets the least recently used first. Safe to share between threads."""

    def __init__(self, capacity: int = MAX_STORE_BYTES) -> None:
        self._room = capacity
        self._largest = min(capacity, MAX_ENTRY_BYTES)
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, id: str, entry: Entry) -> None:
        if entry.size > self._largest:
            return
        with self._lock:
            self._entries[id] = entry
            self._room -= entry.size
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1].size

    def get(self, id: str) -> Entry | None:
        with self._lock:
            if id in self._entries:
                self._entries.move_to_end(id)
            return self._entries.get(id)

    def remove(self, id: str) -> bool:
        with self._lock:
            entry = self._entries.pop(id, None)
            self._room += entry.size if entry else 0
            return entry is not None

    def item(self, id: str) -> bytes | None:
        """An output item's id says where it is: see `item_id`."""
        key, _, place = id.partition("_")[2].partition("_")
        entry = self.get(f"resp_{key}")
        index = int(place) if place.isascii() and place.isdigit() and len(place) < 9 else None
        return entry.output[index] if entry and index is not None and index < len(entry.output) else None


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"
