"""Who holds each page, and which free pages still carry a prefix."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

# Each is told the key, and the page or snapshot, of an entry that is evicted.
OnEvict = Sequence[Callable[[bytes, int], None]]


class PagePool:
    """Every operation takes constant time. A published page never changes until it is evicted."""

    def __init__(self, size: int, on_evict: OnEvict) -> None:
        self.size, self._on_evict = size, on_evict
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # published and unheld, oldest first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            key = self._key_of.pop(page)
            del self._page_of[key]
            for stash in self._on_evict:
                stash(key, page)
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._key_of:
            self._evictable[page] = None
        else:
            self._blank.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page for reuse, unless another already has this content."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def forget(self, key: bytes) -> None:
        if (page := self._page_of.pop(key, None)) is not None:
            del self._key_of[page]
            if page in self._evictable:
                del self._evictable[page]
                self._blank.append(page)

    def forget_all(self) -> None:
        self._blank += self._evictable
        self._evictable.clear()
        self._page_of.clear()
        self._key_of.clear()
