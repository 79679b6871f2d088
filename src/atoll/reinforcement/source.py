"""The `Learner` of `rl`. It adds up the gradient of each group as it comes, and divides once (Periodic Asynchrony)."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from atoll.core.errors import UserError
from atoll.data.corpus import Corpus
from atoll.models.flat_params import FlatParams
from atoll.models.head import Objective
from atoll.models.loss_model import LossModel, buffers_of
from atoll.reinforcement import sample_log
from atoll.reinforcement.controller import RolloutController
from atoll.reinforcement.job import RlJob
from atoll.reinforcement.prompts import PromptSet
from atoll.reinforcement.rollouts import RolloutGroup
from atoll.reinforcement.worker_pool import WorkerPool
from atoll.sync.base import Replica
from atoll.training.learner import MAX_SKIPS
from atoll.training.memory.sizing import Sizing
from atoll.training.objectives.grpo import Loss, Sample, plan_passes, samples_of
from atoll.training.optim.flat import FlatOptimizer
from atoll.training.station import Station

_TIED_STEPS = 5


class Grpo:
    def __init__(
        self, job: RlJob, loss_model: LossModel, sizing: Sizing, controller: RolloutController, pool: WorkerPool
    ) -> None:
        self._job, self._loss_model, self._controller, self._pool = job, loss_model, controller, pool
        self._pass_tokens = (sizing.micro_tokens, sizing.row_tokens) if loss_model.packed else (0, 0)
        self._arena = arena = FlatParams(loss_model.model)
        self._optimizer = FlatOptimizer.of(job.config, arena.layout, arena.weights, arena.gradients)
        self.replica = Replica(arena.layout, arena.weights, arena.gradients, self._optimizer.state)
        self._reference = arena.weights.clone() if job.rl.kl else None
        self.facts: dict[str, Any] = {}
        self.warming_up, self.reading_s = True, 0.0
        self._groups: list[RolloutGroup] = []
        self._num_tokens = self._num_failed_steps = self._num_tied_steps = 0

    def open(self, station: Station) -> None:
        self._station, self._version = station, station.island.step
        sample_log.rewind(station.island.folder.samples, self._version)
        self._controller.open(station, self._arena.weights)

    def survey(self, step: int, rows: Sequence[int], check: Callable[[], None]) -> None:
        return None

    def learn(
        self,
        step: int,
        rows: Sequence[int],
        factor: float,
        on_ready: Callable[[str], None],
        check: Callable[[], None],
        totals: Tensor | None = None,
    ) -> float:
        """The gradient stays a sum, since the step's count of tokens is known only at its end."""
        waits, sums, self._groups = self._controller.waits, self._arena.weights.new_zeros(4), []
        waits.restart()
        self.replica.gradients.zero_()
        num_passed = num_computed = 0
        for groups in self._controller.groups(step):
            self._groups += groups
            # An answer that is as good as its group's mean has no gradient, and needs no pass.
            useful = [
                [s for s in samples_of(group) if s.advantage or self._job.rl.kl] for group in groups if group.rewards
            ]
            for batch in plan_passes(useful, *self._pass_tokens):
                sums += self._pass(batch)
                num_passed += sum(len(sample.sampled_logprobs) for sample in batch)
                num_computed += self._loss_model.num_tokens
                self._controller.tend(self._version)
        self._num_tokens = sum(
            len(a.sampled_logprobs) for group in self._groups if group.rewards for a in group.answers
        )
        self._station.step_timer.amend(num_computed, waits.waited_s, waits.generating_s)
        waits.tell(step)
        loss, clipped, log_ratio, divergence = sums.tolist()
        self.facts = sample_log.figures(step, self._groups) | {
            "clipped": clipped / max(num_passed, 1),
            "log_ratio": log_ratio / max(num_passed, 1),
            **({"kl": divergence / max(num_passed, 1)} if self._job.rl.kl else {}),
            "waited_s": round(waits.waited_s, 4),
            "islands": 1 + len(self._pool.remotes),
            "bytes_sent": self._pool.bytes_sent,
        }
        self._pool.bytes_sent, self.warming_up = 0, self.warming_up and not num_passed
        self._review(step)
        return loss / max(self._num_tokens, 1)

    def rehearse(self) -> None:
        pass

    def commit(self, step: int, scale: float) -> float:
        self._version = step
        sample_log.append(self._station.island.folder.samples, step, self._groups)
        return (
            self._optimizer.step(self._job.learning_rate(step), scale / self._num_tokens) if self._num_tokens else 0.0
        )

    def evaluate(self, corpus: Corpus, rows: Sequence[int], check: Callable[[], None]) -> list[float]:
        """A row whose reward fails counts as the mean of the others."""
        assert isinstance(corpus, PromptSet)
        groups = self._controller.held_out(corpus, rows, self._version)
        self._tell_failures(groups, "the evaluation", self._version)
        rewards = [reward for group in groups for reward in group.rewards]
        return [len(rows) * fmean(rewards) if rewards else math.nan]

    def state(self) -> dict[str, dict[str, Tensor]]:
        weights = self.replica.layout.views(self.replica.weights) | buffers_of(self._loss_model.model)
        return {"weights": weights, "optimizer": self._optimizer.named_state()}

    def _pass(self, batch: Sequence[Sample]) -> Tensor:
        """The summed loss, followed by `Loss.sums`."""
        rl, loss_model, rows = self._job.rl, self._loss_model, [sample.row for sample in batch]
        loss = Loss(batch, rl.ratio_clip, rl.kl, loss_model.device)
        if self._reference is not None:
            with self._arena.showing(self._reference):
                loss_model.loss(rows, objective=Objective(loss.keep_reference, rl.temperature))
        return torch.cat([loss_model.loss(rows, 1.0, objective=Objective(loss, rl.temperature))[None], loss.sums])

    def _review(self, step: int) -> None:
        self._tell_failures(self._groups, f"step {step}", step)
        self._num_failed_steps = 0 if self._num_tokens else self._num_failed_steps + 1
        if (count := self._num_failed_steps) >= min(MAX_SKIPS, self._job.steps):
            last = self._groups[-1]
            raise UserError(f"No group was scored in {count} steps running. {last.question.place}: {last.failure}")
        is_tied = self.facts["tied_groups"] == len(self._groups)
        self._num_tied_steps = self._num_tied_steps + 1 if is_tied else 0
        if self._num_tied_steps == _TIED_STEPS == step:
            message = "So far, all answers to a prompt got the same reward, which teaches nothing."
            advice = "Give partial credit, easier prompts or a larger --group-size. samples.jsonl has the answers."
            self._station.island.logger.event("warning", f"{message} {advice}", step=step)

    def _tell_failures(self, groups: Sequence[RolloutGroup], what: str, step: int) -> None:
        for group in groups:
            if group.failure:
                message = f"{group.question.place}: {group.failure} That prompt is left out of {what}."
                self._station.island.logger.event("unscored", message, step=step, row=group.row)
