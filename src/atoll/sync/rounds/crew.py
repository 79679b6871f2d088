"""An island's side of refereed steps. Results go to all; the referee only names those that count."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from atoll.codecs.base import Codec
from atoll.sync.reports import Report, Request, Timing
from atoll.sync.rounds.chair import Chair
from atoll.sync.rounds.notes import Notes, Orders, Standing
from atoll.sync.rounds.referee import Referee, Result, Task, Verdict
from atoll.sync.work import Interrupted, Work


@dataclass(frozen=True)
class Outcome:
    report: Report
    write_gradient: Callable[[Tensor], None]


class Crew:
    def __init__(self, notes: Notes, work: Work, codec: Codec) -> None:
        self.referee: int | None = None
        """The rank of its island, while steps have one."""
        self._notes, self._work, self._codec = notes, work, codec
        self._tasks: dict[int, Task] = {}
        self._verdicts: dict[int, tuple[Verdict, Request, float]] = {}
        self._payloads: dict[int, tuple[int, Tensor]] = {}
        self._chair = Chair(notes)
        notes.on(Orders, self._on_orders)
        notes.on(Result, self._on_result)

    def lead(self, referee: Referee) -> None:
        """From any thread."""
        self._chair.begin(referee)

    def dismiss(self) -> None:
        """All islands call it after the same step."""
        with self._notes.changed:
            self.referee = None
            self._chair.end()
            self._tasks, self._verdicts, self._payloads = {}, {}, {}

    def gather(self, step: int, fingerprint: list[float]) -> Outcome:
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
        self._notes.tell(Standing(step, self._work.requests(), self._work.follower_rate, fingerprint), [self.referee])

    def _check(self, task: Task, step: int) -> None:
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

    def _outcome(self, step: int) -> Outcome | None:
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

        timing = Timing(sum(verdict.compute_s) / len(verdict.compute_s), 0.0, 0.0)
        report = Report(step, verdict.loss, requests, timing, follower_rate, verdict.compute_s, verdict.tokens, True)
        return Outcome(report, write_gradient)

    def _on_orders(self, _sender: int, orders: Orders, _body: Tensor) -> None:
        ruling, requests = orders.ruling, Request(orders.requests)
        self._tasks |= {task.id: task for task in ruling.tasks if task.island == self._notes.link.rank}
        for task in ruling.cancelled:
            self._tasks.pop(task, None)
        for verdict in ruling.verdicts:
            self._verdicts[verdict.step] = verdict, requests, orders.follower_rate
            requests &= Request.SKIP_STORE

    def _on_result(self, _sender: int, result: Result, body: Tensor) -> None:
        self._tasks.pop(result.task, None)
        self._payloads[result.task] = result.step, body
        self._chair.hear(result)
