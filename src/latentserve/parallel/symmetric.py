"""Small all-reduces over torch's symmetric memory, and the trial at start-up that decides whether they are used.

Every stage of the trial ends with all ranks learning how it went on each. So all reach the same verdict, and none
waits in a collective that another has skipped.
"""

import logging
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from latentserve.parallel.group import Group
from latentserve.parallel.place import Gather

if TYPE_CHECKING:
    from latentserve.ops.all_reduce.kernels import OneShot

log = logging.getLogger(__name__)
T = TypeVar("T")

DTYPE = torch.bfloat16
INBOX_ELEMENTS = 2**22  # for all senders together: with 8 ranks, 73 tokens of DeepSeek V3
SMALLEST = 2**13  # elements: about one token
RENDEZVOUS_LIMIT = timedelta(seconds=30)
CHECKED_CALLS, TIMED_CALLS, REPEATS = 3, 32, 4  # calls of each size in a run, and runs


class _Dropped(Exception):
    """Raised on all ranks at once, with the reason."""


class SymmetricMemory:
    """A buffer on each GPU of a group, which all the others can write to."""

    def __init__(self, handle: dist.ProcessGroup, on_one_machine: bool) -> None:
        self._handle, self._on_one_machine = handle, on_one_machine

    def allocate(self, size: int) -> Tensor:
        from torch.distributed import _symmetric_memory

        if not self._on_one_machine:
            raise RuntimeError("the ranks of a replica's stage are on several machines")
        if os.environ.get("NCCL_P2P_DISABLE", "0") != "0":  # set where writes between cards are known to go wrong
            raise RuntimeError("NCCL_P2P_DISABLE is set")
        os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")  # unused, and setting it up can fail
        return _symmetric_memory.empty(
            size, dtype=torch.uint8, device=torch.device("cuda", torch.cuda.current_device())
        )

    def share(self, buffer: Tensor) -> list[int]:
        """The addresses of all ranks' buffers. Torch keeps them mapped for as long as this rank's is allocated."""
        from torch.distributed import _symmetric_memory

        store = self._handle.get_group_store()
        usual = store.timeout  # type: ignore[attr-defined]
        store.set_timeout(RENDEZVOUS_LIMIT)  # a peer that fails here never answers
        try:
            addresses: list[int] = _symmetric_memory.rendezvous(buffer, self._handle).buffer_ptrs
        finally:
            store.set_timeout(usual)
        if addresses[self._handle.rank()] != buffer.data_ptr():
            raise RuntimeError("the buffer is not at the start of its allocation")
        return addresses


class Trial:
    """Compares the one-shot kernel with the group's own all-reduce, for its result and then for its speed."""

    def __init__(self, group: Group, memory: SymmetricMemory, gather: Gather, can_capture: bool) -> None:
        """`gather` joins all ranks of the engine, so that every group gets the same verdict."""
        self._group, self._memory, self._gather, self._can_capture = group, memory, gather, can_capture
        self._sizes = [SMALLEST << power for power in range((INBOX_ELEMENTS // group.size // SMALLEST).bit_length())]

    def run(self) -> "OneShot | None":
        """The kernel, set to take the sizes at which it won."""
        try:
            buffer = self._together(self._allocate)
            one_shot = self._together(lambda: self._new_one_shot(buffer, self._memory.share(buffer)))
            self._check(one_shot)
            one_shot.capacity = self._largest_win(one_shot)
        except _Dropped as reason:
            log.warning("Small all-reduces will not use symmetric memory: %s", reason)
            return None
        one_shot.serve()
        return one_shot

    def _together(self, stage: Callable[[], T]) -> T:
        try:
            result = stage()
        except Exception as error:  # symmetric memory is experimental, and depends on the driver and the links
            self._agree(str(error).strip().partition("\n")[0] or repr(error))
            raise
        self._agree(None)
        return result

    def _agree(self, failure: str | None) -> None:
        for rank, (reason,) in enumerate(self._gather([failure])):
            if reason:
                raise _Dropped(f"on rank {rank}, {reason.rstrip('.')}.")

    def _new_one_shot(self, buffer: Tensor, addresses: list[int]) -> "OneShot":
        from latentserve.ops.all_reduce.kernels import OneShot

        return OneShot(buffer, addresses, self._group.rank, self._sizes[-1], DTYPE)

    def _allocate(self) -> Tensor:
        """Also runs the kernel without peers. Compiling it later could take longer than they wait."""
        from latentserve.ops.all_reduce.kernels import buffer_bytes

        buffer = self._memory.allocate(buffer_bytes(self._group.size, self._sizes[-1], DTYPE))
        alone = self._new_one_shot(buffer, [buffer.data_ptr()] * self._group.size)
        alone.patience, x = 0, torch.zeros(SMALLEST, dtype=DTYPE, device=buffer.device)
        alone(alone(x), x.clone())
        buffer.zero_()
        alone.gave_up()  # waits for the device: no peer may write before the zeros are there
        return buffer

    def _check(self, one_shot: "OneShot") -> None:
        """Sums of small integers are exact in any order. Calls follow each other closely, each with other values."""
        generator, cases = torch.Generator().manual_seed(self._group.rank), []
        for call, size in enumerate(self._sizes * CHECKED_CALLS):
            x, residual = torch.randint(-7, 8, (2, size), generator=generator).to(one_shot.device, DTYPE)
            expected = self._group.all_reduce(x.clone())
            cases.append((x, residual, expected + residual) if call % 2 else (x, None, expected))
        wrong = torch.zeros((), dtype=torch.bool, device=one_shot.device)

        def compare() -> None:
            results = [one_shot(x.clone(), residual) for x, residual, _ in cases]
            for result, (*_, expected) in zip(results, cases, strict=True):
                wrong.logical_or_((result != expected).any())

        self._seconds(compare, one_shot)
        self._agree("its sums are wrong" if wrong else None)

    def _largest_win(self, one_shot: "OneShot") -> int:
        """The size up to which it is faster every time, on each candidate's slowest rank."""
        largest = 0
        for size in self._sizes:
            ours, theirs = (self._call_seconds(each, size, one_shot) for each in (one_shot, self._group.all_reduce_add))
            if ours >= theirs and not largest:
                raise _Dropped(f"it takes {ours * 1e6:.1f} us, against {theirs * 1e6:.1f} without it.")
            if ours >= theirs:
                break
            largest = size
        return largest

    def _call_seconds(self, all_reduce: Callable[[Tensor, Tensor], Tensor], size: int, one_shot: "OneShot") -> float:
        x, residual = torch.zeros(2, size, dtype=DTYPE, device=one_shot.device)
        own = self._seconds(lambda: [all_reduce(x, residual) for _ in range(TIMED_CALLS)], one_shot)
        return max(seconds for (seconds,) in self._gather([own])) / TIMED_CALLS

    def _seconds(self, work: Callable[[], object], one_shot: "OneShot") -> float:
        """The best of a few runs. In a graph, as in a step: otherwise this would time the launches."""
        self._gather([])
        work()
        if self._can_capture:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                work()
            work = graph.replay
            self._gather([])
        times = []
        for _ in range(REPEATS):
            begun = time.perf_counter()
            work()
            gave_up = one_shot.gave_up()
            times.append(time.perf_counter() - begun)
        self._agree("a peer's writes did not arrive in time" if gave_up else None)
        return min(times)
