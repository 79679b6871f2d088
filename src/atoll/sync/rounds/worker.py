"""An island's side of refereed steps. Results go to all; the referee only names those that count."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from atoll.codecs.base import Codec
from atoll.sync.reports import FleetRequest, StepReport, StepTiming
from atoll.sync.rounds.coordinator import Coordinator
from atoll.sync.rounds.messages import AssignmentMessage, RoundMessages, WorkerStatus
from atoll.sync.rounds.scheduler import CommitRecord, RoundScheduler, RoundTask, TaskResult
from atoll.sync.work import Interrupted, StepWork


@dataclass(frozen=True)
class RoundOutcome:
    report: StepReport
    write_gradient: Callable[[Tensor], None]


class RoundWorker:
    def __init__(self, notes: RoundMessages, work: StepWork, codec: Codec) -> None:
        self.referee: int | None = None
        """The rank of its island, while steps have one."""
        self._notes = notes
        self._work = work
        self._codec = codec
        self._tasks: dict[int, RoundTask] = {}
        self._verdicts: dict[int, tuple[CommitRecord, FleetRequest, float]] = {}
        self._payloads: dict[int, tuple[int, Tensor]] = {}
        self._chair = Coordinator(notes)
        notes.on(AssignmentMessage, self._on_orders)
        notes.on(TaskResult, self._on_result)

    def lead(self, referee: RoundScheduler) -> None:
        """From any thread."""
        self._chair.begin(referee)

    def dismiss(self) -> None:
        """All islands call it after the same step."""
        with self._notes.changed:
            self.referee = None
            self._chair.end()
            self._tasks = {}
            self._verdicts = {}
            self._payloads = {}

    def gather(self, step: int, fingerprint: list[float]) -> RoundOutcome:
        """Do tasks until the step's results are here. Those that have all arrived are used even if a peer is lost."""
        self._report(step, fingerprint)
        while True:
            with self._notes.changed:
                if outcome := self._outcome(step):
                    return outcome
                if not (task := next((task for task in self._tasks.values() if task.after < step <= task.step), None)):
                    self._notes.wait()
                    continue
            with suppress(Interrupted):
                result, payload = self._work.perform(task, partial(self._check, task, step), self._codec)
                self._notes.tell(result, body=payload)

    def _report(self, step: int, fingerprint: list[float]) -> None:
        assert self.referee is not None
        self._notes.tell(
            WorkerStatus(step, self._work.requests(), self._work.follower_rate, fingerprint), [self.referee]
        )

    def _check(self, task: RoundTask, step: int) -> None:
        if task.id not in self._tasks:
            raise Interrupted
        if task.local_steps:
            # It may outlast many steps, and can be taken up again.
            with self._notes.changed:
                if self._is_whole(step):
                    raise Interrupted
            self._report(step, [])
            self._notes.link.check()

    def _is_whole(self, step: int) -> bool:
        return step in self._verdicts and self._verdicts[step][0].weights.keys() <= self._payloads.keys()

    def _outcome(self, step: int) -> RoundOutcome | None:
        if not self._is_whole(step):
            return None
        verdict, requests, follower_rate = self._verdicts.pop(step)
        payloads = [self._payloads.pop(task)[1] for task in verdict.weights]
        self._payloads = {task: kept for task, kept in self._payloads.items() if kept[0] > step}
        if verdict.last:
            self.referee = None

        def write_gradient(target: Tensor) -> None:
            decoded = self._codec.decode([payload.to(target.device) for payload in payloads])
            decoded.add_to(target.zero_(), list(verdict.weights.values()))

        timing = StepTiming(sum(verdict.compute_s) / len(verdict.compute_s), 0.0, 0.0)
        report = StepReport(
            step, verdict.loss, requests, timing, follower_rate, verdict.compute_s, verdict.tokens, True
        )
        return RoundOutcome(report, write_gradient)

    def _on_orders(self, _sender: int, orders: AssignmentMessage, _body: Tensor) -> None:
        ruling = orders.ruling
        requests = FleetRequest(orders.requests)
        self._tasks |= {task.id: task for task in ruling.tasks if task.island == self._notes.link.rank}
        for task in ruling.cancelled:
            self._tasks.pop(task, None)
        for verdict in ruling.verdicts:
            self._verdicts[verdict.step] = verdict, requests, orders.follower_rate
            requests &= FleetRequest.SKIP_STORE

    def _on_result(self, _sender: int, result: TaskResult, body: Tensor) -> None:
        self._tasks.pop(result.task, None)
        self._payloads[result.task] = result.step, body
        self._chair.hear(result)
