"""The order in which sequences are admitted, and preempted."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter

from latentserve.scheduler.sequence import Sequence

TURNS_PER_BATCH = 16  # a turn admits this share of the slots: the usual n starts together, and shares its prompt
_arrival = attrgetter("arrival")


@dataclass(slots=True)
class _Group:
    """The sequences of one request."""

    waiting: list[Sequence] = field(default_factory=list)  # by arrival
    running: int = 0
    admitted: int = 0  # in this turn
    behind: int = 0  # all that arrived before this go before its next turn


class WaitingQueue:
    """By priority, then by arrival. A request stands in line once, however many choices it has.

    One that holds a turn's worth of slots yields to all that hold fewer, and one that has had its turn goes to the
    back. So its choices get every slot that nobody else wants, and a share of the others.
    """

    def __init__(self, slots: int) -> None:
        self._turn = max(1, slots // TURNS_PER_BATCH)
        self._sequences: dict[int, Sequence] = {}
        self._groups: dict[int, _Group] = {}
        self._line: list[tuple[int, ...]] = []  # sorted places
        self._last_arrival = 0

    def __len__(self) -> int:
        return len(self._sequences)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.request.id] = sequence
        self._last_arrival = max(self._last_arrival, sequence.arrival)
        with self._moving(sequence.group) as group:
            insort(group.waiting, sequence, key=_arrival)

    def peek(self, index: int = 0) -> Sequence | None:
        """The next sequence of the request that stands at `index`."""
        return self._groups[self._line[index][-1]].waiting[0] if index < len(self._line) else None

    def remove(self, id: int, admitted: bool = False) -> Sequence | None:
        if sequence := self._sequences.pop(id, None):
            with self._moving(sequence.group) as group:
                del group.waiting[bisect_left(group.waiting, sequence.arrival, key=_arrival)]
                group.running += admitted
                group.admitted += admitted
        return sequence

    def released(self, sequence: Sequence) -> None:
        """An admitted sequence has given up its slot."""
        with self._moving(sequence.group) as group:
            group.running -= 1
            if group.waiting and group.admitted >= self._turn:
                group.admitted, group.behind = 0, self._last_arrival + 1

    def preemption_order(self, sequence: Sequence) -> tuple[int, int, int]:
        """Of running sequences, the highest goes first."""
        return sequence.request.priority, self._groups[sequence.group].running, sequence.arrival

    def _place(self, group: _Group) -> tuple[int, ...]:
        first = group.waiting[0]
        return first.request.priority, group.running // self._turn, max(first.arrival, group.behind), first.group

    @contextmanager
    def _moving(self, id: int) -> Iterator[_Group]:
        """Takes the group out of the line while what decides its place changes."""
        group = self._groups.setdefault(id, _Group())
        if group.waiting:
            del self._line[bisect_left(self._line, self._place(group))]
        yield group
        if group.waiting:
            insort(self._line, self._place(group))
        elif not group.running:
            del self._groups[id]
