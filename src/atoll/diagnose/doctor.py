"""`atoll doctor`: reads the folder of a finished, dead or live run, and names what slowed or broke it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from atoll.core.errors import UserError
from atoll.diagnose import log
from atoll.diagnose.analysis import Analysis, merge_findings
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
from atoll.diagnose.owner import OwnerStatus, owner_status
from atoll.diagnose.stages import Placement, read_placements

RunState = Literal["running", "finished", "stopped", "dead"]
OtherEntry = IslandJoined | BandwidthSample | Incident | Notice | RolloutStall


@dataclass(frozen=True)
class Diagnosis:
    state: RunState
    findings: list[Finding]
    warnings: list[str]
    rounds: list[list[StepEntry]]
    """The islands' entries of each step, in order. A step that was taken again after a restart comes twice."""
    others: list[OtherEntry]
    """The entries that are not steps, in the order of generations and steps."""
    placements: list[Placement] = field(default_factory=list)
    """The stages of a pool, and their changes. Any other run has none."""


def diagnose(run: Path) -> Diagnosis:
    run = run.expanduser()
    if not any((run / name).exists() for name in ("run.json", "metrics.jsonl", log.FOLDER)):
        raise UserError(f"{run} is not a run's folder. Give the one that train was given as --out.")
    contents = log.read(run)
    owner = owner_status(run)
    ends = [entry.how for entry in contents.entries if isinstance(entry, End)]
    state = _run_state(owner, ends)
    entries = [*contents.entries, *filter(None, [owner.incident])]
    warnings = contents.warnings
    # While this machine's first island was down, the others went on recording.
    for folder in sorted((run / "islands").glob("*/")):
        contents = log.read(folder)
        entries += [*contents.entries, *filter(None, [owner_status(folder).incident])]
        warnings += contents.warnings
    if not log.files(run):
        warnings.append(f"{run} has no recording in {log.FOLDER}/, so nothing is known of its steps.")
    elif not (ends or owner.is_live or owner.incident):
        warnings.append("The recording does not say how the run ended, so it may be cut off.")
    rounds, others, recorded = _arrange(entries)
    placements = read_placements(run, warnings)
    findings = _analyze(rounds, others, is_over=state == "finished", is_pool=bool(placements))
    findings = _with_earlier_findings(findings, recorded, min((steps[0].step for steps in rounds), default=0))
    if state == "finished":
        findings = [replace(finding, ongoing=False) for finding in findings]
    return Diagnosis(state, findings, warnings, rounds, others, placements)


def _arrange(entries: list[Entry]) -> tuple[list[list[StepEntry]], list[OtherEntry], list[Finding]]:
    """Sorts entries into steps, findings and others. Each comes once, in the order of generations and steps."""
    steps: dict[tuple[str, int], dict[str, StepEntry]] = defaultdict(dict)
    others = {}
    recorded = {}
    for entry in entries:
        if isinstance(entry, StepEntry):
            steps[entry.epoch, entry.step][entry.island] = entry
        elif isinstance(entry, Finding):
            if entry.kind.startswith("slow") or entry.failure_class is None:
                recorded[entry.kind, entry.island, entry.first_step] = entry
        elif not isinstance(entry, Header | End):
            others[repr(entry)] = entry
    rounds = [list(steps[key].values()) for key in sorted(steps)]
    return rounds, sorted(others.values(), key=lambda entry: (entry.epoch, entry.step)), list(recorded.values())


def _analyze(rounds: list[list[StepEntry]], others: list[OtherEntry], is_over: bool, is_pool: bool) -> list[Finding]:
    analysis = Analysis(is_pool)
    waiting = others[::-1]
    for steps in rounds:
        while waiting and (waiting[-1].epoch, waiting[-1].step) < (steps[0].epoch, steps[0].step):
            analysis.add_entry(waiting.pop())
        analysis.observe(steps)
    while waiting:
        analysis.add_entry(waiting.pop())
    if is_over:
        analysis.end()
    return analysis.findings()


def _run_state(owner: OwnerStatus, ends: Sequence[RunState]) -> RunState:
    if owner.is_live:
        return "running"
    if owner.incident:
        return "dead"
    return ends[-1] if ends else "stopped"


def _with_earlier_findings(findings: list[Finding], recorded: list[Finding], first_step: int) -> list[Finding]:
    """Adds what the live run found in steps that have been deleted since, or that came before this island joined."""
    known = {(finding.kind, finding.island) for finding in findings}
    earlier = [
        replace(finding, ongoing=False)
        for finding in recorded
        if finding.first_step < first_step
        and (finding.last_step < first_step or (finding.kind, finding.island) not in known)
    ]
    return merge_findings(findings + earlier)
