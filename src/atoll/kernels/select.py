"""The one place that decides which backend a process computes with."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec

import torch

from atoll.core.device import device_kind, device_module
from atoll.core.errors import UserError
from atoll.kernels.base import Backend
from atoll.kernels.cpu import library
from atoll.kernels.cpu.backend import CpuBackend, CpuTrainingBackend, NativeCpuBackend
from atoll.kernels.cuda.backend import CudaBackend
from atoll.kernels.cuda.checks import AMPERE, KernelChecks
from atoll.kernels.mps.backend import MpsBackend
from atoll.kernels.reference.backend import ReferenceBackend


def select_backend(
    device: torch.device, dtype: torch.dtype, kernels: str = "torch", say: Callable[[str], None] | None = None
) -> Backend:
    """`kernels` is serving's `--kernels`: auto, native or torch. If auto falls back to torch, `say` is told why."""
    if device.type == "cpu":
        return _cpu_backend(device, dtype, kernels, say)
    if device_kind(device) == "cuda":
        return _cuda_backend(device, dtype, kernels, say)
    if kernels == "native":
        raise _no_native_kernels("they are for CPUs and NVIDIA GPUs")
    if device_kind(device) == "mps":
        return MpsBackend(device, dtype, KernelChecks(say))
    return ReferenceBackend(device, dtype)


def select_training_backend(
    device: torch.device, dtype: torch.dtype, kernels: str = "auto", say: Callable[[str], None] | None = None
) -> Backend:
    """For `train` and `eval`. `kernels` decides only how a CPU runs quantized weights, 8-bit AdamW and attention.

    With torch the weights are dequantized, which is exact. With auto or native the matmuls are in int8.
    """
    if device.type != "cpu" or kernels == "torch":
        return select_backend(device, dtype, "torch", say)
    get_native = cache(partial(_load_cpu_kernels, library.load, kernels, say))
    get_attention = cache(partial(_load_cpu_kernels, library.load_causal_attention, kernels, say))
    if kernels == "native":
        get_native()
    return CpuTrainingBackend(device, dtype, get_native, get_attention)


def _cpu_backend(device: torch.device, dtype: torch.dtype, kernels: str, say: Callable[[str], None] | None) -> Backend:
    native = None if kernels == "torch" else _load_cpu_kernels(library.load, kernels, say)
    if native is None:
        return CpuBackend(device, dtype)
    # These kernels compute in fp32, and have no layout for fp16 weights.
    return NativeCpuBackend(device, torch.float32 if dtype == torch.float16 else dtype, native)


def _load_cpu_kernels(
    load: Callable[[], library.AnyLibrary], kernels: str, say: Callable[[str], None] | None
) -> library.AnyLibrary | None:
    try:
        return load()
    except library.KernelsUnavailable as error:
        if kernels == "native":
            raise _no_native_kernels(str(error)) from None
        if say:
            say(f"Using torch's kernels. atoll's own are faster and need GCC or clang, but {error}.")
        return None


def _cuda_backend(device: torch.device, dtype: torch.dtype, kernels: str, say: Callable[[str], None] | None) -> Backend:
    checks = KernelChecks(say)
    if kernels == "torch":
        return CudaBackend(device, dtype, checks)
    if device_module(device).get_device_capability(device) < AMPERE:
        need = "a GPU from sm_80 (A100, RTX 30) on"
    elif not find_spec("triton"):
        need = "Triton, which is not installed"
    else:
        from atoll.kernels.cuda.serving.backend import CudaServingBackend

        return CudaServingBackend(device, dtype, checks)
    if kernels == "native":
        raise _no_native_kernels(f"they need {need}")
    if say:
        say(f"Using torch's kernels. atoll's own are faster, but need {need}.")
    return CudaBackend(device, dtype, checks)


def _no_native_kernels(reason: str) -> UserError:
    return UserError(f"atoll cannot use its native kernels: {reason}. Try --kernels torch.")
