"""`--delay-profile`: an earlier run's log as a record of stalls, and the gradient code that suits them best."""

import dataclasses
from collections import Counter, deque
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Annotated

import msgspec

from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.methods.gradient_coding.replay import DelayProfile
from atoll.methods.gradient_coding.tuning import best_code
from atoll.sync.rounds.scheduler import RoundContext
from atoll.training import sync_options
from atoll.training.job import Job
from atoll.training.parts import TrainingParts
from atoll.training.telemetry.logger import read_lines

_FEWEST_STEPS = 10
_MOST_STEPS = 10_000
_REPLAYED_STEPS = 200
_DISTINCT_BATCHES = 16
_REMEDY = "Record one with --sync exact --share equal on the same islands."


class _Step(msgspec.Struct):
    time: float
    island_s: list[Annotated[float, msgspec.Meta(gt=0, le=1e6)]]
    island_tokens: list[Annotated[int, msgspec.Meta(ge=0)]]


def configure(config: TrainConfig, parts: TrainingParts) -> TrainingParts:
    return dataclasses.replace(parts, tune_job=with_best_code) if config.delay_profile else parts


def read_profile(path: Path) -> DelayProfile:
    """From a run's folder or its `metrics.jsonl`. Only steps with its most usual number of islands count."""
    log = path / "metrics.jsonl" if path.is_dir() else path
    if not log.is_file():
        raise UserError(f"--delay-profile {path} is not a run's folder or its metrics.jsonl. {_REMEDY}")
    try:
        lines = deque((line for line in read_lines(log) if "island_s" in line), maxlen=_MOST_STEPS)
        steps = msgspec.convert(list(lines), list[_Step])
    except (OSError, msgspec.ValidationError) as error:
        raise UserError(f"Cannot read --delay-profile {log}: {error}.") from None
    sizes = Counter(len(step.island_s) for step in steps)
    size = max(sizes, key=sizes.__getitem__, default=0)
    # The first step warms up.
    steps = [step for step in steps if len(step.island_s) == len(step.island_tokens) == size][1:]
    tokens = [step.island_tokens for step in steps]
    has_idle_island = not all(map(any, zip(*tokens, strict=True)))
    if len(steps) < _FEWEST_STEPS or size < 2 or has_idle_island:
        raise UserError(f"{log} has fewer than {_FEWEST_STEPS} steps with the times of several islands. {_REMEDY}")
    exchange_s = median(step.time - before.time - max(step.island_s) for before, step in pairwise(steps))
    return DelayProfile.of([step.island_s for step in steps], tokens, max(exchange_s, 0.0))


def with_best_code(job: Job) -> Job:
    """The job, with the code's parameters that were not given."""
    config = job.config
    settings = sync_options.wanted_sync(job.config)
    assert config.delay_profile and settings
    fixed = sync_options.preset_overrides(config)
    options = ["stragglers"] if settings.kind == "coded" else ["stragglers", "burst", "window", "grace"]
    if all(option in fixed for option in options):
        return job
    profile = read_profile(Path(config.delay_profile).expanduser())
    count = config.first_islands
    if len(profile.token_s) != count:
        raise UserError(f"--delay-profile is of {len(profile.token_s)} islands, and this run has {count}. {_REMEDY}")
    batches = [job.rows(step) for step in range(1, min(job.steps, _DISTINCT_BATCHES) + 1)]
    with_lengths = [(rows, job.corpus.lengths[rows].tolist()) for rows in batches]
    context = RoundContext(
        count, range(1, _REPLAYED_STEPS + 1), _REPLAYED_STEPS, lambda step: with_lengths[step % len(with_lengths)]
    )
    best = best_code(settings, fixed, len(job.runs), context, profile)
    fitted = {option: getattr(best, option) for option in options}
    return dataclasses.replace(job, config=dataclasses.replace(config, **fitted))
