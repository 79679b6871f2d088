"""The pipeline stages of a pooled run: who held which blocks from which step, and which stage was the slowest."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from atoll.diagnose.entries import Count, Name
from atoll.diagnose.log import read_lines

_MOSTLY_WAITING = 0.6
"""If even the slowest stage computes for less than this share of a step, its speed is not what limits the run."""


class LoggedStage(Struct, frozen=True):
    blocks: tuple[Count, Count]
    """The first block, and the one after the last."""
    holders: Annotated[tuple[Name, ...], Meta(min_length=1)]
    offloaded: tuple[Name, ...] = ()
    bytes: Count = 0


class _StagesEvent(Struct):
    step: Count
    stages: Annotated[list[LoggedStage], Meta(min_length=1)]


class _MetricsLine(Struct, gc=False):
    step: Count
    pool_codec: Name | None = None
    stage_busy: dict[Name, Annotated[float, Meta(ge=0)] | None] | None = None


@dataclass
class Placement:
    """The stages from one change to the next."""

    after_step: int
    stages: list[LoggedStage]
    busy_by_step: dict[int, dict[str, float]] = field(default_factory=dict)
    """The share of each step that each holder spent computing."""
    codec_by_step: dict[int, str] = field(default_factory=dict)

    @property
    def holders(self) -> list[str]:
        return [holder for stage in self.stages for holder in stage.holders]

    def busy(self) -> list[float | None]:
        """For each stage, the mean share of its busiest holder. None where no step was measured."""
        shares = defaultdict(list)
        for by_holder in self.busy_by_step.values():
            for holder, share in by_holder.items():
                shares[holder].append(share)
        means = {holder: fmean(values) for holder, values in shares.items()}
        return [max((means[name] for name in stage.holders if name in means), default=None) for stage in self.stages]


class StageRow(NamedTuple):
    """A stage in words."""

    part: str
    holders: str
    num_bytes: int
    busy: float | None
    is_slowest: bool


def read_placements(run: Path, warnings: list[str]) -> list[Placement]:
    """In the order in which they began. The list is empty unless the run was a pool."""
    placements: list[Placement] = []
    num_damaged = 0
    for line in read_lines(run / "events.jsonl", dict[str, Any], warnings=[]):
        if line.get("kind") != "stages":
            continue
        try:
            event = msgspec.convert(line, _StagesEvent, strict=False)
        except msgspec.ValidationError:
            num_damaged += 1
            continue
        if not placements or event.stages != placements[-1].stages or event.step < placements[-1].after_step:
            placements.append(Placement(event.step, event.stages))
    if num_damaged:
        warnings.append(f"{run / 'events.jsonl'} has {num_damaged:,} damaged lines of stages, which were left out.")
    if placements:
        _add_measurements(run / "metrics.jsonl", placements)
    return placements


def slowest_stage(placement: Placement) -> int | None:
    """The stage that computes for the largest share of a step, since the others wait for it."""
    measured = {index: share for index, share in enumerate(placement.busy()) if share is not None}
    return max(measured, key=measured.__getitem__, default=None)


def as_json(placement: Placement) -> dict[str, Any]:
    stages = zip(placement.stages, placement.busy(), strict=True)
    return {
        "after_step": placement.after_step,
        "stages": [msgspec.structs.asdict(stage) | {"busy": busy} for stage, busy in stages],
        "slowest_stage": slowest_stage(placement),
        "codecs": dict(Counter(placement.codec_by_step.values())),
    }


def stage_rows(placement: Placement) -> list[StageRow]:
    slowest = slowest_stage(placement)
    rows = []
    for index, (stage, busy) in enumerate(zip(placement.stages, placement.busy(), strict=True)):
        holders = ", ".join(f"{name} (offloads)" if name in stage.offloaded else name for name in stage.holders)
        rows.append(
            StageRow(part_in_words(*stage.blocks, is_first=index == 0), holders, stage.bytes, busy, index == slowest)
        )
    return rows


def part_in_words(first: int, end: int, is_first: bool) -> str:
    blocks = f"block {first:,}" if end == first + 1 else f"blocks {first:,} to {end - 1:,}"
    if not is_first:
        return blocks
    return f"embedding, head and {blocks}" if end > first else "embedding and head"


def describe_placement(placements: Sequence[Placement], index: int) -> str:
    """When it began, what changed then, and how its activations were sent."""
    placement = placements[index]
    when = f"After step {placement.after_step:,}" if placement.after_step else "At the start"
    sentences = [f"{when}, {_changes(placements[index - 1], placement)}." if index else f"{when}."]
    codecs = Counter(placement.codec_by_step.values())
    if len(codecs) == 1:
        sentences.append(f"Activations were sent as {next(iter(codecs))}.")
    elif codecs:
        shares = (f"{codec} in {num_steps / codecs.total():.0%}" for codec, num_steps in codecs.most_common())
        sentences.append(f"Activations were sent as {', '.join(shares)} of the steps.")
    return " ".join(sentences)


def describe_slowest(placements: Sequence[Placement]) -> str | None:
    """Names the slowest stage of the last placement under which steps were measured."""
    for placement in reversed(placements):
        index = slowest_stage(placement)
        if index is None:
            continue
        if len(placement.stages) == 1:
            return None
        row = stage_rows(placement)[index]
        busy = row.busy or 0.0
        text = (
            f"From step {placement.after_step + 1:,}, the slowest is stage {index} ({row.part}) on {row.holders}, "
            f"which computes for {busy:.0%} of a step."
        )
        if busy < _MOSTLY_WAITING:
            return (
                f"{text} Even it waits much of the time, so the links or the pipeline bubble limit the run. "
                "Try a narrower --pool-codec or a larger --batch."
            )
        if placement.stages[index].offloaded:
            return f"{text} With more memory or another machine, it may not have to offload."
        return f"{text} A machine that joins takes over part of it."
    return None


def _add_measurements(path: Path, placements: list[Placement]) -> None:
    for line in read_lines(path, _MetricsLine, warnings=[]):
        # A run that resumes from a checkpoint takes steps again, under the later placement.
        placement = next((each for each in reversed(placements) if each.after_step < line.step), None)
        if placement is None:
            continue
        shares = {name: min(share, 1.0) for name, share in (line.stage_busy or {}).items() if share is not None}
        if shares:
            placement.busy_by_step[line.step] = shares
        if line.pool_codec:
            placement.codec_by_step[line.step] = line.pool_codec


def _changes(before: Placement, after: Placement) -> str:
    changes = []
    if left := [name for name in before.holders if name not in after.holders]:
        changes.append(f"{', '.join(left)} left")
    if joined := [name for name in after.holders if name not in before.holders]:
        changes.append(f"{', '.join(joined)} joined")
    held = {name: stage.blocks for stage in before.stages for name in stage.holders}
    num_moved = 0
    for stage in after.stages:
        first, end = stage.blocks
        for name in stage.holders:
            held_first, held_end = held.get(name, (0, 0))
            num_kept = max(min(end, held_end) - max(first, held_first), 0)
            num_moved += max(end - first, 0) - num_kept
    changes.append("1 block moved" if num_moved == 1 else f"{num_moved:,} blocks moved")
    return " and ".join(changes)
