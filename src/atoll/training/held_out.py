"""Evaluation during a run. The islands split the held-out samples, but federated sites each have their own."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from atoll.core.seeds import derive
from atoll.data.corpus import Corpus
from atoll.data.order import split_by_cost
from atoll.scoring.stored import format_metric, write_completions
from atoll.training.artifacts.sweep_results import final_score
from atoll.training.held_out_metrics import MetricResult
from atoll.training.job import Job
from atoll.training.roles import Roles
from atoll.training.source import evaluation_steps
from atoll.training.state import TrainState
from atoll.training.telemetry.logger import LogLine, read_lines


def has_held_out_samples(job: Job) -> bool:
    # Other sites may hold samples out although this one does not.
    _, held_out = job.held_out
    return bool(held_out) or job.is_federated


def evaluate(
    state: TrainState, roles: Roles, step: int, pulse: Callable[[bool], None], check: Callable[[], None], is_final: bool
) -> None:
    """All islands call it together. In a sweep, `eval_loss` is the best run's.

    An evaluation that `check` cuts short leaves no line, so the resumed run begins with it.
    """
    job = state.job
    learner = state.learner
    link = roles.link
    start = time.perf_counter()
    corpus, held_out = job.held_out
    samples = list(held_out)
    groups = []
    if job.is_federated:
        groups = _own_groups(job, corpus, samples, job.index, job.config.islands)
    elif roles.sample_index is not None:
        groups = _own_groups(job, corpus, samples, roles.sample_index, len(roles.sample_ranks))
    learner.source.begin_step(check)
    weight = learner.source.evaluation_weight(corpus, [row for group in groups for row in group])
    # For each run of a sweep: the weight by which its loss is divided, its loss, and the sums of its metrics.
    sums = np.zeros((len(job.variants), 2 + len(learner.metric_sums)))
    sums[:, 0] = weight
    for group in groups:
        pulse(learner.warming_up)
        sums[:, 1] += learner.evaluate(corpus, group, check, sums[:, 2:])
    learner.executor.finish_passes(check)
    sums = torch.stack(link.all_gather(torch.from_numpy(sums).flatten()).wait()).sum(0).view(sums.shape).numpy()
    count = float(sums[0, 0])
    totals = sums[:, 1].tolist()
    if not count:
        return
    losses = {
        name: total / count if math.isfinite(total) else None for name, total in zip(job.variants, totals, strict=True)
    }
    best = min((loss for loss in losses.values() if loss is not None), default=math.nan)
    line: LogLine = {"step": step, f"eval_{job.measure}": best, "seconds": time.perf_counter() - start}
    if not job.is_federated:
        # A resumed run may be given other samples, and its results then compare only with each other.
        line["eval_set"] = f"{derive(corpus.fingerprint, str(samples)) % 16**8:08x}"
    if job.config.sweep:
        line["eval_losses"] = losses
    if link.size > 1 and state.in_flight.policy.shared is not None and step > 0 and not is_final:
        line["own_weights"] = True  # Between two averages, the islands' weights differ.
    message = f"Held-out {job.measure} at step {step}: {best:.4f}"
    if learner.objective.metric_names:
        line |= _objective_fields(job, sums[:, 2:].tolist(), losses)
        if "eval_reward_margin" in line:
            message += f"  reward margin {line['eval_reward_margin']:.4f}"
        if "eval_reward_accuracy" in line:
            message += f"  reward accuracy {line['eval_reward_accuracy']:.1%}"
    if state.metric_evaluator and not roles.generating_ranks:
        state.logger.event("warning", f"No island has the whole base model, so --metric has no value at step {step}.")
    elif state.metric_evaluator:

        def heartbeat() -> None:
            pulse(True)  # Loading an engine may take far longer than a step.
            check()

        results = state.metric_evaluator.evaluate(learner, roles, step, heartbeat)
        line |= _record_metrics(state, step, dict(zip(job.variants, results, strict=True)), losses)
        line["seconds"] = time.perf_counter() - start
        message += "".join(f"  {name} {format_metric(value)}" for name, value in line["eval_metrics"].items())
    state.logger.metrics(line)
    state.logger.display.say(message)


def _own_groups(job: Job, corpus: Corpus, rows: list[int], index: int, num_islands: int) -> list[Sequence[int]]:
    """This island's share of the held-out rows, in groups that are evaluated at once."""
    if job.objective.num_step_totals:
        return evaluation_steps(rows)[index::num_islands]
    own = split_by_cost(rows, corpus.lengths[rows].tolist(), num_islands)[index]
    return [own[first : first + job.eval_batch] for first in range(0, len(own), job.eval_batch)]


def _objective_fields(job: Job, metric_sums: Sequence[list[float]], losses: Mapping[str, float | None]) -> LogLine:
    """The means of the objective's metrics, for the run with the lowest loss."""
    by_run: dict[str, LogLine] = {
        run: {f"eval_{name}": mean for name, mean in job.objective.metric_means(sums).items()}
        for run, sums in zip(job.variants, metric_sums, strict=True)
    }
    best = min(by_run, key=lambda run: math.inf if losses[run] is None else losses[run] or 0.0)
    return by_run[best] | {"objective_metrics_by_run": by_run} if job.config.sweep else by_run[best]


def _record_metrics(
    state: TrainState, step: int, results: Mapping[str, MetricResult], losses: Mapping[str, float | None]
) -> LogLine:
    """Stores the best run's completions, and gives its fields for the log."""
    by_run = {name: result.log_fields for name, result in results.items()}
    best = min(by_run, key=lambda name: final_score([{"step": 1, "eval_loss": losses[name], **by_run[name]}]))
    write_completions(state.folder.path, step, results[best].completions)
    return by_run[best] | {"metrics_by_run": by_run} if state.job.config.sweep else by_run[best]


def has_baseline(metrics: Path) -> bool:
    """Whether the samples of the last evaluation were also evaluated before the first step."""
    lines = [line for line in read_lines(metrics) if "eval_loss" in line or "eval_reward" in line]
    return bool(lines) and lines[0]["step"] == 0 and lines[0].get("eval_set") in (None, lines[-1].get("eval_set"))
