"""An island's computing within one epoch, as its exchange asks for it."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.methods.federated.site import Site
from atoll.methods.zeroth_order.trials import Trials
from atoll.sync.reports import FleetRequest
from atoll.sync.rounds.scheduler import RoundTask, TaskResult
from atoll.training.state import LocalProgress
from atoll.training.station import Station


class IslandWork:
    def __init__(self, station: Station, done: Mapping[int, Counter[int]], num_islands: int) -> None:
        """`done` holds the rows of coming steps that the members had trained on before this epoch."""
        self._station, self._island, self._job, self._done = station, station.island, station.island.job, done
        self._num_islands, self._is_zo = num_islands, self._job.config.optimizer == "zo"
        self.steps = range(self._island.step + 1, self._job.steps + 1)
        self._totals: dict[int, Tensor | None] = {}
        self.share = LocalProgress()
        """Of the last step that this island learned from, with what it had of it before."""
        self.wants_checkpoint = False
        """Clear it when one is taken. A request that is made only once can be lost with a step that is given up."""
        if isinstance(self._island.learner, Site):
            self._island.learner.give_up()

    @property
    def follower_rate(self) -> float:
        return self._station.feeds.slowest_rate

    def requests(self) -> FleetRequest:
        station = self._station
        requests = FleetRequest.PAUSE if station.fleet.wants_pause or station.watch.wants_route else FleetRequest.NONE
        if station.stop.signal is not None or station.watch.aside:
            requests |= FleetRequest.PAUSE | FleetRequest.LEAVE
        if not self._job.config.checkpoint_every and station.keeper.is_due():
            self.wants_checkpoint = True
        if self.wants_checkpoint:
            requests |= FleetRequest.CHECKPOINT
        if station.keeper.cannot_upload:
            requests |= FleetRequest.SKIP_STORE
        return requests

    def rows(self, step: int) -> tuple[list[int], list[int]]:
        rows = Trials(self._job, step).plan(self._num_islands) if self._is_zo else self._job.rows(step)
        if step in self._done:
            rows = list((Counter(rows) - self._done[step]).elements())
        return rows, self._costs(step, rows)

    def survey(self, step: int, rows: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        if self._num_islands == 1 or self._job.config.balance != "global" or self._island.in_flight.choice.steps_alone:
            return None
        self._pulse()
        with self._station.step_timer.surveying():
            return self._island.learner.survey(step, rows, self._or_stop(check))

    def know(self, step: int, totals: Tensor) -> None:
        self._totals = {step: totals}

    def learn(
        self, step: int, rows: Sequence[int], on_ready: Callable[[str], None], check: Callable[[], None]
    ) -> tuple[float, int]:
        corpus, before = self._job.corpus, self._island.shares.get(step, LocalProgress())
        check = self._or_stop(check)
        self._pulse()
        # Every scored token weighs the same, whichever island and micro-batch it falls to.
        factor = 1 / int(corpus.scored_counts[self._job.rows(step)].sum())
        if step not in self._totals:
            self._totals = {step: self.survey(step, self._job.rows(step), check)}
        with self._station.step_timer.passing(tokens := sum(self._costs(step, rows))):
            loss = before.loss + self._island.learner.learn(step, rows, factor, on_ready, check, self._totals[step])
        self.share = LocalProgress([*before.rows, *rows], loss)
        return loss, tokens

    def look_at(self, span: slice) -> None:
        self._station.step_timer.keep_sample(span)

    def fence(self) -> None:
        self._island.fence()

    def perform(self, task: RoundTask, check: Callable[[], None], codec: Codec) -> tuple[TaskResult, Tensor]:
        def between_local_steps() -> None:
            check()
            self.fence()
            self._pulse()

        if isinstance(learner := self._island.learner, Site):
            station = self._station
            return learner.perform(
                task, between_local_steps, station.stop.check_overdue, codec, station.step_timer.passing
            )
        start, total_loss, total_tokens, gradients = time.perf_counter(), 0.0, 0, learner.replica.gradients
        total = gradients if len(task.parts) == 1 and task.parts[0][0] == 1 else torch.zeros_like(gradients)
        for factor, rows in task.parts:
            # The factor comes last, so that all islands round a chunk alike and it cancels where it should.
            loss, tokens = self.learn(task.step, rows, lambda _: None, check)
            total_loss, total_tokens = total_loss + factor * loss, total_tokens + tokens
            if total is not gradients:
                total.add_(gradients, alpha=factor)
        return TaskResult(task.id, task.step, total_loss, total_tokens, time.perf_counter() - start), codec.encode(
            total
        )

    def _or_stop(self, check: Callable[[], None]) -> Callable[[], None]:
        def check_both() -> None:
            self._station.stop.check_overdue()
            check()

        return check_both

    def _costs(self, step: int, rows: Sequence[int]) -> list[int]:
        return Trials(self._job, step).costs(rows) if self._is_zo else self._job.corpus.lengths[list(rows)].tolist()

    def _pulse(self) -> None:
        self._station.fleet.pulse(self._island.learner.warming_up)
