"""The memory and CPU limits that a container, a batch job or the environment sets for this process."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_POOL_VARIABLES = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
"""The first sizes the pools of torch, numpy and pyarrow, the second that of tokenizers, the third torch.compile's."""


def _cgroup_folders(controller: str, own: Path, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of each control group from the process's own up, and whether it is of cgroup v2.

    A container does not see the groups above it, so some of the folders may be missing.
    """
    if not own.exists():
        return
    for line in own.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        is_v2 = not controllers
        if not is_v2 and controller not in controllers.split(","):
            continue
        # v1 mounts some controllers together, as in "cpu,cpuacct", and links each one's name to that folder.
        mount = root if is_v2 else root / controller
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            yield mount / ancestor, is_v2


def _read_counters(path: Path) -> dict[str, str]:
    return dict(line.split() for line in path.read_text().splitlines())


def rooms(own: Path = _OWN_CGROUPS, root: Path = _CGROUP_ROOT) -> Iterator[int]:
    """The bytes that are left under each memory limit. Memory that the system can take back counts as left."""
    for folder, is_v2 in _cgroup_folders("memory", own, root):
        limit_file, used_key = ("memory.max", "anon") if is_v2 else ("memory.limit_in_bytes", "total_rss")
        with suppress(OSError, ValueError):  # "max" is no limit.
            limit_bytes = int((folder / limit_file).read_text())
            used_bytes = int(_read_counters(folder / "memory.stat").get(used_key, 0))
            yield limit_bytes - used_bytes


def free_host_memory() -> int:
    """Bytes that this process and its children can still take."""
    return max(0, min([psutil.virtual_memory().available, *rooms()]))


def num_oom_kills(own: Path = _OWN_CGROUPS, root: Path = _CGROUP_ROOT, vmstat: Path = Path("/proc/vmstat")) -> int:
    """Processes killed for lack of memory so far: in this control group if it keeps a count, else on the machine."""
    groups = _cgroup_folders("memory", own, root)
    files = [folder / ("memory.events" if is_v2 else "memory.oom_control") for folder, is_v2 in groups]
    for path in (*files, vmstat):
        with suppress(OSError, KeyError, ValueError):
            return int(_read_counters(path)["oom_kill"])
    return 0


def cpu_quota(own: Path = _OWN_CGROUPS, root: Path = _CGROUP_ROOT) -> int | None:
    """The tightest quota of CPU time, to the nearest whole core."""
    quotas = []
    for folder, is_v2 in _cgroup_folders("cpu", own, root):
        names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # No quota is "max" in v2, and -1 in v1.
            text = " ".join((folder / name).read_text() for name in names)
            quota_us, period_us = map(int, text.split())
            if quota_us > 0:
                quotas.append(quota_us / period_us)
    return max(1, math.floor(min(quotas) + 0.5)) if quotas else None


def num_allowed_cpus() -> int:
    """Logical cores that this process may run on, whatever its quota."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_limit() -> int | None:
    """The lower of the CPU quota and OMP_NUM_THREADS. Like OpenMP, it ignores a value that is no positive number."""
    limits = [cpu_quota()]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    return min((limit for limit in limits if limit and limit > 0), default=None)


def limit_thread_pools() -> None:
    """Keep libraries that size their pools by the host's cores within `thread_limit`. Call it before they start."""
    limit = thread_limit()
    if limit and limit < num_allowed_cpus():
        for name in _POOL_VARIABLES:
            os.environ.setdefault(name, str(limit))
