"""Accounts for the time in which the trainer has no rollouts, and tells the doctor what it waited for."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

from atoll.diagnose.entries import FindingKind, RolloutStall
from atoll.reinforcement.worker_pool import WorkerPool
from atoll.reinforcement.workers import RemoteWorker, RolloutWorker
from atoll.training.telemetry.recorder import TimingRecorder

_MIN_STALL_SHARE = 0.25
"""Of a step's time."""
_MIN_STALL_S = 0.25
_MIN_SLOWDOWN = 2.5
_REMEMBERED_STEPS = 32

_Cause = tuple[FindingKind, RolloutWorker | None]


class _Latency(NamedTuple):
    """A small batch makes a token slow, and a large one makes a forward pass slow. On a slow machine both are."""

    forward_s: float
    token_s: float

    @classmethod
    def of(cls, counts: Counter[str]) -> "_Latency":
        seconds = max(counts["forward_seconds"] + counts["sample_seconds"], 1e-9)
        return cls(seconds / counts["passes"], seconds / max(counts["computed_tokens"], 1))

    @classmethod
    def median_of(cls, history: Sequence["_Latency"]) -> "_Latency":
        return cls(median(each.forward_s for each in history), median(each.token_s for each in history))

    def slowdown_from(self, usual: "_Latency") -> float:
        return min(self.forward_s / usual.forward_s, self.token_s / usual.token_s)


class WaitTracker:
    def __init__(self, pool: WorkerPool, recorder: TimingRecorder) -> None:
        self._pool = pool
        self._recorder = recorder
        self._healthy: defaultdict[str, deque[_Latency]] = defaultdict(lambda: deque(maxlen=_REMEMBERED_STEPS))
        """Each worker's latencies in the recent steps in which it was not slow."""
        self.restart()

    def restart(self) -> None:
        """A step begins."""
        self.waited_s = 0.0
        self.generating_s = 0.0
        self._started = time.perf_counter()
        self._waited_s_by_cause: defaultdict[_Cause, float] = defaultdict(float)

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Encloses the trainer's own work for generation: running its engine, or sending weights."""
        start = time.perf_counter()
        yield
        self.generating_s += time.perf_counter() - start

    @contextmanager
    def waiting_for(self, workers: Sequence[RolloutWorker | None]) -> Iterator[None]:
        """`workers` are those of the missing groups, with None for a group that has not begun."""
        causes = self._causes(workers)
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.waited_s += seconds
        for cause in causes:
            self._waited_s_by_cause[cause] += seconds / len(causes)

    @contextmanager
    def waiting_for_trainers(self) -> Iterator[None]:
        """No cause is noted: the late trainer reports its own."""
        start = time.perf_counter()
        yield
        self.waited_s += time.perf_counter() - start

    def report_stalls(self, step: int) -> None:
        """Call it after backward. Waiting for workers that generate at their usual speed is no stall."""
        min_stall_s = max(_MIN_STALL_S, _MIN_STALL_SHARE * (time.perf_counter() - self._started))
        recorder = self._recorder
        slowdowns = self._slowdowns()
        for (kind, worker), seconds in self._waited_s_by_cause.items():
            evidence = _evidence(kind, worker, slowdowns)
            if evidence and seconds >= min_stall_s:
                name = worker.name if worker else recorder.name
                recorder.post(RolloutStall(kind, name, recorder.epoch, step, round(seconds, 3), evidence))

    def _causes(self, workers: Sequence[RolloutWorker | None]) -> list[_Cause]:
        busy = [worker for worker in set(workers) if worker and worker.is_busy]
        if busy:
            return [("slow_compute", worker) for worker in busy]
        if None in workers:
            joiners = [worker for worker in self._pool.remote_workers if not worker.is_local]
            return [("slow_link", worker) for worker in joiners if worker.is_receiving]
        return [("slow_data", None)]

    def _slowdowns(self) -> dict[str, float]:
        """For each worker that was slow in this step, by how much against the usual speed of the fastest worker."""
        latencies = {}
        for worker in self._pool.remote_workers:
            counts = worker.take_counts()
            if counts["passes"]:
                latencies[worker.name] = _Latency.of(counts)
        usual = [_Latency.median_of(self._healthy[name]) for name in latencies if self._healthy[name]]
        slowdowns = {}
        for name, latency in latencies.items():
            slowdown = max(map(latency.slowdown_from, usual), default=1.0)
            if slowdown >= _MIN_SLOWDOWN:
                slowdowns[name] = slowdown
            else:
                self._healthy[name].append(latency)
        return slowdowns


def _evidence(kind: FindingKind, worker: RolloutWorker | None, slowdowns: dict[str, float]) -> str | None:
    if not worker:
        return "The reward or the tools were still running."
    if kind == "slow_link" and isinstance(worker, RemoteWorker):
        size = f"{worker.transfer_bytes / 1e6:,.2f} MB as {worker.coding}"
        return f"Its new weights, {size}, took {worker.transfer_s:,.1f} s to arrive."
    if worker.name in slowdowns:
        return f"It generated {slowdowns[worker.name]:.1f} times as slowly as expected."
    return None
