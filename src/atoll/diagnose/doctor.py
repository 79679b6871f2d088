"""`doctor`: read a run's folder, whether the run is finished, dead or live, and name what slowed or broke it."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from atoll.core.errors import UserError
from atoll.diagnose import log
from atoll.diagnose.analysis import Analysis, merged
from atoll.diagnose.entries import (
    BandwidthSample,
    End,
    Entry,
    Finding,
    Header,
    Incident,
    IslandJoined,
    Notice,
    RolloutStall,
    StepEntry,
)
from atoll.diagnose.owner import presence

State = Literal["running", "finished", "stopped", "dead"]
Other = IslandJoined | BandwidthSample | Incident | Notice | RolloutStall


@dataclass(frozen=True)
class Diagnosis:
    state: State
    findings: list[Finding]
    warnings: list[str]
    rounds: list[list[StepEntry]]
    """The islands' accounts of each step, in order. A step that was taken again after a restart comes twice."""
    others: list[Other]


def diagnose(run: Path) -> Diagnosis:
    run = run.expanduser()
    if not any((run / name).exists() for name in ("run.json", "metrics.jsonl", log.FOLDER)):
        raise UserError(f"{run} is not a run's folder. Give the one that train was given as --out.")
    reading = log.read(run)
    own = presence(run)
    ends = [entry.how for entry in reading.entries if isinstance(entry, End)]
    state: State = "running" if own.is_live else "dead" if own.incident else ends[-1] if ends else "stopped"
    entries = [*reading.entries, *filter(None, [own.incident])]
    warnings = reading.warnings
    # While this machine's first island was down, the others went on recording.
    for folder in sorted((run / "islands").glob("*/")):
        reading = log.read(folder)
        entries += [*reading.entries, *filter(None, [presence(folder).incident])]
        warnings += reading.warnings
    if not log.files(run):
        warnings.append(f"{run} has no recording in {log.FOLDER}/, so nothing is known of its steps.")
    elif not (ends or own.is_live or own.incident):
        warnings.append("The recording does not say how the run ended, so it may be cut off.")
    rounds, others, noted = _arrange(entries)
    findings = _analyse(rounds, others, is_over=state == "finished")
    # What the run found in steps that have been deleted since, or that came before this island did.
    known = {(f.kind, f.island) for f in findings}
    first = min((steps[0].step for steps in rounds), default=0)
    earlier = [replace(f, ongoing=False) for f in noted if f.first_step < first]
    findings = merged([*findings, *(f for f in earlier if f.last_step < first or (f.kind, f.island) not in known)])
    if state == "finished":
        findings = [replace(finding, ongoing=False) for finding in findings]
    return Diagnosis(state, findings, warnings, rounds, others)


def _arrange(entries: list[Entry]) -> tuple[list[list[StepEntry]], list[Other], list[Finding]]:
    """Each once, in the order of epochs and steps."""
    steps: dict[tuple[str, int], dict[str, StepEntry]] = defaultdict(dict)
    others = {}
    noted = {}
    for entry in entries:
        if isinstance(entry, StepEntry):
            steps[entry.epoch, entry.step][entry.island] = entry
        elif isinstance(entry, Finding):
            if entry.kind.startswith("slow") or entry.failure_class is None:
                noted[entry.kind, entry.island, entry.first_step] = entry
        elif not isinstance(entry, Header | End):
            others[repr(entry)] = entry
    rounds = [list(steps[key].values()) for key in sorted(steps)]
    return rounds, sorted(others.values(), key=lambda entry: (entry.epoch, entry.step)), list(noted.values())


def _analyse(rounds: list[list[StepEntry]], others: list[Other], is_over: bool) -> list[Finding]:
    analysis = Analysis()
    waiting = others[::-1]
    for steps in rounds:
        while waiting and (waiting[-1].epoch, waiting[-1].step) < (steps[0].epoch, steps[0].step):
            analysis.hear(waiting.pop())
        analysis.observe(steps)
    while waiting:
        analysis.hear(waiting.pop())
    if is_over:
        analysis.end()
    return analysis.findings()
