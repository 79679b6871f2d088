"""Measures where the training thread's time goes, step by step."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.flat_index import FlatIndex
from atoll.diagnose.entries import Flow, StepEntry
from atoll.diagnose.host import RunQueue
from atoll.training.learner import Learner

_NUM_SPREAD = 128
_MAPPED_BATCH = 8
"""Each value that is read from a file may bring 2 MB of it into memory."""


@dataclass(slots=True)
class _Sums:
    tokens: int = 0
    passes_s: float = 0.0
    """The time in forward and backward passes, including `data_s`, `waited_s` and `generating_s`."""
    data_s: float = 0.0
    cpu_s: float = 0.0
    queued_s: float = 0.0
    exchange_s: float = 0.0
    exchange_cpu_s: float = 0.0
    """Like `exchange_s`, it includes the passes that the exchange overlaps with."""
    warming_up: bool = False
    waited_s: float = 0.0
    generating_s: float = 0.0


class StepTimer:
    """Create it on the training thread."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._run_queue = RunQueue()
        self._sums = _Sums()
        self._step_start = time.perf_counter()
        self._sample = _GradientSample(learner)
        self.sample_gradient = self._sample.keep

    def restart(self) -> None:
        """The time until now belongs to no step."""
        self._sums = _Sums()
        self._step_start = time.perf_counter()

    def close(self) -> None:
        self._run_queue.close()

    @contextmanager
    def time_forward_backward(self, tokens: int) -> Iterator[None]:
        """Times forward and backward passes. Interrupted ones count as complete, so they can only look too fast."""
        self._sums.warming_up |= self._learner.warming_up
        self._sums.tokens += tokens
        self._sample.clear()
        with self.time_forward():
            yield
        self._sample.keep_if_none()

    def set_rollout_times(self, tokens: int, waited_s: float, generating_s: float) -> None:
        """Corrects the step's figures in RL, whose rollouts are generated within `time_forward_backward`."""
        self._sums.tokens = tokens
        self._sums.waited_s = waited_s
        self._sums.generating_s = generating_s

    @contextmanager
    def time_forward(self) -> Iterator[None]:
        """Times forward passes that make no gradient."""
        sums = self._sums
        learner = self._learner
        queued_s = self._run_queue.seconds()
        cpu_s = time.thread_time()
        data_s = learner.source.reading_s
        start = time.perf_counter()
        try:
            yield
        finally:
            sums.passes_s += time.perf_counter() - start
            sums.cpu_s += time.thread_time() - cpu_s
            sums.queued_s += self._run_queue.seconds() - queued_s
            sums.data_s += learner.source.reading_s - data_s

    @contextmanager
    def time_exchange(self) -> Iterator[None]:
        """Times the exchange. Apart from passes and the thread's own work, such as compression, it is blocked time."""
        sums = self._sums
        cpu_s = time.thread_time()
        start = time.perf_counter()
        try:
            yield
        finally:
            sums.exchange_s += time.perf_counter() - start
            sums.exchange_cpu_s += time.thread_time() - cpu_s

    def finish_step(
        self, step: StepEntry, flows: list[Flow], commit_s: float, exchange_s: float, loss: float, grad_norm: float
    ) -> StepEntry:
        """Fills in the step that has just ended. `exchange_s` is the wait of the island that came last, if known."""
        sums = self._sums
        step_start = self._step_start
        self.restart()
        compression_s = max(sums.exchange_cpu_s - sums.cpu_s, 0.0)
        blocked_s = max(sums.exchange_s - sums.passes_s - compression_s, 0.0)
        transfer_s = min(blocked_s, max([exchange_s, *(flow.seconds for flow in flows)]))
        pass_s = max(sums.passes_s - sums.data_s - sums.waited_s - sums.generating_s, 0.0)
        cpu_share = pass_s / (pass_s + sums.generating_s) if sums.generating_s else 1.0

        step.seconds = round(self._step_start - step_start, 6)
        step.tokens = sums.tokens
        step.data_s = round(sums.data_s, 6)
        step.compute_s = round(pass_s + commit_s + compression_s + sums.generating_s, 6)
        step.pass_s = round(pass_s, 6)
        step.update_s = round(commit_s, 6)
        step.wait_s = round(blocked_s - transfer_s + sums.waited_s, 6)
        step.transfer_s = round(transfer_s, 6)
        step.cpu_s = round(cpu_share * sums.cpu_s, 6)
        step.queued_s = round(cpu_share * sums.queued_s, 6)
        step.flows = flows
        step.warming_up = sums.warming_up
        step.skipped = not math.isfinite(grad_norm)
        step.spoiled = step.skipped and not (math.isfinite(loss) and self._sample.is_finite())
        return step


class _GradientSample:
    """A few values of the island's own gradient. The all-reduce overwrites it, and checking it all would be slow."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._layout: FlatIndex | None = None
        self._indices = torch.empty(0, dtype=torch.int64)
        self._within: dict[tuple[int, int], Tensor] = {}
        self._kept: list[Tensor] = []

    def clear(self) -> None:
        self._kept = []
        replica = self._learner.replica
        layout = replica.gradient_layout
        if layout is not self._layout:  # In a pool, it changes with the stage.
            edges = [at for span in layout.spans.values() for at in (span.start, (span.start + span.stop) // 2)]
            spread = torch.linspace(0, layout.size - 1, _NUM_SPREAD, dtype=torch.float64).long()
            indices = torch.cat([torch.tensor(edges, dtype=torch.int64), spread]).unique()
            self._layout = layout
            self._indices = indices.to(replica.gradients.device)
            self._within = {}

    def keep(self, span: slice) -> None:
        indices = self._within.get((span.start, span.stop))
        if indices is None:
            inside = (self._indices >= span.start) & (self._indices < span.stop)
            indices = self._within[span.start, span.stop] = self._indices[inside]
        gradients = self._learner.replica.gradients
        batches = indices.split(_MAPPED_BATCH) if mapped.is_mapped(gradients) else [indices]
        for batch in batches:
            self._kept.append(gradients.index_select(0, batch))
            mapped.release(gradients)

    def keep_if_none(self) -> None:
        if not self._kept:
            self.keep(slice(0, len(self._learner.replica.gradients)))

    def is_finite(self) -> bool:
        return all(values.isfinite().all() for values in self._kept)
