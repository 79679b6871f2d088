"""How fast a device multiplies matrices, and whether it gets them right."""

import time

import numpy as np
import torch

from atoll.core.device import num_cores, pick_dtype, synchronize, use_threads
from atoll.diagnose.probe_results import ComputeSpeed
from atoll.probe.rates import measure_rates

_WINDOW_S = 0.15
_LONG_PRODUCT_S = 0.005
_FIRST_SIDE = 512
_MAX_SIDE = 8192
# Sums of this many terms from -1 to 1 are exact even in bfloat16, in whatever order they are added.
_EXACT_SIDE = 256
_SAMPLED_ROWS = 8
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 2e-2}
"""Of a row's norm. That of float32 leaves room for TF32."""


def measure_compute(device: torch.device, threads: int | None, num_islands: int) -> ComputeSpeed:
    threads = use_threads(threads, num_islands)
    timed = {dtype: _time(device, dtype) for dtype in _dtypes(device)}
    halved = None
    if device.type == "cpu" and threads > 1:
        use_threads(threads // 2)
        halved, _ = _time(device, torch.float32)
        use_threads(threads)
    return ComputeSpeed(
        device=str(device),
        accelerators=0 if device.type == "cpu" else torch.accelerator.device_count(),
        cores=num_cores(),
        threads=threads,
        float32_flops=timed[torch.float32][0],
        bfloat16_flops=timed[torch.bfloat16][0] if torch.bfloat16 in timed else None,
        half_threads_flops=halved,
        error=check_products(device) or next((error for _, error in timed.values() if error), None),
        rates=measure_rates(device, _dtypes(device)),
    )


def check_products(device: torch.device) -> str | None:
    """What is wrong with a fresh product in each type, if anything."""
    factors = np.random.default_rng().integers(-1, 2, (2, _EXACT_SIDE, _EXACT_SIDE), dtype=np.int32)
    expected = np.einsum("ij,jk", *factors)
    for dtype in _dtypes(device):
        left, right = torch.from_numpy(factors).to(device, dtype)
        if num_wrong := int((torch.matmul(left, right).float().cpu().numpy() != expected).sum()):
            return f"{num_wrong:,} of the {expected.size:,} values of a product in {_name(dtype)} were wrong"
    return None


def _dtypes(device: torch.device) -> list[torch.dtype]:
    return list(dict.fromkeys([torch.float32, pick_dtype("auto", device)]))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _time(device: torch.device, dtype: torch.dtype) -> tuple[float, str | None]:
    """By the wall clock, unlike `best_seconds`: a run would lose to other programs what this does."""

    def seconds_each(window_s: float) -> float:
        count = 0
        start = time.perf_counter()
        while not count or time.perf_counter() - start < window_s:
            torch.matmul(left, right, out=product)
            synchronize(device)
            count += 1
        return (time.perf_counter() - start) / count

    side = _FIRST_SIDE
    while True:
        left, right = torch.randn(2, side, side, device=device, dtype=dtype)
        product = torch.empty_like(left)
        if min(seconds_each(0) for _ in range(3)) > _LONG_PRODUCT_S or side == _MAX_SIDE:
            break
        side *= 2
    flops = 2 * side**3 / min(seconds_each(_WINDOW_S) for _ in range(2))

    # The last product, which the device made when it was hottest.
    rows = slice(None, None, side // _SAMPLED_ROWS)
    expected = left[rows].cpu().double() @ right.cpu().double()
    off = ((product[rows].cpu().double() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    return flops, None if off < _TOLERANCE[dtype] else f"a row of a product in {_name(dtype)} was off by {off:.1%}"
