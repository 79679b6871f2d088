"""Runs a `RoundScheduler` on background threads, so that it goes on while its own island's training stalls."""

import math
import threading
import time

from torch import Tensor

from atoll.sync.fingerprint import fingerprints_match
from atoll.sync.reports import FleetRequest
from atoll.sync.rounds.messages import AssignmentMessage, RoundMessages, WorkerStatus
from atoll.sync.rounds.scheduler import RoundScheduler, TaskResult


class Coordinator:
    """Feeds a scheduler with results, statuses and the time, and broadcasts its decisions."""

    def __init__(self, messages: RoundMessages) -> None:
        self._messages = messages
        self._scheduler: RoundScheduler | None = None
        self._statuses: dict[int, WorkerStatus] = {}
        self._requests = FleetRequest.NONE
        self._fingerprints: dict[int, list[float]] = {}
        messages.on(WorkerStatus, self._on_status)

    def start(self, scheduler: RoundScheduler) -> None:
        with self._messages.changed:
            self._scheduler = scheduler
            self._decide()
        threading.Thread(target=self._run_timer, args=(scheduler,), name="atoll-round-coordinator", daemon=True).start()

    def stop(self) -> None:
        self._scheduler = None

    def add_result(self, result: TaskResult) -> None:
        if self._scheduler:
            self._scheduler.add_result(result, time.perf_counter())
            self._decide()

    def _on_status(self, sender: int, status: WorkerStatus, _body: Tensor) -> None:
        self._statuses[sender] = status
        self._requests |= FleetRequest(status.requests) & ~FleetRequest.SKIP_STORE
        if status.fingerprint:
            self._compare_fingerprints(status)
        self._decide()

    def _compare_fingerprints(self, status: WorkerStatus) -> None:
        first = self._fingerprints.setdefault(status.step, status.fingerprint)
        if not fingerprints_match(status.fingerprint, first):
            self._requests |= FleetRequest.REPAIR
        earliest = min(other.step for other in self._statuses.values())
        self._fingerprints = {step: found for step, found in self._fingerprints.items() if step >= earliest}

    def _decide(self) -> None:
        scheduler = self._scheduler
        if not scheduler:
            return
        for rank, status in self._statuses.items():
            scheduler.reached[rank] = max(scheduler.reached[rank], status.step)
        assignment = scheduler.decide(time.perf_counter())
        if not (assignment.tasks or assignment.cancelled or assignment.commits):
            return
        requests = self._requests
        statuses = self._statuses.values()
        if any(status.requests & FleetRequest.SKIP_STORE for status in statuses):
            requests |= FleetRequest.SKIP_STORE
        if assignment.commits:
            self._requests = FleetRequest.NONE
            self._scheduler = None if assignment.commits[-1].last else scheduler
        follower_rate = min((status.follower_rate for status in statuses), default=math.inf)
        self._messages.send(AssignmentMessage(assignment, requests, follower_rate))

    def _run_timer(self, scheduler: RoundScheduler) -> None:
        with self._messages.in_background():
            while self._scheduler is scheduler:
                left_s = scheduler.wake_at - time.perf_counter()
                if left_s > 0:
                    self._messages.changed.wait(min(left_s, 1.0))
                else:
                    self._decide()
