"""Estimates how much faster a run on several machines was than its fastest machine would have been alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from atoll.diagnose.entries import IslandJoined, StepEntry
from atoll.diagnose.report.run_summary import ReportedRun


class Speedup(NamedTuple):
    factor: float
    num_machines: int
    fastest: str
    """An island of the fastest machine."""
    measured_s: float
    estimated_alone_s: float


@dataclass
class _MachineWork:
    """A machine's own work. Its islands run side by side, so a step takes as long as the slowest of them."""

    tokens: int = 0
    passes_s: float = 0.0
    updates_s: list[float] = field(default_factory=list)

    def add_step(self, entries: Sequence[StepEntry]) -> None:
        self.tokens += sum(entry.tokens for entry in entries)
        self.passes_s += max(entry.data_s + entry.pass_s for entry in entries)
        self.updates_s.append(max(entry.update_s for entry in entries))

    def seconds_for(self, tokens: int, num_steps: int) -> float:
        return tokens * self.passes_s / self.tokens + num_steps * fmean(self.updates_s)


def estimate_speedup(run: ReportedRun) -> Speedup | None:
    """None unless several machines took steps together.

    Also None in `rl`, whose rollout workers record no steps, in a federated run, whose data no machine has, and in
    a pool, where no machine runs the whole model.
    """
    if run.metrics.rewards or run.is_federated or run.diagnosis.placements:
        return None
    machine_of = _machines(run)
    works: dict[str, _MachineWork] = defaultdict(_MachineWork)
    tokens_by_step: dict[int, int] = {}
    measured_s = 0.0
    num_machines = 0
    for entries in _timed_rounds(run):
        by_machine = defaultdict(list)
        for entry in entries:
            if entry.island in machine_of and entry.tokens and entry.pass_s:
                by_machine[machine_of[entry.island]].append(entry)
        for machine, own in by_machine.items():
            works[machine].add_step(own)
        num_machines = max(num_machines, len(by_machine))
        step = entries[0].step
        # A step that was taken twice costs its time twice, but a machine alone would have taken it once.
        tokens_by_step[step] = _useful_tokens(entries, run.metrics.total_tokens)
        eval_s = run.metrics.evaluating_s.get(step - 1, 0.0)
        measured_s += fmean(entry.seconds - min(eval_s, entry.other_s) for entry in entries)
    if num_machines < 2 or measured_s <= 0:
        return None
    tokens = sum(tokens_by_step.values())
    alone_s, fastest = min((work.seconds_for(tokens, len(tokens_by_step)), name) for name, work in works.items())
    return Speedup(alone_s / measured_s, num_machines, fastest, measured_s, alone_s)


def is_on_one_machine(run: ReportedRun) -> bool:
    return len(set(_machines(run).values())) == 1


def _timed_rounds(run: ReportedRun) -> Iterator[list[StepEntry]]:
    """While kernels are tuned and compiled, a step says nothing about a machine's speed."""
    return (entries for entries in run.diagnosis.rounds if not any(entry.warming_up for entry in entries))


def _useful_tokens(entries: Sequence[StepEntry], total_tokens: Mapping[int, int]) -> int:
    """Under takeover and gradient coding, several islands compute the same samples."""
    step = entries[0].step
    computed = sum(entry.tokens for entry in entries)
    before = 0 if step == 1 else total_tokens.get(step - 1)
    if before is None or step not in total_tokens:
        return computed
    return min(max(total_tokens[step] - before, 0), computed)


def _machines(run: ReportedRun) -> dict[str, str]:
    """For each island, the first island of its machine: one that the same command started, or that shares a core."""
    joins = [entry for entry in run.diagnosis.others if isinstance(entry, IslandJoined)]
    parents: dict[str, str] = {}

    def first_of(island: str) -> str:
        while parents.setdefault(island, island) != island:
            island = parents[island]
        return island

    users: dict[object, str] = {}
    for join in joins:
        for resource in (join.machine, *((join.host, core) for core in join.cores)):
            earlier = users.setdefault(resource, join.island)
            own = first_of(join.island)
            parents[own] = first_of(earlier)
    return {join.island: first_of(join.island) for join in joins}
