"""The part of a run's summary that compares the model before and after: its metrics, and the `--sample`."""

from dataclasses import replace

from atoll.config.metrics import without_code
from atoll.scoring import stored
from atoll.scoring.intervals import Interval, interval_of_change
from atoll.scoring.metrics import Metric, open_metrics
from atoll.scoring.scores import note_on_cut, stored_statistics
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.job import Job
from atoll.training.result import TrainResult
from atoll.training.telemetry.logger import LogLine


def with_metrics(result: TrainResult, job: Job, folder: RunDirectory, first: LogLine, last: LogLine) -> TrainResult:
    """`first` and `last` are the evaluations before training and of the exported weights. Either may be empty."""
    if not job.config.metric:
        return result
    if "eval_metrics" not in last:
        note = "The exported step was evaluated without --metric. To score it, use atoll eval."
        return replace(result, notes=[*result.notes, note])
    metrics = open_metrics(without_code(job.config.metric))
    after = {metric.name: last["eval_metrics"].get(metric.name) for metric in metrics}
    is_comparable = first.get("metric_set") == last.get("metric_set")
    before = {name: first.get("eval_metrics", {}).get(name) if is_comparable else None for name in after}
    # A federated site has only its own completions, and the values are those of all sites.
    pairs = [] if job.is_federated else stored.paired_completions(folder.path, result.model_step)
    intervals = {}
    for metric in metrics:
        if before[metric.name] is not None and after[metric.name] is not None:
            interval = _interval(metric, pairs)
            if interval:
                intervals[metric.name] = list(interval)

    notes = []
    if not is_comparable:
        notes.append("The starting model was not scored on these prompts with these options, so nothing is compared.")
    max_tokens = job.max_new_tokens
    if is_comparable:
        notes += note_on_cut(first.get("metric_cut", 0.0), max_tokens, "the completions before training")
    notes += note_on_cut(last.get("metric_cut", 0.0), max_tokens, "the completions after training")
    return replace(
        result,
        first_metrics=before,
        metrics=after,
        metric_intervals=intervals,
        num_prompts=last.get("metric_prompts", 0),
        notes=[*result.notes, *notes],
    )


def store_summary(result: TrainResult, job: Job, folder: RunDirectory) -> None:
    """For the report and the model card. A run with nothing to say there only replaces an outdated one."""
    config = job.config
    if not (config.metric or config.patience or config.sample or stored.read_summary(folder.path)):
        return
    changes = {}
    for name, after in result.metrics.items():
        interval = result.metric_intervals.get(name)
        bounds = (interval[0], interval[1]) if interval else None
        changes[name] = stored.MetricChange(result.first_metrics[name], after, bounds)
    sample = None
    if config.sample and result.sample is not None:
        sample = stored.SampleCompletions(config.sample, result.first_sample, result.sample)
    summary = stored.RunSummary(
        step=result.model_step,
        last_step=result.steps,
        stopped_early=result.stopped_early,
        metrics=changes,
        num_prompts=result.num_prompts,
        sample=sample,
        notes=result.notes,
    )
    stored.write_summary(folder.path, summary)


def _interval(metric: Metric, pairs: list[tuple[stored.Completion | None, stored.Completion]]) -> Interval | None:
    before = stored_statistics(metric, [first for first, _ in pairs if first])
    after = stored_statistics(metric, [last for _, last in pairs])
    return None if before is None or after is None else interval_of_change(metric, before, after)
