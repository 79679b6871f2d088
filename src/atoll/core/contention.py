"""Keeps compute threads fast while other programs use the same cores.

OpenMP's threads spin while they wait for each other. That is fastest on free cores, but ruinous when the awaited thread
has no core to run on. So under contention they sleep instead. torch keeps its number of threads, since that decides the
order of fp32 sums, and a result must not depend on the load. atoll's native kernels give the same bits on any number
of threads, so they also shrink to the cores that are free.
"""

import ctypes
import math
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

_SAMPLE_S = 0.2
_TOLERATED_CORES = 0.3
"""Spinning still wins if other programs take this much from the threads' cores."""
_NOISE_PER_CORE = 0.01
_MIN_SAMPLES = 2
"""Samples in a row that must agree before the thread count changes."""
_MAX_SAMPLES = 150
"""The most that an increase must wait for, after earlier ones have failed."""
_SETTLED_SAMPLES = 25
"""An increase that has lasted for this many samples was right."""
_IDLE_SAMPLES = 10
"""After so many with no other load at all, the count rises however often that has failed."""
_STAT = Path("/proc/stat")


@dataclass(frozen=True)
class CpuLoad:
    """What other processes used of this one's logical cores during one sample, in cores."""

    num_cores: int
    others: float
    niced: float = 0.0
    """The part of `others` that has a low priority, and may give way if this process asks for more."""


class ThreadPolicy:
    """Decides how many of `threads` have a core of their own. It does no I/O and reads no clock."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.usable = threads
        self._samples_below = 0
        self._samples_above = 0
        self._samples_idle = 0
        self._samples_since_increase = _SETTLED_SAMPLES
        self._samples_to_increase = _MIN_SAMPLES

    def update(self, load: CpuLoad) -> None:
        fitting = self._threads_that_fit(load.num_cores, load.others)
        fitting_without_niced = self._threads_that_fit(load.num_cores, load.others - load.niced)
        self._samples_below = self._samples_below + 1 if fitting < self.usable else 0
        self._samples_above = self._samples_above + 1 if fitting_without_niced > self.usable else 0
        self._samples_idle = self._samples_idle + 1 if load.others < _TOLERATED_CORES else 0
        self._samples_since_increase += 1
        if self._samples_below >= _MIN_SAMPLES:
            # Cores can look free only because every process has backed off. Each failed increase delays the next.
            has_failed = self._samples_since_increase < _SETTLED_SAMPLES
            if has_failed:
                self._samples_to_increase = min(4 * self._samples_to_increase, _MAX_SAMPLES)
            elif self.usable == self.threads:
                self._samples_to_increase = _MIN_SAMPLES
            self._change_to(fitting)
        elif self._samples_above >= self._samples_to_increase or (
            self._samples_above and self._samples_idle >= _IDLE_SAMPLES
        ):
            self._samples_since_increase = 0
            self._change_to(fitting_without_niced)

    def _threads_that_fit(self, num_cores: int, taken: float) -> int:
        free = num_cores - taken + _TOLERATED_CORES + _NOISE_PER_CORE * num_cores
        return max(1, min(math.floor(free), self.threads))

    def _change_to(self, usable: int) -> None:
        self.usable = usable
        self._samples_below = 0
        self._samples_above = 0


@dataclass(frozen=True)
class CpuCounters:
    """Seconds so far: of the clock, of this process, and of all processes on the given cores."""

    cores: frozenset[int]
    wall_s: float
    own_s: float
    busy_s: float
    niced_s: float

    @classmethod
    def read(cls, cores: Collection[int], stat: Path = _STAT) -> "CpuCounters":
        names = {f"cpu{core}" for core in cores}
        busy_ticks = 0
        niced_ticks = 0
        for line in stat.read_text().splitlines():
            name, _, rest = line.partition(" ")
            if name in names:
                user, nice, system, _idle, _iowait, irq, softirq = map(int, rest.split()[:7])
                busy_ticks += user + nice + system + irq + softirq
                niced_ticks += nice
        tick_s = 1 / os.sysconf("SC_CLK_TCK")
        return cls(frozenset(cores), time.monotonic(), time.process_time(), busy_ticks * tick_s, niced_ticks * tick_s)

    def load_since(self, before: "CpuCounters", is_niced: bool) -> CpuLoad:
        """If this process `is_niced` itself, no other is expected to give way."""
        wall_s = self.wall_s - before.wall_s
        others_s = max(0.0, (self.busy_s - before.busy_s) - (self.own_s - before.own_s))
        niced_s = 0.0 if is_niced else min(self.niced_s - before.niced_s, others_s)
        return CpuLoad(len(self.cores), others_s / wall_s, niced_s / wall_s)


@contextmanager
def passive_waiting(num_cores: int) -> Iterator[None]:
    """Make this process's OpenMP threads sleep when they wait, as OMP_WAIT_POLICY can do only before torch is loaded.

    libgomp spins 100 times, not 300,000, while it manages more threads than there are cores (see GOMP_SPINCOUNT in its
    manual). So this keeps a second pool of idle threads, which ends with the thread that started it.
    """
    openmp = ctypes.CDLL(torch._C.__file__)  # Its symbols include those of the OpenMP library that torch uses.
    started = threading.Event()
    released = threading.Event()

    def hold_pool() -> None:
        try:
            openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, num_cores, 0)
        finally:
            started.set()
        released.wait()

    holder = threading.Thread(target=hold_pool, name="atoll-idle-pool", daemon=True)
    holder.start()
    started.wait()
    try:
        yield
    finally:
        released.set()
        holder.join()


class ContentionMonitor:
    """Samples the load on a thread of its own, so it also acts within a step. A count that `is_fixed` never shrinks."""

    def __init__(self, threads: int, is_fixed: bool) -> None:
        self.policy = ThreadPolicy(threads)
        self.is_fixed = is_fixed
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="atoll-contention", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        before = CpuCounters.read(os.sched_getaffinity(0))
        num_cores = len(before.cores)
        is_passive = False
        with ExitStack() as passive:
            while not self._stopped.wait(_SAMPLE_S):
                now = CpuCounters.read(os.sched_getaffinity(0))
                if now.cores == before.cores:
                    self.policy.update(now.load_since(before, is_niced=os.getpriority(os.PRIO_PROCESS, 0) > 0))
                before = now
                is_contended = self.policy.usable < self.policy.threads
                if is_contended and not is_passive:
                    passive.enter_context(passive_waiting(num_cores))
                elif not is_contended:
                    passive.close()
                is_passive = is_contended


_monitor: ContentionMonitor | None = None


def _forget_monitor() -> None:
    global _monitor
    _monitor = None


# A forked process lacks the monitor's thread, which may have held one of its locks.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_monitor)


def adapt_to_load(threads: int, is_fixed: bool) -> None:
    """From now on, for the whole process. It needs Linux's counters, and one thread has nothing to adapt."""
    global _monitor
    if _monitor:
        _monitor.stop()
        _monitor = None
    if threads > 1 and os.access(_STAT, os.R_OK) and torch.backends.openmp.is_available():
        _monitor = ContentionMonitor(threads, is_fixed)


def usable_threads() -> int:
    """The threads to use now, for work whose result does not depend on their number."""
    threads = torch.get_num_threads()
    monitor = _monitor
    if monitor is None or monitor.is_fixed:
        return threads
    return min(threads, monitor.policy.usable)
