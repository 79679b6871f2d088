"""What a finished run reports."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    out: str
    """The run's folder. The trained model is in its `model/`."""
    steps: int
    """The steps that were taken."""
    tokens: int
    seconds: float
    """Spent training, without start-up and evaluation."""
    goodput: float
    """The fraction of that time in which the islands computed."""
    first_loss: float | None
    """This and the other losses are None if they were not measured, or not finite."""
    loss: float | None
    first_eval_loss: float | None
    eval_loss: float | None
    """Of the exported model."""
    best_step: int | None
    """Of the checkpoints in the run's folder, the one with the best held-out result. None without evaluation."""
    best_eval_loss: float | None
    best_checkpoint: str | None
    """Its folder, which `atoll export` takes."""
    sample: str | None
    runs: dict[str, float | None] = field(default_factory=dict)
    """A sweep's runs, and the last losses by which they were compared. The losses above are the best run's."""
    model_step: int = 0
    """The step whose weights were exported: the best under `--patience`, and otherwise the last."""
    stopped_early: bool = False
    first_metrics: dict[str, float | None] = field(default_factory=dict)
    """Each `--metric` before training."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """Each `--metric` of the exported model."""
    metric_intervals: dict[str, list[float]] = field(default_factory=dict)
    """The 95% confidence interval of each metric's change, paired over the prompts. Some have none."""
    num_prompts: int = 0
    first_sample: str | None = None
    """The starting model's completion of `--sample`."""
    hub_url: str | None = None
    """The repository that `--push-to-hub` has uploaded the model to."""
    notes: list[str] = field(default_factory=list)
    """What to know about these results."""


def trained_folder(run: Path) -> Path:
    """A finished run's `model/`, or its `adapter/` if the disk had no room for the merged model."""
    return run / ("model" if (run / "model" / "config.json").exists() else "adapter")
