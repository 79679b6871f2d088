"""Keeps the run's totals and throughput, and logs each step's metrics."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from atoll.sync.reports import StepReport
from atoll.training.telemetry.logger import RunLogger


@dataclass
class Totals:
    """Sums over the whole run. They are stored in checkpoints under these names."""

    tokens: int = 0
    bytes_sent: int = 0
    compute_s: float = 0.0
    seconds: float = 0.0
    """The time spent training. Evaluation, start-up and waiting for islands to gather are left out."""

    @property
    def goodput(self) -> float:
        return min(1.0, self.compute_s / self.seconds) if self.seconds else 1.0


class ThroughputMeter:
    """A step's line is written when the other islands' losses are in, which may be some steps after its commit."""

    def __init__(self, totals: Totals, logger: RunLogger, steps: int, clock: float | None) -> None:
        """`clock` is the previous generation's, if this one follows at once: the change is training time too."""
        self.totals = totals
        self._logger = logger
        self._steps = steps
        self.clock = clock or time.perf_counter()
        self._unreported: dict[int, tuple[float, dict[str, Any]]] = {}
        self._recent = deque([(totals.seconds, 0)], maxlen=50)
        self._link_bytes = 0

    def tick(self) -> None:
        now = time.perf_counter()
        self.totals.seconds += now - self.clock
        self.clock = now

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.tick()
        try:
            yield
        finally:
            self.clock = time.perf_counter()

    def committed(self, step: int, details: dict[str, Any]) -> None:
        """If `details["tokens"]` is None, the step's report gives them. `bytes_sent` and `waited_s` are optional."""
        self.tick()
        self._unreported[step] = self.totals.seconds, {"time": time.time(), **details}

    def record(
        self,
        reports: list[StepReport],
        link_bytes: int,
        metric_means: Callable[[Sequence[float]], dict[str, float]],
    ) -> None:
        totals = self.totals
        totals.bytes_sent += link_bytes - self._link_bytes
        self._link_bytes = link_bytes
        for report in reports:
            seconds, details = self._unreported.pop(report.step)
            totals.compute_s += report.timing.step_s - details.get("waited_s", 0.0)
            totals.bytes_sent += details.get("bytes_sent", 0)
            tokens = details["tokens"] or int(sum(report.tokens))
            self._recent.append((seconds, self._recent[-1][1] + tokens))
            totals.tokens += tokens
            line = {"step": report.step, "loss": report.loss, **metric_means(report.metric_sums), **details}
            if len(report.tokens) > 1 and not report.is_scheduled:
                line["island_s"] = [float(f"{seconds:.4g}") for seconds in report.compute_s]
                line["island_tokens"] = list(map(int, report.tokens))
            self._logger.metrics(line | {"tokens": totals.tokens, "bytes_sent": totals.bytes_sent})
        if reports:
            self._show_progress(reports[-1].step, line)

    def _show_progress(self, step: int, line: dict[str, Any]) -> None:
        then_s, then_tokens = self._recent[0]
        now_s, now_tokens = self._recent[-1]
        step_s = (now_s - then_s) / (len(self._recent) - 1)
        tokens_per_s = (now_tokens - then_tokens) / (now_s - then_s)
        left_s = (self._steps - step) * step_s
        goodput = min(1.0, self.totals.compute_s / now_s)
        figure = f"reward {line['reward']:.4f}" if "reward" in line else f"loss {line['loss']:.4f}"
        if "reward_margin" in line:
            figure += f"  margin {line['reward_margin']:.3f}"
        self._logger.display.step(step, self._steps, figure, tokens_per_s, goodput, left_s)
