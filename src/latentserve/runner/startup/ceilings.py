"""The device's roofline: its memory bandwidth and its GEMM rate, measured."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops: float


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    on_gpu = device.type == "cuda"
    data = torch.rand(1 << (29 if on_gpu else 26), device=device)
    side = 8192 if on_gpu else 1024
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return Ceilings(data.nbytes / _seconds(data.sum, on_gpu), 2 * side**3 / _seconds(lambda: matrix @ matrix, on_gpu))


def _seconds(work: Callable[[], object], on_gpu: bool, repeats: int = 20) -> float:
    times = []
    for _ in range(8):
        begun = time.perf_counter()
        for _ in range(repeats):
            work()
        if on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - begun) / repeats)
    return min(times)
