from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import tyro

from atoll.cli.common import report
from atoll.cli.flags import read_flags
from atoll.core.urls import refuse_url


@dataclass(frozen=True)
class ReportFlags:
    run: tyro.conf.Positional[Path]
    """A run's folder. The run may be finished, dead or going on."""
    out: str | None = None
    """Write the page to this file, and not to report.html in the run's folder."""
    trace: str | None = None
    """Also write the islands' steps to this file, as a JSON trace that Perfetto opens."""
    json: bool = False
    """Print one JSON object on standard output, and nothing else there."""


def main(arguments: list[str]) -> None:
    flags = read_flags(ReportFlags, "report", arguments)
    refuse_url("--out", flags.out)
    refuse_url("--trace", flags.trace)
    out = Path(flags.out) if flags.out else None
    trace = Path(flags.trace) if flags.trace else None

    from atoll.diagnose.report.write import write_report

    def work() -> dict[str, Any]:
        account, page = write_report(flags.run, out, trace)
        return {
            "report": _spelled(page),
            "trace": trace and _spelled(trace.expanduser().resolve()),
            "state": account.diagnosis.state,
            "findings": [msgspec.structs.asdict(finding) for finding in account.diagnosis.findings],
            "warnings": account.warnings,
        }

    report(flags.json, work, _in_words)


def _spelled(path: Path) -> str:
    """JSON cannot hold a name that is not UTF-8."""
    return bytes(path).decode(errors="backslashreplace")


def _in_words(result: dict[str, Any]) -> str:
    lines = [f"Warning: {warning}" for warning in result["warnings"]]
    return "\n".join([*lines, *(f"Wrote {result[key]}." for key in ("report", "trace") if result[key])])
