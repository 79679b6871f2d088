import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tyro

from atoll.cli.common import report
from atoll.cli.flags import read_flags


@dataclass(frozen=True)
class DoctorFlags:
    run: tyro.conf.Positional[Path]
    """A run's folder. The run may be finished, dead or going on."""
    json: bool = False
    """Print one JSON object on standard output, and nothing else there."""


def main(arguments: list[str]) -> None:
    flags = read_flags(DoctorFlags, "doctor", arguments)

    from atoll.diagnose.analysis import headline
    from atoll.diagnose.doctor import diagnose

    diagnosis = diagnose(flags.run)
    steps = [steps[0].step for steps in diagnosis.rounds]
    result = {
        "state": diagnosis.state,
        "steps": [min(steps), max(steps)] if steps else None,
        "islands": sorted({step.island for steps in diagnosis.rounds for step in steps}),
        "findings": [msgspec.structs.asdict(finding) for finding in diagnosis.findings],
        "warnings": diagnosis.warnings,
    }
    report(flags.json, lambda: result, lambda _: _in_words(result, list(map(headline, diagnosis.findings))))


def _in_words(result: dict[str, Any], headlines: list[str]) -> str:
    count = len(result["islands"])
    state = result["state"]
    lines = [f"Warning: {warning}" for warning in result["warnings"]]
    seen = "No step is recorded."
    if result["steps"]:
        seen = (
            "Steps {:,} to {:,} are recorded, ".format(*result["steps"]) + f"of {count:,} island{'s' * (count != 1)}."
        )
    lines.append(f"The run is {state}. {seen}{'' if headlines else ' No finding.'}")
    for title, finding in zip(headlines, result["findings"], strict=True):
        details = [f"cost {finding['cost_s']:,.1f} s", finding["failure_class"], "not over" * finding["ongoing"]]
        lines.append(f"\n{title} ({', '.join(filter(None, details))})")
        lines += [
            textwrap.fill(finding[key], 100, initial_indent="  ", subsequent_indent="  ")
            for key in ("evidence", "advice")
        ]
    return "\n".join(lines)
