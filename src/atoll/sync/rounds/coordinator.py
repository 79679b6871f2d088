"""A referee at work. It runs beside its island's training, so it goes on while that stalls."""

import math
import threading
import time

from torch import Tensor

from atoll.sync.fingerprint import alike
from atoll.sync.reports import FleetRequest
from atoll.sync.rounds.messages import AssignmentMessage, RoundMessages, WorkerStatus
from atoll.sync.rounds.scheduler import RoundScheduler, TaskResult


class Coordinator:
    """Gives a referee its news and its clock, and passes on what it rules."""

    def __init__(self, notes: RoundMessages) -> None:
        self._notes = notes
        self._referee: RoundScheduler | None = None
        self._standings: dict[int, WorkerStatus] = {}
        self._requests = FleetRequest.NONE
        self._fingerprints: dict[int, list[float]] = {}
        notes.on(WorkerStatus, self._on_standing)

    def begin(self, referee: RoundScheduler) -> None:
        with self._notes.changed:
            self._referee = referee
            self._rule()
        threading.Thread(target=self._keep_time, args=(referee,), name="atoll-referee", daemon=True).start()

    def end(self) -> None:
        self._referee = None

    def hear(self, result: TaskResult) -> None:
        if self._referee:
            self._referee.hear(result, time.perf_counter())
            self._rule()

    def _on_standing(self, sender: int, standing: WorkerStatus, _body: Tensor) -> None:
        self._standings[sender] = standing
        self._requests |= FleetRequest(standing.requests) & ~FleetRequest.SKIP_STORE
        if own := standing.fingerprint:
            if not alike(own, self._fingerprints.setdefault(standing.step, own)):
                self._requests |= FleetRequest.REPAIR
            earliest = min(other.step for other in self._standings.values())
            self._fingerprints = {step: found for step, found in self._fingerprints.items() if step >= earliest}
        self._rule()

    def _rule(self) -> None:
        if not (referee := self._referee):
            return
        for rank, standing in self._standings.items():
            referee.reached[rank] = max(referee.reached[rank], standing.step)
        ruling = referee.decide(time.perf_counter())
        if ruling.tasks or ruling.cancelled or ruling.verdicts:
            requests = self._requests
            standings = self._standings.values()
            if any(standing.requests & FleetRequest.SKIP_STORE for standing in standings):
                requests |= FleetRequest.SKIP_STORE
            if ruling.verdicts:
                self._requests = FleetRequest.NONE
                self._referee = None if ruling.verdicts[-1].last else referee
            follower_rate = min((standing.follower_rate for standing in standings), default=math.inf)
            self._notes.tell(AssignmentMessage(ruling, requests, follower_rate))

    def _keep_time(self, referee: RoundScheduler) -> None:
        with self._notes.in_background():
            while self._referee is referee:
                if (left_s := referee.wake_at - time.perf_counter()) > 0:
                    self._notes.changed.wait(min(left_s, 1.0))
                else:
                    self._rule()
