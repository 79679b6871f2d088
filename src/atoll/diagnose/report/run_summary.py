"""Reads all that the report says of a run from the run's folder. A damaged file or line becomes a warning."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType

from atoll.config.sync_presets import FEDERATED_KINDS, SYNC_PRESETS
from atoll.core.bounded_reads import load_toml
from atoll.diagnose.doctor import Diagnosis, diagnose
from atoll.diagnose.entries import Count, Name, Seconds
from atoll.diagnose.log import read_lines
from atoll.diagnose.report.recipe import recipe_of, without_folders
from atoll.scoring import stored

_NUM_SAMPLE_GROUPS = 3
_NUM_COMPLETIONS = 5
_MAX_OTHER_CURVES = 64
_BOOKKEEPING = {
    *("format", "time", "bytes_sent", "bytes_within_machines", "bytes_between_machines", "waited_s", "idle_share"),
    *("peak_activations", "loss_scale", "overflows", "copied_experts", "samples", "cut", "eval_cut", "tied_groups"),
    *("failed_groups", "tool_calls", "failed_tools"),
}
"""The numbers in `metrics.jsonl` that get no chart."""
_MAX_VALUE = 1e300
_Value = Annotated[float, Meta(ge=-_MAX_VALUE, le=_MAX_VALUE)] | None
"""A metric, or None where it was not finite."""
Curves = dict[str, dict[int, float | None]]
"""Values by run and step. A run that is not part of a sweep has the name ""."""


class _MetricsLine(Struct, gc=False):
    step: Count
    loss: _Value | UnsetType = UNSET
    eval_loss: _Value | UnsetType = UNSET
    eval_losses: dict[Name, _Value] | None = None
    tokens: Count | None = None
    islands: Count | None = None
    seconds: Seconds | None = None
    run: Name | None = None
    expert_skew: _Value = None
    expert_loads: dict[Count, list[Count]] | None = None
    reward: _Value = None
    eval_reward: _Value | UnsetType = UNSET
    answer_tokens: _Value = None
    staleness: _Value = None

    def __post_init__(self) -> None:
        if self.loss is UNSET and self.eval_loss is UNSET and self.eval_reward is UNSET:
            raise ValueError("It is neither a step nor an evaluation.")


class Event(Struct, gc=False):
    kind: str
    message: str = ""
    step: Count | None = None
    blocked_s: Seconds | None = None


@dataclass
class MetricHistory:
    """The contents of `metrics.jsonl`, mostly by step."""

    losses: Curves = field(default_factory=dict)
    eval_losses: Curves = field(default_factory=dict)
    islands: dict[int, int] = field(default_factory=dict)
    evaluating_s: dict[int, float] = field(default_factory=dict)
    """The seconds of each evaluation, by the step that it followed."""
    tokens: int | None = None
    total_tokens: dict[int, int] = field(default_factory=dict)
    """The running total at each step."""
    expert_skews: dict[int, float] = field(default_factory=dict)
    expert_loads: dict[int, list[int]] = field(default_factory=dict)
    """Each expert's tokens by layer, in the last step that logged them."""
    expert_loads_step: int = 0
    rewards: dict[int, float | None] = field(default_factory=dict)
    eval_rewards: dict[int, float | None] = field(default_factory=dict)
    completion_tokens: dict[int, float | None] = field(default_factory=dict)
    staleness: dict[int, float | None] = field(default_factory=dict)
    others: dict[str, Curves] = field(default_factory=dict)
    """Every other number, by its key. An object of numbers has a curve for each of its names."""


class SampledGroup(Struct, gc=False):
    """A line of `samples.jsonl`."""

    step: Count
    prompt: str
    answers: list[str]
    rewards: list[float]

    @property
    def best(self) -> tuple[float, str]:
        """The highest reward, and its completion."""
        return max(zip(self.rewards, self.answers, strict=True))

    @property
    def worst(self) -> tuple[float, str]:
        return min(zip(self.rewards, self.answers, strict=True))


class ComparedCompletion(NamedTuple):
    prompt: str
    before: str | None
    after: str
    reference: str = ""


@dataclass(frozen=True)
class ReportedRun:
    name: str
    model: str
    diagnosis: Diagnosis
    metrics: MetricHistory
    events: list[Event]
    samples: list[SampledGroup]
    warnings: list[str]
    """Paths in them are relative to the run's folder, since the page is passed on."""
    recipe: dict[str, str] = field(default_factory=dict)
    is_federated: bool = False
    results: stored.RunSummary | None = None
    completions: list[ComparedCompletion] = field(default_factory=list)

    def step_range(self) -> tuple[int, int]:
        """The first and the last step of which anything is known, or two zeros."""
        steps = [entries[0].step for entries in self.diagnosis.rounds]
        for curve in [*self.metrics.losses.values(), *self.metrics.eval_losses.values(), self.metrics.eval_rewards]:
            steps += curve
        return min(steps, default=0), max(steps, default=0)


def read_run_summary(run: Path) -> ReportedRun:
    run = run.expanduser().resolve() if run.expanduser().is_dir() else run
    diagnosis = diagnose(run)
    warnings = list(diagnosis.warnings)
    metrics = read_metrics(run / "metrics.jsonl", warnings)
    events = list(read_lines(run / "events.jsonl", Event, warnings))
    if diagnosis.rounds and not metrics.losses:
        warnings.append("metrics.jsonl gives no step, so the loss is unknown.")
    config = _read_config(run / "config.toml", warnings)
    model = without_folders(str(config.get("model", "")))
    preset = SYNC_PRESETS.get(str(config.get("sync")), {})
    results = stored.read_summary(run)
    samples = _read_samples(run / "samples.jsonl", warnings)
    warnings = [text.removeprefix(f"{run}/").replace(f"{run} ", "The folder ", 1) for text in warnings]
    return ReportedRun(
        name=run.name,
        model=model,
        diagnosis=diagnosis,
        metrics=metrics,
        events=events,
        samples=samples,
        warnings=warnings,
        recipe=recipe_of(config),
        is_federated=preset.get("kind") in FEDERATED_KINDS,
        results=results,
        completions=_read_completions(run, results) if results else [],
    )


def read_metrics(path: Path, warnings: list[str]) -> MetricHistory:
    metrics = MetricHistory()
    for line in read_lines(path, _MetricsLine, warnings):
        # A table that is saved as JSON lines gives every line all keys, so a null alone does not tell the kind.
        if line.eval_loss is not UNSET and (line.eval_loss is not None or (line.loss is UNSET or line.seconds)):
            for name, loss in (line.eval_losses or {"": line.eval_loss}).items():
                metrics.eval_losses.setdefault(name, {})[line.step] = loss
            metrics.evaluating_s[line.step] = line.seconds or 0.0
        if line.loss is not UNSET and (line.loss is not None or line.step not in metrics.evaluating_s):
            metrics.losses.setdefault(line.run or "", {})[line.step] = line.loss
        if isinstance(line.eval_reward, float):
            metrics.eval_rewards[line.step] = line.eval_reward
            metrics.evaluating_s[line.step] = line.seconds or 0.0
        if line.staleness is not None:
            metrics.rewards[line.step] = line.reward
            metrics.completion_tokens[line.step] = line.answer_tokens
            metrics.staleness[line.step] = line.staleness
        if line.islands is not None:
            metrics.islands[line.step] = line.islands
        if line.expert_skew is not None:
            metrics.expert_skews[line.step] = line.expert_skew
        if line.expert_loads:
            metrics.expert_loads = line.expert_loads
            metrics.expert_loads_step = line.step
        if line.tokens is not None:
            metrics.tokens = max(metrics.tokens or 0, line.tokens)
            metrics.total_tokens[line.step] = line.tokens
    metrics.others = _read_other_curves(path)
    return metrics


def _read_other_curves(path: Path) -> dict[str, Curves]:
    """An objective may log any key, so these lines have no fixed fields. `read_metrics` warns of damage."""
    skipped = {*_BOOKKEEPING, *_MetricsLine.__struct_fields__}
    others: dict[str, Curves] = {}
    for line in read_lines(path, dict[str, Any], warnings=[]):
        step = line.get("step")
        if type(step) is not int or not 0 <= step <= 2**53:
            continue
        run = str(line.get("run") or "")
        is_evaluation = "eval_loss" in line or "eval_reward" in line
        for key in line:
            if key in skipped or (is_evaluation and not key.startswith("eval_")):
                continue
            values = line[key] if isinstance(line[key], dict) else {run: line[key]}
            for name, value in values.items():
                _add_point(others, key, name, step, value)
    return others


def _add_point(others: dict[str, Curves], key: str, name: str, step: int, value: Any) -> None:
    if type(value) not in (int, float) or abs(value) > _MAX_VALUE:
        return
    if key in others or len(others) < _MAX_OTHER_CURVES:
        curves = others.setdefault(key, {})
        if name in curves or len(curves) < _MAX_OTHER_CURVES:
            curves.setdefault(name, {})[step] = float(value)


def _read_completions(run: Path, results: stored.RunSummary) -> list[ComparedCompletion]:
    """That of `--sample`, and a few evenly spaced ones of `--metric`."""
    shown = []
    if results.sample:
        shown.append(ComparedCompletion(results.sample.prompt, results.sample.before, results.sample.after))
    pairs = stored.paired_completions(run, results.step)
    count = min(len(pairs), _NUM_COMPLETIONS)
    for index in range(count):
        before, after = pairs[index * len(pairs) // count]
        reference = after.references[0] if after.references else ""
        shown.append(
            ComparedCompletion(after.prompt, before.completion if before else None, after.completion, reference)
        )
    return shown


def _read_samples(path: Path, warnings: list[str]) -> list[SampledGroup]:
    """The first and the last few groups that were scored."""
    groups = read_lines(path, SampledGroup, warnings)
    scored = (group for group in groups if len(group.answers) == len(group.rewards) > 0)
    return [*islice(scored, _NUM_SAMPLE_GROUPS), *deque(scored, maxlen=_NUM_SAMPLE_GROUPS)]


def _read_config(path: Path, warnings: list[str]) -> dict[str, Any]:
    try:
        return load_toml(path)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError):
        warnings.append(f"{path} cannot be read, so the model and the recipe are unknown.")
        return {}
