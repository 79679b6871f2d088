"""The one place that knows which device a process computes on, and how to get the most from it."""

import ctypes
import gc
import platform
import re
import sys
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch

from atoll.core import containers
from atoll.core.contention import adapt_to_load
from atoll.core.errors import UserError

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_EMULATES_BFLOAT16 = re.compile(r"Apple M[12]\b")

_picked_accelerators: set[torch.device] = set()
"""A process asks nothing of a GPU that it has not picked, since that would start the driver and take memory."""


def pick_device(name: str, index: int = 0) -> torch.device:
    """The device that `--device` names, for this machine's process number `index`. They take the GPUs in turn."""
    accelerator = None if name == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    found = device_kind(accelerator) if accelerator else "cpu"
    if name not in ("auto", found):
        raise UserError(f"--device {name} is not available: {_why_unavailable(name)}. Or use --device {found}.")
    if accelerator is None:
        return torch.device("cpu")
    device = torch.device(accelerator.type, index % torch.accelerator.device_count())
    make_current(device)
    _picked_accelerators.add(device)
    return device


def _why_unavailable(name: str) -> str:
    built_for = torch.accelerator.current_accelerator()
    is_built = built_for is not None and device_kind(built_for) == name
    if name == "mps":
        if is_built:
            return "torch finds no Metal GPU. It needs Apple silicon and macOS 14 or later"
        return f"torch {torch.__version__} was built without MPS. It needs a Mac with Apple silicon"
    if is_built:
        return "torch finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch"


def make_current(device: torch.device) -> None:
    """Each thread has a current device of its own, which starts as the first."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index or 0)


def device_module(device: torch.device) -> Any:
    """`torch.cuda`, `torch.mps` or their like."""
    return torch.get_device_module(device.type)


def device_kind(device: torch.device) -> str:
    """Whose rules the device follows: cpu, cuda or mps. A device from outside torch may declare those of another."""
    if device.type in ("cpu", "meta"):
        return device.type
    return getattr(device_module(device), "kind", device.type)


def hardware_name(device: torch.device) -> str:
    """An accelerator's model. It is empty for a CPU."""
    if device.type == "cpu":
        return ""
    kind = device_kind(device)
    if kind == "mps":
        return torch.backends.mps.get_name()
    return device_module(device).get_device_name(device) if kind == "cuda" else device.type


def has_unified_memory(device: torch.device) -> bool:
    """Whether an accelerator takes its memory from the host's."""
    return device_kind(device) == "mps"


def allows_side_threads(device: torch.device) -> bool:
    """Whether two threads may use the device at once. On MPS that can abort the process."""
    return device_kind(device) != "mps"


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The type to compute in. `auto` is bf16 only where it is native: emulated, it is slower than fp32.

    NVIDIA GPUs without it get fp16, which their tensor cores have.
    """
    if name != "auto":
        return getattr(torch, name)
    if _has_native_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device_kind(device) == "cuda" else torch.float32


def _has_native_bfloat16(device: torch.device) -> bool:
    kind = device_kind(device)
    if kind == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    if kind == "mps":
        return not _EMULATES_BFLOAT16.match(hardware_name(device))
    return kind != "cuda" or device_module(device).is_bf16_supported(including_emulation=False)


def use_threads(threads: int | None, num_processes: int = 1) -> int:
    """Set this process's threads; by default, its share of the cores, and at most OMP_NUM_THREADS."""
    containers.limit_thread_pools()
    share = max(1, num_cores() // num_processes)
    count = threads or min(share, containers.thread_limit() or share)
    torch.set_num_threads(count)
    adapt_to_load(count, is_fixed=bool(threads))
    return count


def num_cores() -> int:
    """Physical cores that this process may use, within its container's quota."""
    allowed = containers.num_allowed_cpus()
    return min(allowed, psutil.cpu_count(logical=False) or allowed, containers.cpu_quota() or allowed)


def num_accelerators(name: str) -> int:
    """The GPUs that `--device` allows. Counting them does not start CUDA, so the process can still fork."""
    return 0 if name == "cpu" else torch.accelerator.device_count()


def reuse_buffers() -> None:
    """Keep freed memory in the process. glibc otherwise unmaps each large tensor, and the next one faults it in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory() -> None:
    """Give back what is no longer used, between phases that need memory of different shapes."""
    gc.collect()
    trim_heap()
    for device in list(_picked_accelerators):
        device_module(device).empty_cache()


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class _CallingThread(ThreadPoolExecutor):
    """Runs each task as it is submitted."""

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(task(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def side_thread(name: str, device: torch.device, num_threads: int = 1) -> ThreadPoolExecutor:
    """For work beside compute. By default its own arithmetic takes one core, and starts no second pool of threads.

    Where the device allows no second thread, a task runs inside `submit`. So it must not wait for its caller.
    """
    if not allows_side_threads(device):
        return _CallingThread()

    def init_thread() -> None:
        make_current(device)
        torch.get_num_threads()  # Or the first operation would take the process's count again.
        torch.set_num_threads(num_threads)

    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(1, name)
    pool.submit(init_thread).result()
    torch.set_num_threads(threads)
    return pool


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take on `device`, within its container's limit.

    The blocks that torch's allocator has cached count as free, since it reuses or releases them before it fails.
    """
    if device.type == "cpu":
        return containers.free_host_memory()
    if device_kind(device) == "mps":
        return _free_unified_memory(device_module(device))
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


def _free_unified_memory(mps: Any) -> int:
    """Within Metal's working set and the host's free memory. `torch.accelerator` cannot tell it before torch 2.13."""
    allocated = mps.current_allocated_memory()
    cached = mps.driver_allocated_memory() - allocated
    return max(0, min(mps.recommended_max_memory() - allocated, containers.free_host_memory() + cached))


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A host tensor on `device`. On CUDA the host does not wait for the copy, and may change `tensor` at once."""
    if device_kind(device) != "cuda":
        return tensor.to(device)
    # torch's pinned allocator hands this block out again only when the copy is done.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def host_copier(devices: Collection[torch.device]) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """A `copy(target, source)` for another thread. It sees the work queued so far, and holds up none that follows."""
    streams = {device: torch.Stream(device) for device in devices if device_kind(device) not in ("cpu", "mps")}
    for device, stream in streams.items():
        stream.wait_stream(torch.accelerator.current_stream(device))

    def copy(target: torch.Tensor, source: torch.Tensor) -> None:
        if source.device in streams:
            # Or leaving the stream would return to the first GPU, and take memory there for a context.
            make_current(source.device)
            with streams[source.device]:
                target.copy_(source)
        elif source.is_cpu:
            np.copyto(target.numpy(), source.numpy())  # torch would start a second pool of threads.
        else:  # MPS has one stream.
            target.copy_(source)

    return copy


def best_seconds(work: Callable[[], Any], device: torch.device, repeats: int = 3) -> float:
    """The shortest time of `work` after one warm-up call. On a CPU, time lost to other processes does not count."""
    # Windows counts a thread's time in ticks of 16 ms, so most work would take none.
    clock = time.thread_time if device.type == "cpu" and sys.platform != "win32" else time.perf_counter
    times = []
    for _ in range(repeats + 1):
        synchronize(device)
        start = clock()
        work()
        synchronize(device)
        times.append(clock() - start)
    return min(times[1:])


def matmul_flops_per_s(device: torch.device, dtype: torch.dtype) -> float:
    """The best of a few matmuls that are large enough to time. It takes a fraction of a second."""
    for size in (768, 1536, 4096):
        square = torch.ones(size, size, dtype=dtype, device=device)
        seconds = best_seconds(partial(torch.matmul, square, square), device, repeats=10)
        if seconds > 1e-3:
            break
    return 2 * size**3 / seconds
