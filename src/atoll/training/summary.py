"""Summarizes a finished run from its logs and checkpoints."""

import math
from pathlib import Path

from atoll.checkpoint.best import best_of, read_scores
from atoll.checkpoint.folder import FolderStore
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.artifacts.sweep_results import final_loss
from atoll.training.held_out import has_baseline
from atoll.training.job import Job
from atoll.training.result import TrainResult
from atoll.training.telemetry.logger import RunLogger, read_lines
from atoll.training.telemetry.throughput import Totals


def summarize(job: Job, folder: RunDirectory, step: int, totals: Totals, logger: RunLogger) -> TrainResult:
    """The result of a run that ended with `step`, without a sample. In a sweep, its losses are the best run's."""
    sweep_logs = {name: folder.path / "sweep" / name / "metrics.jsonl" for name in job.variants if name}
    sweep_losses = {name: final_loss(list(read_lines(log))) for name, log in sweep_logs.items()}
    log = folder.metrics
    if sweep_losses:
        log = sweep_logs[min(sweep_losses, key=lambda name: sweep_losses[name])]
    last_step = step // len(job.runs)
    losses = _read_losses(log, steps=(0, 1, last_step))

    checkpoints = FolderStore(folder.checkpoints, 1, logger.display.say)
    scores = read_scores(folder.metrics)
    best_step = best_of(checkpoints.steps(), scores)
    return TrainResult(
        out=str(folder.path),
        steps=step,
        tokens=totals.tokens,
        seconds=totals.seconds,
        goodput=totals.goodput,
        first_loss=losses.get(("loss", 1)),
        loss=losses.get(("loss", last_step)),
        first_eval_loss=losses.get(("eval_loss", 0)) if has_baseline(folder.metrics) else None,
        eval_loss=losses.get(("eval_loss", last_step)),
        best_step=best_step,
        best_eval_loss=scores[best_step] if best_step and job.measure == "loss" else None,
        best_checkpoint=str(checkpoints.path(best_step)) if best_step else None,
        sample=None,
        runs={name: loss if math.isfinite(loss) else None for name, loss in sweep_losses.items()},
        model_step=step,
        stopped_early=step < job.steps,
    )


def _read_losses(log: Path, steps: tuple[int, ...]) -> dict[tuple[str, int], float | None]:
    """The training and held-out losses at these steps, by metric and step."""
    losses: dict[tuple[str, int], float | None] = {}
    for line in read_lines(log):
        for metric in ("loss", "eval_loss"):
            if line["step"] in steps and metric in line:
                losses[metric, line["step"]] = line[metric]
    return losses
