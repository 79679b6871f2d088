"""What can be read of `metrics.jsonl`, `events.jsonl` and `config.toml`. Damage becomes a warning."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from atoll.core.bounded_reads import load_toml
from atoll.core.formats import LOG_FORMAT, Versioned, check_format
from atoll.diagnose.entries import Count, Name, Seconds
from atoll.diagnose.log import lines_of

T = TypeVar("T")
_NUM_GROUPS = 3
Loss = Annotated[float, Meta(ge=-1e300, le=1e300)] | None
"""None where it was not finite."""
Curves = dict[str, dict[int, float | None]]
"""By the run of a sweep, or else by "", and then by step."""


class _Metric(Struct, gc=False):
    step: Count
    loss: Loss | UnsetType = UNSET
    eval_loss: Loss | UnsetType = UNSET
    eval_losses: dict[Name, Loss] | None = None
    tokens: Count | None = None
    islands: Count | None = None
    seconds: Seconds | None = None
    run: Name | None = None
    expert_skew: Loss = None
    expert_loads: dict[Count, list[Count]] | None = None
    reward: Loss = None
    eval_reward: Loss | UnsetType = UNSET
    answer_tokens: Loss = None
    staleness: Loss = None

    def __post_init__(self) -> None:
        if self.loss is UNSET and self.eval_loss is UNSET and self.eval_reward is UNSET:
            raise ValueError("It is neither a step nor an evaluation.")


class Event(Struct, gc=False):
    kind: str
    message: str = ""
    step: Count | None = None
    blocked_s: Seconds | None = None


@dataclass
class MetricsLine:
    losses: Curves = field(default_factory=dict)
    eval_losses: Curves = field(default_factory=dict)
    islands: dict[int, int] = field(default_factory=dict)
    evaluating_s: dict[int, float] = field(default_factory=dict)
    """By the step after which it was spent."""
    tokens: int | None = None
    expert_skews: dict[int, float] = field(default_factory=dict)
    expert_loads: dict[int, list[int]] = field(default_factory=dict)
    """By block, in the last step that has them."""
    expert_loads_step: int = 0
    rewards: dict[int, float | None] = field(default_factory=dict)
    eval_rewards: dict[int, float | None] = field(default_factory=dict)
    answer_tokens: dict[int, float | None] = field(default_factory=dict)
    staleness: dict[int, float | None] = field(default_factory=dict)


class SampledGroup(Struct, gc=False):
    """A line of `samples.jsonl`."""

    step: Count
    prompt: str
    answers: list[str]
    rewards: list[float]


def read_metrics(path: Path, warnings: list[str]) -> MetricsLine:
    metrics = MetricsLine()
    for line in _read(path, _Metric, warnings):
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
            metrics.answer_tokens[line.step] = line.answer_tokens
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
    return metrics


def read_events(path: Path, warnings: list[str]) -> list[Event]:
    return list(_read(path, Event, warnings))


def read_samples(path: Path, warnings: list[str]) -> list[SampledGroup]:
    """The first and the last few groups that were scored."""
    scored = (group for group in _read(path, SampledGroup, warnings) if len(group.answers) == len(group.rewards) > 0)
    return [*islice(scored, _NUM_GROUPS), *deque(scored, _NUM_GROUPS)]


def read_model(path: Path, warnings: list[str]) -> str:
    """Its name, without the folders that it lies in on this machine."""
    try:
        model = str(load_toml(path).get("model", ""))
    except FileNotFoundError:
        return ""
    except (OSError, ValueError, RecursionError):
        warnings.append(f"{path} cannot be read, so the model is not named.")
        return ""
    return Path(model).name if Path(model).is_absolute() else model


def _read(path: Path, kind: type[T], warnings: list[str]) -> Iterator[T]:
    decoder = msgspec.json.Decoder(kind, strict=False)
    num_damaged = 0
    versions = msgspec.json.Decoder(Versioned)
    try:
        for line in lines_of(path):
            try:
                check_format(path, versions.decode(line).format, LOG_FORMAT)
                yield decoder.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                num_damaged += 1
    except FileNotFoundError:
        return
    except OSError as error:
        warnings.append(f"{path} cannot be read: {error.strerror}.")
    if num_damaged:
        warnings.append(f"{path} has {num_damaged:,} damaged or cut-off lines, which were left out.")
