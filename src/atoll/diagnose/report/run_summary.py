"""All that a report says of a run, as it is read from the folder."""

from dataclasses import dataclass
from pathlib import Path

from atoll.diagnose.doctor import Diagnosis, diagnose
from atoll.diagnose.report.logs import (
    Event,
    MetricsLine,
    SampledGroup,
    read_events,
    read_metrics,
    read_model,
    read_samples,
)


@dataclass(frozen=True)
class RunSummary:
    name: str
    model: str
    diagnosis: Diagnosis
    metrics: MetricsLine
    events: list[Event]
    samples: list[SampledGroup]
    warnings: list[str]
    """Their paths start at the run's folder, since the page is passed on."""

    def steps(self) -> tuple[int, int] | None:
        """The first and the last of which anything is known."""
        curves = [*self.metrics.losses.values(), *self.metrics.eval_losses.values(), self.metrics.eval_rewards]
        known = [end(curve) for curve in curves if curve for end in (min, max)]
        known += [steps[0].step for steps in self.diagnosis.rounds]
        return (min(known), max(known)) if known else None


def read_account(run: Path) -> RunSummary:
    run = run.expanduser().resolve() if run.expanduser().is_dir() else run
    diagnosis = diagnose(run)
    warnings = list(diagnosis.warnings)
    metrics = read_metrics(run / "metrics.jsonl", warnings)
    events = read_events(run / "events.jsonl", warnings)
    if diagnosis.rounds and not metrics.losses:
        warnings.append("metrics.jsonl gives no step, so the loss is unknown.")
    model = read_model(run / "config.toml", warnings)
    samples = read_samples(run / "samples.jsonl", warnings)
    warnings = [text.removeprefix(f"{run}/").replace(f"{run} ", "The folder ", 1) for text in warnings]
    return RunSummary(run.name, model, diagnosis, metrics, events, samples, warnings)
