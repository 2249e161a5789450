"""How much the cache holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Capacity:
    """Snapshots are stored like slots, and numbered after them."""

    page_size: int
    pages: int
    slots: int
    snapshots: int = 0
    has_slot_state: bool = False  # if so, a prefix can be reused only up to a snapshot
    host_pages: int = 0
    host_snapshots: int = 0
    staged_pages: int = 0  # how many move to or from the host in one piece
