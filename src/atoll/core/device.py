"""The one place that knows which device a process computes on, and how to get the most from it."""

import ctypes
import gc
import platform
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch

from atoll.core import containers
from atoll.core.contention import adapt_to_load
from atoll.core.errors import UserError

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def pick_device(name: str, index: int = 0) -> torch.device:
    """The device that `--device` names, for this machine's process number `index`. They take the GPUs in turn."""
    accelerator = None if name == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    found = device_kind(accelerator) if accelerator else "cpu"
    if name not in ("auto", found):
        raise UserError(f"--device {name} is not available to torch {torch.__version__} here. Use --device {found}.")
    if accelerator is None:
        return torch.device("cpu")
    device = torch.device(accelerator.type, index % torch.accelerator.device_count())
    make_current(device)
    return device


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
    return device_module(device).get_device_name(device) if device_kind(device) == "cuda" else device.type


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The type to compute in. `auto` is bf16 only where it is native: emulated, it is slower than fp32."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        native = torch.cpu._is_avx512_bf16_supported()
    else:
        native = device_kind(device) != "cuda" or device_module(device).is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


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


def num_accelerators() -> int:
    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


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


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def side_thread(name: str, device: torch.device) -> ThreadPoolExecutor:
    """For work beside compute. Its own arithmetic takes one core, and starts no second pool of threads."""

    def init_thread() -> None:
        make_current(device)
        torch.get_num_threads()  # Or the first operation would take the process's count again.
        torch.set_num_threads(1)

    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(1, name)
    pool.submit(init_thread).result()
    torch.set_num_threads(threads)
    return pool


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take on `device`, within its container's limit."""
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[0]
    return containers.free_host_memory()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def host_copier(devices: Collection[torch.device]) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """A `copy(target, source)` for another thread. It sees the work queued so far, and holds up none that follows."""
    streams = {device: torch.Stream(device) for device in devices if device.type != "cpu"}
    for device, stream in streams.items():
        stream.wait_stream(torch.accelerator.current_stream(device))

    def copy(target: torch.Tensor, source: torch.Tensor) -> None:
        if source.device in streams:
            with streams[source.device]:
                target.copy_(source)
        else:
            np.copyto(target.numpy(), source.numpy())  # torch would start a second pool of threads.

    return copy


def best_seconds(work: Callable[[], Any], device: torch.device, repeats: int = 3) -> float:
    """The shortest time of `work` after one warm-up call. On a CPU, time lost to other processes does not count."""
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    times = []
    for _ in range(repeats + 1):
        synchronize(device)
        start = clock()
        work()
        synchronize(device)
        times.append(clock() - start)
    return min(times[1:])
