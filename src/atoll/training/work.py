"""The computing that an exchange asks of its island, within one generation of the fleet."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from atoll.codecs.base import Codec
from atoll.net.membership.fleet import Fleet
from atoll.sync.reports import FleetRequest, add_metric_sums
from atoll.sync.rounds.scheduler import RoundTask, TaskResult
from atoll.training.artifacts.checkpoint_manager import CheckpointManager
from atoll.training.artifacts.checkpoint_metadata import LocalProgress
from atoll.training.elastic.state_sender import StateSender
from atoll.training.executors.base import ignore
from atoll.training.parts import training_parts
from atoll.training.roles import Roles
from atoll.training.state import TrainState
from atoll.training.stop import StopSignal
from atoll.training.telemetry.telemetry import Telemetry


class IslandWork:
    def __init__(
        self,
        state: TrainState,
        fleet: Fleet,
        checkpoints: CheckpointManager,
        state_sender: StateSender,
        telemetry: Telemetry,
        stop: StopSignal,
        done: Mapping[int, Counter[int]],
        roles: Roles,
    ) -> None:
        """`done` holds the items of coming steps that the members had trained on before this generation."""
        self._state = state
        self._learner = state.learner
        self._fleet = fleet
        self._checkpoints = checkpoints
        self._state_sender = state_sender
        self._step_timer = telemetry.step_timer
        self._monitor = telemetry.monitor
        self._stop = stop
        self._done = done
        self._num_islands = roles.replica_link.size
        state.learner.source.begin_generation(roles)
        make_local_trainer = training_parts(state.job.config).local_trainer
        self._local_trainer = make_local_trainer(state.learner) if make_local_trainer else None
        self._step_totals: dict[int, Tensor | None] = {}
        self._router_shape: torch.Size | None = None
        self.steps = range(state.step + 1, state.job.steps + 1)
        self.share = LocalProgress()
        """This island's items and loss in the last step that it computed, with what it had of that step before."""
        self.wants_checkpoint = False
        """Clear it when one is taken. A request that is made only once can be lost with a step that is given up."""

    @property
    def follower_rate(self) -> float:
        return self._state_sender.slowest_bytes_per_s

    @property
    def metric_sums(self) -> Sequence[float]:
        return self.share.metric_sums or [0.0] * len(self._learner.metric_sums)

    def requests(self) -> FleetRequest:
        requests = FleetRequest.NONE
        if self._fleet.wants_pause or self._monitor.wants_route:
            requests |= FleetRequest.PAUSE
        if self._stop.signal is not None or self._monitor.aside:
            requests |= FleetRequest.PAUSE | FleetRequest.LEAVE
        if self._stop.wants_finish:
            requests |= FleetRequest.FINISH
        if not self._state.job.config.checkpoint_every and self._checkpoints.is_due():
            self.wants_checkpoint = True
        if self.wants_checkpoint:
            requests |= FleetRequest.CHECKPOINT
        if self._checkpoints.cannot_upload:
            requests |= FleetRequest.SKIP_STORE
        return requests

    def remaining_samples(self, step: int) -> tuple[list[int], list[int]]:
        source = self._learner.source
        items = source.items(step, self._num_islands)
        if step in self._done:
            items = list((Counter(items) - self._done[step]).elements())
        return items, source.costs(step, items)

    def step_totals(self, step: int, samples: Sequence[int], check: Callable[[], None]) -> Tensor | None:
        """The objective's totals, and then the routers'. An island that takes its own steps needs nobody else's."""
        if self._num_islands == 1 or self._state.in_flight.choice.steps_alone:
            return None
        check = self._or_stop(check)
        self._pulse()
        with self._step_timer.time_forward():
            objective_totals = self._learner.objective_totals(step, samples, check)
            is_global = self._state.job.config.balance == "global"
            router_totals = self._learner.count_router_load(step, samples, check) if is_global else None
        if router_totals is None:
            return torch.tensor(objective_totals, device=self._state.device) if objective_totals else None
        self._router_shape = router_totals.shape
        return torch.cat([router_totals.new_tensor(objective_totals), router_totals.flatten()])

    def set_step_totals(self, step: int, totals: Tensor | None) -> None:
        self._step_totals = {step: totals}

    def learn(
        self, step: int, samples: Sequence[int], on_ready: Callable[[str], None], check: Callable[[], None]
    ) -> tuple[float, int]:
        learner = self._learner
        check = self._or_stop(check)
        self._pulse()
        if step not in self._step_totals:
            all_samples = learner.source.items(step, self._num_islands)
            self._step_totals = {step: self.step_totals(step, all_samples, check)}
        router_totals, objective_totals = self._split_totals(self._step_totals[step])
        tokens = sum(learner.source.costs(step, samples))
        with self._step_timer.time_forward_backward(tokens):
            loss = learner.compute_gradients(step, samples, on_ready, check, router_totals, objective_totals)
        before = self._state.shares.get(step, LocalProgress())
        metric_sums = add_metric_sums(before.metric_sums, learner.metric_sums)
        self.share = LocalProgress([*before.rows, *samples], before.loss + loss, metric_sums)
        return self.share.loss, tokens

    def before_all_reduce(self, span: slice) -> None:
        self._step_timer.sample_gradient(span)

    def fence(self) -> None:
        self._state.fence()

    def perform(self, task: RoundTask, check: Callable[[], None], codec: Codec) -> tuple[TaskResult, Tensor]:
        if not self._local_trainer:
            return self._sum_gradients(task, check, codec)

        def between_steps() -> None:
            check()
            self.fence()
            self._pulse()

        return self._local_trainer.perform(
            task, between_steps, self._stop.check_overdue, codec, self._step_timer.time_forward_backward
        )

    def _sum_gradients(self, task: RoundTask, check: Callable[[], None], codec: Codec) -> tuple[TaskResult, Tensor]:
        start = time.perf_counter()
        gradients = self._learner.replica.gradients
        is_one_plain_part = len(task.parts) == 1 and task.parts[0][0] == 1
        total = gradients if is_one_plain_part else torch.zeros_like(gradients)
        total_loss = 0.0
        total_tokens = 0
        metric_sums: list[float] = []
        for factor, samples in task.parts:
            # The factor comes last, so that all islands round a chunk alike and it cancels where it should.
            loss, tokens = self.learn(task.step, samples, ignore, check)
            total_loss += factor * loss
            total_tokens += tokens
            metric_sums = add_metric_sums(metric_sums, self.metric_sums, factor)
            if not is_one_plain_part:
                total.add_(gradients, alpha=factor)
        result = TaskResult(task.id, task.step, total_loss, total_tokens, time.perf_counter() - start, metric_sums)
        return result, codec.encode(total)

    def _split_totals(self, totals: Tensor | None) -> tuple[Tensor | None, list[float] | None]:
        """The routers' and the objective's."""
        if totals is None:
            return None, None
        count = self._learner.objective.num_step_totals
        router_totals = None if self._router_shape is None else totals[count:].view(self._router_shape)
        return router_totals, totals[:count].tolist() if count else []

    def _or_stop(self, check: Callable[[], None]) -> Callable[[], None]:
        def check_both() -> None:
            self._stop.check_overdue()
            check()

        return check_both

    def _pulse(self) -> None:
        self._fleet.pulse(self._learner.warming_up)
