"""An island's side of scheduled steps. Results go to all islands; the coordinator only names those that count."""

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
    def __init__(self, messages: RoundMessages, work: StepWork, codec: Codec) -> None:
        self.coordinator_rank: int | None = None
        """None while steps use the all-reduce."""
        self._messages = messages
        self._work = work
        self._codec = codec
        self._tasks: dict[int, RoundTask] = {}
        self._commits: dict[int, tuple[CommitRecord, FleetRequest, float]] = {}
        self._payloads: dict[int, tuple[int, Tensor]] = {}
        """By task id: the last step that the result can count for, and its payload."""
        self._coordinator = Coordinator(messages)
        messages.on(AssignmentMessage, self._on_assignment)
        messages.on(TaskResult, self._on_result)

    def start_coordinator(self, scheduler: RoundScheduler) -> None:
        """Run the scheduler on this island. Any thread may call this."""
        self._coordinator.start(scheduler)

    def stop(self) -> None:
        """All islands call this after the same step."""
        with self._messages.changed:
            self.coordinator_rank = None
            self._coordinator.stop()
            self._tasks = {}
            self._commits = {}
            self._payloads = {}

    def gather(self, step: int, fingerprint: list[float]) -> RoundOutcome:
        """Perform tasks until the step's results are here. If all have arrived, they count even if a peer is lost."""
        self._send_status(step, fingerprint)
        while True:
            with self._messages.changed:
                if outcome := self._outcome(step):
                    return outcome
                task = next((task for task in self._tasks.values() if task.after < step <= task.step), None)
                if not task:
                    self._messages.wait()
                    continue
            # A coordinator that has taken over every task never waits, and would not see that the others have left.
            self._messages.link.check()
            with suppress(Interrupted):
                result, payload = self._work.perform(task, partial(self._check, task, step), self._codec)
                self._messages.send(result, body=payload)

    def _send_status(self, step: int, fingerprint: list[float]) -> None:
        assert self.coordinator_rank is not None
        status = WorkerStatus(step, self._work.requests(), self._work.follower_rate, fingerprint)
        self._messages.send(status, [self.coordinator_rank])

    def _check(self, task: RoundTask, step: int) -> None:
        if task.id not in self._tasks:
            raise Interrupted
        if task.local_steps:
            # Such a task may outlast many steps, and can be resumed.
            with self._messages.changed:
                if self._is_complete(step):
                    raise Interrupted
            self._send_status(step, [])
            self._messages.link.check()

    def _is_complete(self, step: int) -> bool:
        if step not in self._commits:
            return False
        commit, _, _ = self._commits[step]
        return commit.weights.keys() <= self._payloads.keys()

    def _outcome(self, step: int) -> RoundOutcome | None:
        if not self._is_complete(step):
            return None
        commit, requests, follower_rate = self._commits.pop(step)
        payloads = [self._payloads.pop(task)[1] for task in commit.weights]
        self._payloads = {task: kept for task, kept in self._payloads.items() if kept[0] > step}
        if commit.last:
            self.coordinator_rank = None

        def write_gradient(target: Tensor) -> None:
            decoded = self._codec.decode([payload.to(target.device) for payload in payloads])
            decoded.add_to(target.zero_(), list(commit.weights.values()))

        timing = StepTiming(sum(commit.compute_s) / len(commit.compute_s), 0.0, 0.0)
        report = StepReport(
            step,
            commit.loss,
            requests,
            timing,
            follower_rate,
            commit.compute_s,
            commit.tokens,
            is_scheduled=True,
            metric_sums=commit.metric_sums,
        )
        return RoundOutcome(report, write_gradient)

    def _on_assignment(self, _sender: int, message: AssignmentMessage, _body: Tensor) -> None:
        assignment = message.assignment
        requests = FleetRequest(message.requests)
        self._tasks |= {task.id: task for task in assignment.tasks if task.island == self._messages.link.rank}
        for task_id in assignment.cancelled:
            self._tasks.pop(task_id, None)
        for commit in assignment.commits:
            self._commits[commit.step] = commit, requests, message.follower_rate
            requests &= FleetRequest.SKIP_STORE  # The others take effect with the first commit only.

    def _on_result(self, _sender: int, result: TaskResult, body: Tensor) -> None:
        self._tasks.pop(result.task, None)
        self._payloads[result.task] = result.step, body
        self._coordinator.add_result(result)
