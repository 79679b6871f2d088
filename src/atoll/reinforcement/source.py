"""The `BatchSource` of `rl`. Each group of rollouts is trained on as soon as it is scored (Periodic Asynchrony)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from atoll.core.errors import UserError
from atoll.data.corpus import Corpus
from atoll.models.packing import Row
from atoll.reinforcement import sample_log
from atoll.reinforcement.controller import RolloutController
from atoll.reinforcement.job import RlJob
from atoll.reinforcement.prompts import PromptSet
from atoll.reinforcement.rollouts import RolloutGroup
from atoll.reinforcement.worker_pool import WorkerPool
from atoll.training.batch import Batch
from atoll.training.executors.base import PassStats
from atoll.training.learner import SkippedSteps
from atoll.training.source import BatchSource
from atoll.training.state import TrainState
from atoll.training.telemetry.step_timer import StepTimer

_TIED_STEPS = 5


def rollout_batch(groups: Sequence[RolloutGroup], keeps_zero_advantage: bool) -> Batch:
    """A rollout that is as good as its group's mean has no policy gradient, so it can be left out."""
    samples: list[Row] = []
    members: list[list[int]] = []
    sampled_logprobs = []
    advantages = []
    for group in groups:
        prompt = group.question.ids
        members.append([])
        # In this order neighbours share the most tokens, and a shared prefix is computed once.
        for rollout, advantage in sorted(zip(group.answers, group.advantages, strict=True), key=lambda a: a[0].ids):
            if advantage or keeps_zero_advantage:
                members[-1].append(len(samples))
                loss_mask = np.concatenate([np.zeros(len(prompt), bool), rollout.is_own])
                samples.append((np.concatenate([prompt, rollout.ids]), loss_mask))
                sampled_logprobs.append(np.array(rollout.sampled_logprobs, np.float32))
                advantages.append(np.full(len(rollout.sampled_logprobs), advantage, np.float32))
    batch = replace(Batch.of(samples), groups=members, is_partial=True)
    return batch.with_extras(sampled_logprobs=sampled_logprobs, advantages=advantages)


class RolloutSource(BatchSource):
    """Its items are prompts."""

    def __init__(self, job: RlJob, controller: RolloutController, pool: WorkerPool) -> None:
        super().__init__(job)
        self._rl = job.rl
        self._controller = controller
        self._pool = pool
        self._groups: list[RolloutGroup] = []
        self._num_failed_steps = 0
        self._num_tied_steps = 0

    def open(self, state: TrainState, step_timer: StepTimer) -> None:
        """Call it once the checkpoint is restored."""
        self._logger = state.logger
        self._log_path = state.folder.samples
        self._replica = state.learner.replica
        self._step_timer = step_timer
        self._weight_version = state.step
        sample_log.rewind(self._log_path, state.step)

    def batches(self, step: int, items: Sequence[int]) -> Iterator[Batch]:
        self._groups = []
        self._controller.waits.restart()
        self._replica.refresh(False)
        for groups in self._controller.groups(step):
            self._groups += groups
            batch = rollout_batch([group for group in groups if group.rewards], keeps_zero_advantage=self._rl.kl > 0)
            if batch:
                yield batch

    def loss_token_counts(self, step: int) -> np.ndarray:
        scored = (rollout for group in self._groups if group.rewards for rollout in group.answers)
        return np.array([len(rollout.sampled_logprobs) for rollout in scored], np.int64)

    def warm_up_batch(self) -> Batch | None:
        return None

    def after_micro_batch(self) -> None:
        self._controller.tend(self._weight_version)

    def step_metrics(self, step: int, stats: PassStats) -> dict[str, Any]:
        waits = self._controller.waits
        self._step_timer.amend(stats.num_tokens, waits.waited_s, waits.generating_s)
        waits.tell(step)
        metrics = sample_log.figures(step, self._groups)
        # The objective's metrics replace these, unless no rollout needed a forward pass.
        metrics |= dict.fromkeys(["clipped", "log_ratio", "kl"] if self._rl.kl else ["clipped", "log_ratio"], 0.0)
        metrics["waited_s"] = round(waits.waited_s, 4)
        metrics["islands"] = 1 + len(self._pool.remotes)
        metrics["bytes_sent"] = self._pool.bytes_sent
        self._pool.bytes_sent = 0
        self._log_failures(self._groups, f"step {step}", step)
        self._stop_if_nothing_is_scored()
        self._warn_if_rewards_are_tied(step, metrics["tied_groups"])
        return metrics

    def commit(self, step: int) -> None:
        self._weight_version = step
        sample_log.append(self._log_path, step, self._groups)

    def evaluate(self, corpus: Corpus, rows: Sequence[int], summed_loss: Callable[[Batch], float]) -> float:
        """The summed reward. A row whose reward fails counts as the mean of the others."""
        assert isinstance(corpus, PromptSet)
        self._replica.refresh(False)
        groups = self._controller.held_out(corpus, rows, self._weight_version)
        self._log_failures(groups, "the evaluation", self._weight_version)
        rewards = [reward for group in groups for reward in group.rewards]
        return len(rows) * fmean(rewards) if rewards else math.nan

    def _stop_if_nothing_is_scored(self) -> None:
        is_scored = any(group.rewards for group in self._groups)
        self._num_failed_steps = 0 if is_scored else self._num_failed_steps + 1
        if self._num_failed_steps >= min(SkippedSteps.LIMIT, self._job.steps):
            last = self._groups[-1]
            raise UserError(
                f"No group was scored in {self._num_failed_steps} steps running. {last.question.place}: {last.failure}"
            )

    def _warn_if_rewards_are_tied(self, step: int, num_tied_groups: int) -> None:
        self._num_tied_steps = self._num_tied_steps + 1 if num_tied_groups == len(self._groups) else 0
        if self._num_tied_steps == _TIED_STEPS == step:
            message = "So far, all answers to a prompt got the same reward, which teaches nothing."
            advice = "Give partial credit, easier prompts or a larger --group-size. samples.jsonl has the answers."
            self._logger.event("warning", f"{message} {advice}", step=step)

    def _log_failures(self, groups: Sequence[RolloutGroup], what: str, step: int) -> None:
        for group in groups:
            if group.failure:
                message = f"{group.question.place}: {group.failure} That prompt is left out of {what}."
                self._logger.event("unscored", message, step=step, row=group.row)
