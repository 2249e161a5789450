"""One timer for our kernels and the peers'. A card slows as it warms, so runs of unequal length do not compare."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

GRAPH_MILLISECONDS = 30


class Case(NamedTuple):
    name: str
    calls: Sequence[Callable[[], object]]  # taken in turn; several sets of inputs keep the data out of L2
    bytes: float = 0
    flops: float = 0


def rand(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def microseconds(case: Case) -> float:
    turn = itertools.cycle(case.calls)
    for call in case.calls:
        call()
    torch.cuda.synchronize()  # the timer has a stream of its own
    return do_bench_cudagraph(lambda: next(turn)(), rep=GRAPH_MILLISECONDS, return_mode="median") * 1e3


@torch.inference_mode()
def report(cases: Iterable[Case]) -> None:
    print(torch.cuda.get_device_name())
    for case in cases:
        time = microseconds(case)
        bandwidth = f"{case.bytes / time / 1e3:6.0f} GB/s" if case.bytes else ""
        arithmetic = f"{case.flops / time / 1e6:6.0f} TFLOP/s" if case.flops else ""
        print(f"{case.name:64} {time:9.1f} us {bandwidth:11} {arithmetic}", flush=True)
