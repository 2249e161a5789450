"""A one-shot all-reduce: each rank writes its values to every rank's inbox, and then adds up its own inbox.

Block b of a tensor always belongs to program b % PROGRAMS, which deals only with the same program of the other ranks.
A program counts its calls on the device, so a graph can replay it. In call n it
1. writes its blocks to half n % 2 of each inbox;
2. sets its flag on each rank to n, with release semantics, after a barrier that brings in all its threads' writes;
3. waits until every rank's flag is at least n, with acquire semantics, before a barrier that covers all their reads;
4. reads its inbox.

Two halves make a second exchange of flags needless. A rank overwrites a half in call n + 2, having seen every flag at
n + 1, and a peer sets that flag only after its kernel of call n has ended.

A program sends before it waits, and all of a grid fit on any GPU at once, so ranks cannot block each other.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.ops.runtime.launch import cdiv, launch
from latentserve.ops.runtime.pdl import pdl_wait_and_launch
from latentserve.ops.runtime.policy import ON_GPU

PROGRAMS, THREADS, BLOCK = 64, 128, 1024  # a thread moves 16 bytes of bfloat16 at a time
# A look at the flags takes 0.2 to 1 us. Looks are counted, since a program's threads would each read another time.
SOME_SECONDS, MANY_MINUTES = 2**22, 2**31 - 1


@triton.jit
def _store_release(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Not `tl.atomic_xchg`: PCIe has no atomics between GPUs."""
    if ON_GPU:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.release.sys.global.b64 [$1], $2; mov.u32 $0, 0; }",
            "=r,l,l,r",
            [pointers, values, mask.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    else:
        tl.store(pointers, values, mask)


@triton.jit
def _load_acquire(pointers: tl.tensor) -> tl.tensor:
    if ON_GPU:
        values = tl.inline_asm_elementwise(
            "ld.acquire.sys.global.b64 $0, [$1];", "=l,l", [pointers], dtype=tl.int64, is_pure=False, pack=1
        )
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def _any_behind(flags: tl.tensor, call: tl.tensor) -> tl.tensor:
    """There is a pointer for each thread, so the answer is reduced over all of them, and the same in each."""
    return tl.max((_load_acquire(flags) < call).to(tl.int32))


@triton.jit(do_not_specialize=["rank", "patience", "fatal"])
def _all_reduce(
    x: tl.tensor,
    residual: tl.tensor | None,
    count: int,
    inbox: tl.tensor,  # [2, RANKS, CAPACITY]
    flags: tl.tensor,  # [PROGRAMS, RANKS]
    addresses: tl.tensor,  # [2, RANKS]: of every rank's inbox, and of its flags
    calls: tl.tensor,  # [PROGRAMS]; -1 once the program has given up
    rank: int,
    patience: int,
    fatal: int,
    RANKS: tl.constexpr,
    CAPACITY: tl.constexpr,
    PROGRAMS: tl.constexpr,
    THREADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, thread = tl.program_id(0), tl.arange(0, THREADS)
    # The addresses never change. Each rank starts at another peer, so that the links are evenly busy.
    targets = ()
    for step in tl.static_range(RANKS):
        address = tl.load(addresses + (rank + step) % RANKS).to(tl.pointer_type(inbox.dtype.element_ty))
        targets += (tl.multiple_of(address, 16),)  # type: ignore[assignment]
    their_flags = tl.load(addresses + RANKS + thread % RANKS).to(tl.pointer_type(tl.int64)) + program * RANKS + rank
    own_flags = flags + program * RANKS + thread % RANKS
    pdl_wait_and_launch()

    call = tl.load(calls + program, volatile=True) + 1
    half, behind = (call & 1) * (RANKS * CAPACITY), 1
    if call > 0:  # one that has given up sends no more: a late peer may still be reading
        for start in range(program * BLOCK, count, PROGRAMS * BLOCK):
            index = start + tl.arange(0, BLOCK)
            values = tl.load(x + index, index < count)
            for step in tl.static_range(RANKS):
                tl.store(targets[step] + half + rank * CAPACITY + index, values, index < count)
        tl.debug_barrier()
        _store_release(their_flags, call, thread < RANKS)
        looks = 0
        while (behind > 0) & (looks < patience):
            behind = _any_behind(own_flags, call)
            looks += 1
        tl.debug_barrier()
        tl.store(calls + program, tl.where(behind > 0, -1, call))
    if ON_GPU and behind * fatal > 0:
        tl.inline_asm_elementwise("trap; mov.u32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1)

    for start in range(program * BLOCK, count, PROGRAMS * BLOCK):
        index = start + tl.arange(0, BLOCK)
        total = tl.zeros([BLOCK], tl.float32)
        for source in tl.static_range(RANKS):
            part = tl.load(inbox + half + source * CAPACITY + index, index < count, cache_modifier=".cg")
            total += part.to(tl.float32)
        if residual is not None:
            total += tl.load(residual + index, index < count).to(tl.float32)
        tl.store(x + index, tl.where(behind > 0, float("nan"), total).to(x.dtype.element_ty), index < count)


def buffer_bytes(ranks: int, capacity: int, dtype: torch.dtype) -> int:
    """Of one rank, for tensors of up to `capacity` elements: its inbox, and then its flags."""
    return 2 * ranks * capacity * dtype.itemsize + PROGRAMS * ranks * torch.int64.itemsize


class OneShot:
    """One rank's end. All ranks must make the same calls in the same order, each on one stream at a time."""

    def __init__(self, buffer: Tensor, addresses: Sequence[int], rank: int, capacity: int, dtype: torch.dtype) -> None:
        """`addresses` are those of all ranks' buffers, as this rank sees them. All are zero before the first call."""
        self.capacity, self.dtype, self.device = capacity, dtype, buffer.device
        self._rank, self._ranks = rank, len(addresses)
        inbox_bytes = 2 * self._ranks * capacity * dtype.itemsize
        self._inbox, self._flags = buffer[:inbox_bytes].view(dtype), buffer[inbox_bytes:].view(torch.int64)
        self._addresses = torch.tensor([addresses, [each + inbox_bytes for each in addresses]], device=self.device)
        self._calls = torch.zeros(PROGRAMS, dtype=torch.int64, device=self.device)
        # After this many looks for a peer, a program gives up: it writes NaN, then and in every later call.
        self.patience, self._fatal = SOME_SECONDS, False

    def serve(self) -> None:
        """From now on, wait longer than the driver does for a hung step, and then end the CUDA context."""
        self.patience, self._fatal = MANY_MINUTES, True

    def takes(self, x: Tensor) -> bool:
        """The same on every rank. Other counts than multiples of 16 would be compiled apart."""
        return x.dtype == self.dtype and 0 < x.numel() <= self.capacity and x.numel() % 16 == 0

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Adds in float32, in the order of the ranks and then the residual, and rounds once. It may overwrite x."""
        x, residual = x.contiguous(), None if residual is None else residual.contiguous()
        grid = (min(cdiv(x.numel(), BLOCK), PROGRAMS),)
        state = self._inbox, self._flags, self._addresses, self._calls, self._rank, self.patience, int(self._fatal)
        sizes = self._ranks, self._inbox.numel() // (2 * self._ranks), PROGRAMS, THREADS, BLOCK
        launch(_all_reduce, grid, x, residual, x.numel(), *state, *sizes, num_warps=THREADS // 32, pdl=True)
        return x

    def gave_up(self) -> bool:
        """Waits for the device."""
        return bool((self._calls < 0).any())
