"""Summarizes a finished run from its logs and checkpoints."""

import math
from collections.abc import Mapping

from atoll.checkpoint.base import Snapshot
from atoll.checkpoint.best import best_of, read_scores, score_of
from atoll.checkpoint.folder import FolderStore
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.artifacts.sweep_results import final_loss, final_score
from atoll.training.held_out import has_baseline
from atoll.training.job import Job
from atoll.training.result import TrainResult
from atoll.training.summary_metrics import with_metrics
from atoll.training.telemetry.logger import LogLine, RunLogger, read_lines
from atoll.training.telemetry.throughput import Totals


def summarize(job: Job, folder: RunDirectory, exported: Snapshot, logger: RunLogger) -> TrainResult:
    """The result of a finished run, without a sample. In a sweep, its losses and metrics are the best run's."""
    checkpoints = FolderStore(folder.checkpoints, 1, logger.display.say)
    last = (checkpoints.latest() if job.config.patience else None) or exported
    totals = Totals(**last.metadata["totals"])
    sweep_logs = {
        name: list(read_lines(folder.path / "sweep" / name / "metrics.jsonl")) for name in job.variants if name
    }
    sweep_losses = {name: final_loss(lines) for name, lines in sweep_logs.items()}
    lines = min(sweep_logs.values(), key=final_score) if sweep_logs else read_lines(folder.metrics)
    last_step = last.step // len(job.runs)
    losses: dict[int, float | None] = {}
    evaluations: dict[int, LogLine] = {}
    for line in lines:
        if "eval_loss" in line:
            evaluations[line["step"]] = line
        if "loss" in line and line["step"] in (1, last_step):
            losses[line["step"]] = line["loss"]
    before = evaluations.get(0, {}) if has_baseline(folder.metrics) else {}
    after = evaluations.get(exported.step // len(job.runs), {})

    scores = read_scores(folder.metrics)
    best_step = best_of(checkpoints.steps(), scores)
    best = next((line for line in read_lines(folder.metrics) if line["step"] == best_step and "eval_loss" in line), {})
    result = TrainResult(
        out=str(folder.path),
        steps=last.step,
        tokens=totals.tokens,
        seconds=totals.seconds,
        goodput=totals.goodput,
        first_loss=losses.get(1),
        loss=losses.get(last_step),
        first_eval_loss=before.get("eval_loss"),
        eval_loss=after.get("eval_loss"),
        best_step=best_step,
        best_eval_loss=best.get("eval_loss"),
        best_checkpoint=str(checkpoints.path(best_step)) if best_step else None,
        sample=None,
        runs={name: loss if math.isfinite(loss) else None for name, loss in sweep_losses.items()},
        model_step=exported.step,
        stopped_early=last.step < job.steps,
        notes=_notes_on_best(exported.step, scores, before, after) if job.config.patience else [],
    )
    return with_metrics(result, job, folder, before, after)


def _notes_on_best(step: int, scores: Mapping[int, float], before: LogLine, after: LogLine) -> list[str]:
    notes = []
    best_step = best_of(scores, scores)
    if best_step not in (None, step):
        notes.append(f"Step {best_step:,} evaluated best, but this machine does not have its checkpoint.")
    if after.get("own_weights"):
        notes.append(f"At step {step:,} each island evaluated its own weights, and the model has this island's.")
    first_score = score_of(before)
    is_comparable = before.get("metric_set") == after.get("metric_set")
    if is_comparable and first_score is not None and first_score < scores.get(step, -math.inf):
        notes.append("The starting model evaluated better than every checkpoint. Try a lower --lr.")
    if is_comparable and after.get("eval_metrics") and {first_score} == set(scores.values()):
        notes.append(
            f"{next(iter(after['eval_metrics']))} never changed, so the earliest checkpoint counts as the best. "
            "Raise --patience, or put a finer metric first, such as chrf."
        )
    return notes
