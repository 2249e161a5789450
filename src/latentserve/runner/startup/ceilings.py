"""The device's roofline: its memory bandwidth and its GEMM rates, measured."""

import time
from collections.abc import Callable

import torch

from latentserve.models.costs import Ceilings


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    on_gpu = device.type == "cuda"
    data = torch.rand(1 << (29 if on_gpu else 26), device=device)
    bandwidth, side = data.nbytes / _seconds(data.sum, on_gpu), 8192 if on_gpu else 1024
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    seconds = fp8_seconds = _seconds(lambda: matrix @ matrix, on_gpu)
    if on_gpu and torch.cuda.get_device_capability(device) >= (8, 9):
        fp8, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device=device)
        fp8_seconds = _seconds(lambda: torch._scaled_mm(fp8, fp8.T, one, one, out_dtype=torch.bfloat16), on_gpu)
    return Ceilings(bandwidth, 2 * side**3 / seconds, 2 * side**3 / fp8_seconds)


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
