"""How fast a device multiplies matrices, and whether it gets them right."""

import time
from typing import NamedTuple

import numpy as np
import torch

from atoll.core.device import num_cores, pick_dtype, synchronize, use_threads
from atoll.diagnose.probe_results import ComputeSpeed
from atoll.probe.kernel_rates import dtype_name, measure_kernel_rates

_WINDOW_S = 0.15
_LONG_MATMUL_S = 0.005
_FIRST_SIDE = 512
_MAX_SIDE = 8192
# Sums of this many terms from -1 to 1 are exact even in bfloat16, in whatever order they are added.
_EXACT_SIDE = 256
_SAMPLED_ROWS = 8
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 2e-2, torch.float16: 5e-3}
"""Relative to a row's norm. That of float32 leaves room for TF32."""


class _MatmulTiming(NamedTuple):
    flops: float
    error: str | None


def measure_compute(device: torch.device, threads: int | None, num_islands: int) -> ComputeSpeed:
    threads = use_threads(threads, num_islands)
    timings = {dtype: _time_matmul(device, dtype) for dtype in _dtypes(device)}
    half_threads_flops = None
    if device.type == "cpu" and threads > 1:
        use_threads(threads // 2)
        half_threads_flops = _time_matmul(device, torch.float32).flops
        use_threads(threads)
    return ComputeSpeed(
        device=str(device),
        accelerators=0 if device.type == "cpu" else torch.accelerator.device_count(),
        cores=num_cores(),
        threads=threads,
        float32_flops=timings[torch.float32].flops,
        bfloat16_flops=timings[torch.bfloat16].flops if torch.bfloat16 in timings else None,
        float16_flops=timings[torch.float16].flops if torch.float16 in timings else None,
        half_threads_flops=half_threads_flops,
        error=check_matmul(device) or next((timing.error for timing in timings.values() if timing.error), None),
        rates=measure_kernel_rates(device, _dtypes(device)),
    )


def check_matmul(device: torch.device) -> str | None:
    """What is wrong with a fresh matmul in each dtype, if anything."""
    factors = np.random.default_rng().integers(-1, 2, (2, _EXACT_SIDE, _EXACT_SIDE), dtype=np.int32)
    expected = np.einsum("ij,jk", *factors)
    for dtype in _dtypes(device):
        left, right = torch.from_numpy(factors).to(device, dtype)
        product = torch.matmul(left, right).float().cpu().numpy()
        num_wrong = int((product != expected).sum())
        if num_wrong:
            return f"{num_wrong:,} of the {expected.size:,} values of a matmul in {dtype_name(dtype)} were wrong"
    return None


def _dtypes(device: torch.device) -> list[torch.dtype]:
    return list(dict.fromkeys([torch.float32, pick_dtype("auto", device)]))


def _time_matmul(device: torch.device, dtype: torch.dtype) -> _MatmulTiming:
    """It uses the wall clock, unlike `best_seconds`: a run would lose the same time to other programs."""

    def seconds_each(window_s: float) -> float:
        count = 0
        start = time.perf_counter()
        while count == 0 or time.perf_counter() - start < window_s:
            torch.matmul(left, right, out=product)
            synchronize(device)
            count += 1
        return (time.perf_counter() - start) / count

    side = _FIRST_SIDE
    while True:
        left, right = torch.randn(2, side, side, device=device, dtype=dtype)
        product = torch.empty_like(left)
        if min(seconds_each(0) for _ in range(3)) > _LONG_MATMUL_S or side == _MAX_SIDE:
            break
        side *= 2
    flops = 2 * side**3 / min(seconds_each(_WINDOW_S) for _ in range(2))

    # Check the last result, which the device computed when it was hottest.
    rows = slice(None, None, side // _SAMPLED_ROWS)
    expected = left[rows].cpu().double() @ right.cpu().double()
    row_errors = (product[rows].cpu().double() - expected).norm(dim=1) / expected.norm(dim=1)
    worst = row_errors.max().item()
    if worst < _TOLERANCE[dtype]:
        return _MatmulTiming(flops, None)
    return _MatmulTiming(flops, f"a row of a matmul in {dtype_name(dtype)} was off by {worst:.1%}")
