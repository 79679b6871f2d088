"""The `BatchSource` of `rl`. Each group of rollouts is trained on as soon as it is scored (Periodic Asynchrony)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
import torch

from atoll.core.errors import UserError
from atoll.data.corpus import Corpus
from atoll.data.order import split_by_cost
from atoll.models.packing import MaskedSample
from atoll.net.collectives.objects import all_gather_objects
from atoll.reinforcement.controller import RolloutController
from atoll.reinforcement.job import RlJob
from atoll.reinforcement.prompts import PromptSet
from atoll.reinforcement.rollouts import RolloutGroup
from atoll.reinforcement.sample_log import GroupRecord, SampleLog, reward_metrics
from atoll.reinforcement.worker_pool import WorkerPool
from atoll.training.batch import Batch
from atoll.training.executors.base import PassStats
from atoll.training.learner import SkippedSteps
from atoll.training.objectives.grpo import Grpo
from atoll.training.roles import Roles
from atoll.training.source import BatchSource
from atoll.training.state import TrainState
from atoll.training.telemetry.step_timer import StepTimer

_TIED_STEPS = 5


def rollout_batch(groups: Sequence[RolloutGroup], objective: Grpo) -> Batch:
    """A rollout that is as good as its group's mean has no policy gradient, so only a KL penalty needs it."""
    samples: list[MaskedSample] = []
    members: list[list[int]] = []
    sampled_logprobs = []
    advantages = []
    for group in groups:
        prompt_ids = group.prompt.ids
        members.append([])
        # In this order neighbors share the most tokens, and a shared prefix is computed once.
        own_advantages = group.advantages(objective.divides_by_std)
        ordered = sorted(zip(group.rollouts, own_advantages, strict=True), key=lambda pair: pair[0].ids)
        for rollout, advantage in ordered:
            if advantage or objective.kl:
                members[-1].append(len(samples))
                loss_mask = np.concatenate([np.zeros(len(prompt_ids), bool), rollout.loss_mask])
                samples.append((np.concatenate([prompt_ids, rollout.ids]), loss_mask))
                sampled_logprobs.append(np.array(rollout.sampled_logprobs, np.float32))
                advantages.append(np.full(len(rollout.sampled_logprobs), advantage, np.float32))
    batch = replace(Batch.of(samples), groups=members, is_partial=True)
    return batch.with_extras(sampled_logprobs=sampled_logprobs, advantages=advantages)


class _ShareReport(msgspec.Struct):
    """What a trainer tells the others about its share of a step."""

    groups: list[GroupRecord]
    num_metric_tokens: int
    metric_sums: dict[str, float]
    """The objective's metrics, summed over so many tokens."""
    num_workers: int
    weight_bytes_sent: int


class RolloutSource(BatchSource):
    """Its items are the positions of a step's prompts. Each trainer has rollouts generated for its share of them."""

    def __init__(self, job: RlJob, controller: RolloutController, pool: WorkerPool) -> None:
        super().__init__(job)
        self._rl = job.rl
        self._objective = job.objective
        self._prompts = job.prompts
        self._controller = controller
        self._pool = pool
        self._step = 0
        """The last one that this trainer has begun."""
        self._own_groups: list[RolloutGroup] = []
        self._reports: list[_ShareReport] = []
        """Of all trainers, once that step has ended."""
        self._num_failed_steps = 0
        self._num_tied_steps = 0

    def open(self, state: TrainState, step_timer: StepTimer, sample_log: SampleLog) -> None:
        """Call it once the checkpoint is restored."""
        self._state = state
        self._step_timer = step_timer
        self._sample_log = sample_log

    def begin_generation(self, roles: Roles) -> None:
        self._roles = roles
        self._link = roles.link
        self._controller.resume_after(self._state.step)

    def begin_step(self, check: Callable[[], None]) -> None:
        self._state.learner.executor.gather_weights(self._roles.generating_ranks, check)

    def items(self, step: int, num_islands: int) -> list[int]:
        return list(range(len(self._job.rows(step))))

    def costs(self, step: int, items: Sequence[int]) -> list[int]:
        rows = self._job.rows(step)
        return super().costs(step, [rows[position] for position in items])

    def batches(self, step: int, items: Sequence[int]) -> Iterator[Batch]:
        self._step = step
        self._own_groups = []
        self._reports = []
        self._controller.waits.restart()
        if self._roles.sample_index is None:
            return
        self._state.learner.replica.refresh(False)
        self._controller.start_groups(step, items)
        for later in range(step + 1, min(step + self._rl.lag, self._job.steps) + 1):
            self._controller.start_groups(later, self._expected_share(later))
        for groups in self._controller.finished_groups(step, items):
            self._own_groups += groups
            batch = rollout_batch([group for group in groups if group.rewards], self._objective)
            if batch:
                yield batch

    def after_micro_batch(self) -> None:
        self._controller.poll(self._step - 1)

    def end_step(self, stats: PassStats) -> None:
        """Gather the trainers' reports, and make the token metrics in `stats` those of the whole step."""
        own = _ShareReport(
            groups=[GroupRecord.of(self._step, group) for group in self._own_groups],
            num_metric_tokens=stats.tokens.num_tokens,
            metric_sums={name: total.item() for name, total in stats.tokens.metrics.items()},
            num_workers=len(self._pool.remote_workers),
            weight_bytes_sent=self._pool.take_bytes_sent(),
        )
        if self._link.size == 1:
            self._reports = [own]
            return
        with self._controller.waits.waiting_for_trainers():
            self._reports = all_gather_objects(self._link, own, _ShareReport)
        for rank, report in enumerate(self._reports):
            if rank != self._link.rank:
                stats.tokens.num_tokens += report.num_metric_tokens
                for name, total in report.metric_sums.items():
                    stats.tokens.add_metric(name, torch.tensor(total))

    def loss_token_counts(self, step: int) -> np.ndarray:
        counts = [count for record in self._records if record.rewards for count in record.loss_token_counts]
        return np.array(counts, np.int64)

    def warm_up_batch(self) -> Batch | None:
        return None

    def step_metrics(self, step: int, stats: PassStats) -> dict[str, Any]:
        waits = self._controller.waits
        self._step_timer.set_rollout_times(stats.num_tokens, waits.waited_s, waits.generating_s)
        waits.report_stalls(step)
        records = self._records
        metrics = reward_metrics(records)
        # The objective's metrics replace these, unless no rollout needed a forward pass.
        metrics |= dict.fromkeys(["clipped", "log_ratio", "kl"] if self._rl.kl else ["clipped", "log_ratio"], 0.0)
        metrics["waited_s"] = round(waits.waited_s, 4)
        metrics["islands"] = sum(1 + report.num_workers for report in self._reports)
        metrics["bytes_sent"] = sum(report.weight_bytes_sent for report in self._reports)
        for record in records:
            if record.failure:
                self._log_failure(self._prompts[record.row].location, record.row, record.failure, f"step {step}", step)
        self._stop_if_nothing_is_scored(records)
        self._warn_if_rewards_are_tied(step, are_tied=metrics["tied_groups"] == len(records))
        return metrics

    def commit(self, step: int) -> None:
        # A trainer that is catching up commits steps in which it took no part.
        if step == self._step and self._reports:
            self._sample_log.append(step, self._records)

    def evaluate(self, corpus: Corpus, indices: Sequence[int], summed_loss: Callable[[Batch], float]) -> float:
        """The summed reward. A prompt whose reward fails counts as the mean of the others."""
        assert isinstance(corpus, PromptSet)
        version = self._state.step
        self._state.learner.replica.refresh(False)
        groups = self._controller.held_out_groups(corpus, indices, version)
        for group in groups:
            if group.failure:
                self._log_failure(group.prompt.location, group.row, group.failure, "the evaluation", version)
        rewards = [reward for group in groups for reward in group.rewards]
        return len(indices) * fmean(rewards) if rewards else math.nan

    def evaluation_weight(self, corpus: Corpus, indices: Sequence[int]) -> float:
        """A reward is a mean over prompts, however the loss is normalized."""
        return len(indices)

    @property
    def _records(self) -> list[GroupRecord]:
        return [record for report in self._reports for record in report.groups]

    def _expected_share(self, step: int) -> list[int]:
        """What `--share equal` will give this trainer of a later step, unless a trainer joins or is lost before it."""
        num_trainers = len(self._roles.sample_ranks)
        items = self.items(step, num_trainers)
        return split_by_cost(items, self.costs(step, items), num_trainers)[self._roles.sample_index or 0]

    def _stop_if_nothing_is_scored(self, records: Sequence[GroupRecord]) -> None:
        is_scored = any(record.rewards for record in records)
        self._num_failed_steps = 0 if is_scored else self._num_failed_steps + 1
        if self._num_failed_steps >= min(SkippedSteps.LIMIT, self._job.steps):
            last = records[-1]
            cause = f"{self._prompts[last.row].location}: {last.failure}"
            raise UserError(f"No group was scored in {self._num_failed_steps} steps running. {cause}")

    def _warn_if_rewards_are_tied(self, step: int, are_tied: bool) -> None:
        self._num_tied_steps = self._num_tied_steps + 1 if are_tied else 0
        if self._num_tied_steps == _TIED_STEPS == step:
            message = "So far, all rollouts of a prompt got the same reward, which teaches nothing."
            advice = "Give partial credit, easier prompts or a larger --group-size. samples.jsonl has the rollouts."
            self._state.logger.event("warning", f"{message} {advice}", step=step)

    def _log_failure(self, location: str, row: int, failure: str, left_out_of: str, step: int) -> None:
        message = f"{location}: {failure} That prompt is left out of {left_out_of}."
        self._state.logger.event("unscored", message, step=step, row=row)
