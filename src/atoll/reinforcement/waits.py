"""Where the trainer's time goes while it has no answers, and who is to blame, for the doctor."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

from atoll.diagnose.entries import Kind, RolloutStall
from atoll.reinforcement.worker_pool import WorkerPool
from atoll.reinforcement.workers import RemoteWorker, RolloutWorker
from atoll.training.telemetry.recorder import TimingRecorder

_SHARE_OF_STEP = 0.25
_LEAST_S = 0.25
_SLOW = 2.5
_REMEMBERED_STEPS = 32


class _Pace(NamedTuple):
    """Few answers at once make a token dear, and many make a pass dear. On a slow machine both are."""

    pass_s: float
    token_s: float


class WaitTracker:
    def __init__(self, pool: WorkerPool, recorder: TimingRecorder) -> None:
        self._pool = pool
        self._recorder = recorder
        self._healthy: defaultdict[str, deque[_Pace]] = defaultdict(lambda: deque(maxlen=_REMEMBERED_STEPS))
        self.restart()

    def restart(self) -> None:
        self.waited_s = self.generating_s = 0.0
        self._began, self._blamed = time.perf_counter(), defaultdict[tuple[Kind, RolloutWorker | None], float](float)

    @contextmanager
    def waiting_for(self, writers: Sequence[RolloutWorker | None]) -> Iterator[None]:
        """They are those of the groups that are missing, and None for a group that has not begun."""
        causes: list[tuple[Kind, RolloutWorker | None]] = [
            ("slow_compute", w) for w in set(writers) if w and w.is_asked
        ]
        if not causes and None in writers:
            causes = [("slow_link", w) for w in self._pool.remotes if w.is_receiving and not w.is_local]
        elif not causes:
            causes = [("slow_data", None)]
        start = time.perf_counter()
        yield
        self.waited_s += (seconds := time.perf_counter() - start)
        for cause in causes:
            self._blamed[cause] += seconds / len(causes)

    def tell(self, step: int) -> None:
        """At the end of a step's passes. Waiting for workers that write at their usual speed is no fault."""
        least_s = max(_LEAST_S, _SHARE_OF_STEP * (time.perf_counter() - self._began))
        recorder = self._recorder
        slowdowns = self._slowdowns()
        for (kind, worker), seconds in self._blamed.items():
            name = worker.name if worker else recorder.name
            text = "The reward or the tools were still running."
            if kind == "slow_link" and isinstance(worker, RemoteWorker):
                size = f"{worker.num_bytes / 1e6:,.2f} MB as {worker.coding}"
                text = f"Its new weights, {size}, took {worker.transfer_s:,.1f} s to arrive."
            elif kind == "slow_compute":
                text = f"It wrote {slowdowns[name]:.1f} times as slowly as expected." if name in slowdowns else ""
            if text and seconds >= least_s:
                recorder.post(RolloutStall(kind, name, recorder.epoch, step, round(seconds, 3), text))

    def _slowdowns(self) -> dict[str, float]:
        """Of the workers that were slow in this step, beside the usual pace of the fastest, which may be themselves."""
        paces = {w.name: _pace(counts) for w in self._pool.remotes if (counts := w.take_counts())["passes"]}
        usual = [_Pace(*map(median, zip(*past, strict=True))) for name in paces if (past := self._healthy[name])]
        slowdowns = {}
        for name, pace in paces.items():
            factor = max((min(pace.pass_s / u.pass_s, pace.token_s / u.token_s) for u in usual), default=1.0)
            if factor >= _SLOW:
                slowdowns[name] = factor
            else:
                self._healthy[name].append(pace)
        return slowdowns


def _pace(counts: Counter[str]) -> _Pace:
    seconds = max(counts["forward_seconds"] + counts["sample_seconds"], 1e-9)
    return _Pace(seconds / counts["passes"], seconds / max(counts["computed_tokens"], 1))
