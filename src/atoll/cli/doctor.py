"""`atoll doctor`."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import tyro

from atoll.cli.flags import read_flags
from atoll.cli.results import print_result
from atoll.config.sections import OutputOptions

if TYPE_CHECKING:
    from atoll.diagnose.stages import Placement

_MAX_PLACEMENTS = 4


@dataclass(frozen=True)
class _DoctorOptions:
    run: tyro.conf.Positional[Path]
    """Folder of a run, which may be finished, dead or still training."""


@dataclass(frozen=True)
class DoctorFlags(OutputOptions, _DoctorOptions):
    pass


def main(arguments: list[str]) -> None:
    flags = read_flags(DoctorFlags, "doctor", arguments)

    from atoll.diagnose.analysis import headline
    from atoll.diagnose.doctor import diagnose
    from atoll.diagnose.stages import as_json

    diagnosis = diagnose(flags.run)
    steps = [steps[0].step for steps in diagnosis.rounds]
    result = {
        "state": diagnosis.state,
        "steps": [min(steps), max(steps)] if steps else None,
        "islands": sorted({step.island for steps in diagnosis.rounds for step in steps}),
        "findings": [msgspec.structs.asdict(finding) for finding in diagnosis.findings],
        "placements": [as_json(placement) for placement in diagnosis.placements],
        "warnings": diagnosis.warnings,
    }
    headlines = list(map(headline, diagnosis.findings))
    print_result(
        flags.json, lambda: result, lambda _: _in_words(result, headlines) + _stages_in_words(diagnosis.placements)
    )


def _in_words(result: dict[str, Any], headlines: list[str]) -> str:
    lines = [f"Warning: {warning}" for warning in result["warnings"]]
    verdict = "" if headlines else " No finding."
    lines.append(f"The run is {result['state']}. {_recorded_steps(result)}{verdict}")
    for title, finding in zip(headlines, result["findings"], strict=True):
        details = [f"cost {finding['cost_s']:,.1f} s"]
        if finding["failure_class"]:
            details.append(finding["failure_class"])
        if finding["ongoing"]:
            details.append("not over")
        lines.append(f"\n{title} ({', '.join(details)})")
        for key in ("evidence", "advice"):
            lines.append(textwrap.fill(finding[key], 100, initial_indent="  ", subsequent_indent="  "))
    return "\n".join(lines)


def _stages_in_words(placements: list["Placement"]) -> str:
    from atoll.diagnose.report.units import size
    from atoll.diagnose.stages import describe_placement, describe_slowest, stage_rows

    if not placements:
        return ""
    lines = ["\n\nThe run is a pool, with these stages."]
    if len(placements) > _MAX_PLACEMENTS:
        lines.append(f"These are the last {_MAX_PLACEMENTS} of {len(placements):,} placements. --json has all.")
    for index in range(len(placements))[-_MAX_PLACEMENTS:]:
        lines += ["", textwrap.fill(describe_placement(placements, index), 100)]
        for number, row in enumerate(stage_rows(placements[index])):
            busy = "" if row.busy is None else f", busy {row.busy:.0%}"
            lines.append(f"  stage {number} on {row.holders}: {row.part}, {size(row.num_bytes)}{busy}")
    if slowest := describe_slowest(placements):
        lines += ["", textwrap.fill(slowest, 100, break_on_hyphens=False)]
    return "\n".join(lines)


def _recorded_steps(result: dict[str, Any]) -> str:
    if not result["steps"]:
        return "No step is recorded."
    first, last = result["steps"]
    count = len(result["islands"])
    return f"Steps {first:,} to {last:,} are recorded, of {count:,} {'island' if count == 1 else 'islands'}."
