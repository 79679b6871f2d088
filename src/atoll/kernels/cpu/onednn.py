"""oneDNN's fp32 matmul, and whether it beats the BLAS on this machine, as it does on recent AMD CPUs."""

import os
import platform
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from atoll.core.device import best_seconds
from atoll.core.files import cache_dir
from atoll.core.locks import locked_file
from atoll.core.seeds import derive
from atoll.kernels.reference.backend import MIN_SPEEDUP


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def faster_matmuls() -> frozenset[str]:
    """Which of a linear layer's matmuls to run in oneDNN: for the "output", or the "input" or "weight" gradient."""
    if not torch.backends.mkldnn.is_available():
        return frozenset()
    # Remembered, so that one machine always rounds the same way.
    machine = derive(platform.node(), torch.backends.cpu.get_cpu_capability(), torch.__version__)
    with (cache_dir("kernels") / f"{machine:x}").open("a+", encoding="utf-8") as memo, locked_file(memo, wait=True):
        if not memo.seek(0, os.SEEK_END):
            print(*_time_matmuls(), file=memo)
        memo.seek(0)
        return frozenset(memo.read().split())


def _time_matmuls() -> list[str]:
    x = torch.ones(384, 512)
    weight = torch.ones(768, 512)
    dy = torch.ones(384, 768)
    operands = {"output": (x, weight), "input": (dy, weight.T), "weight": (dy.T, x.T)}
    # On one thread: on a busy machine, several mostly wait for each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    faster = [name for name, (left, right) in operands.items() if _is_faster(left, right)]
    torch.set_num_threads(threads)
    return faster


def _is_faster(left: Tensor, right: Tensor) -> bool:
    onednn_s = []
    blas_s = []
    for _ in range(3):
        onednn_s.append(best_seconds(partial(linear, left, right), left.device, 5))
        blas_s.append(best_seconds(partial(F.linear, left, right), left.device, 5))
    return min(onednn_s) * MIN_SPEEDUP < min(blas_s)
