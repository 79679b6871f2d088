"""`atoll report`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import msgspec
import tyro

from atoll.cli.flags import read_flags
from atoll.cli.results import print_result
from atoll.config.sections import OutputOptions
from atoll.core.urls import refuse_url


@dataclass(frozen=True)
class _ReportOptions:
    run: tyro.conf.Positional[Path]
    """Folder of a run, which may be finished, dead or still training."""
    _: KW_ONLY
    out: str | None = None
    """HTML file to write. By default, report.html in the run's folder."""
    trace: str | None = None
    """JSON file that also gets the islands' steps, as a trace that Perfetto opens."""


@dataclass(frozen=True)
class ReportFlags(OutputOptions, _ReportOptions):
    pass


def main(arguments: list[str]) -> None:
    flags = read_flags(ReportFlags, "report", arguments)
    refuse_url("--out", flags.out)
    refuse_url("--trace", flags.trace)
    out = Path(flags.out) if flags.out else None
    trace = Path(flags.trace) if flags.trace else None

    from atoll.diagnose.report.speedup import estimate_speedup
    from atoll.diagnose.report.write import write_report

    def work() -> dict[str, Any]:
        account, page = write_report(flags.run, out, trace)
        speedup = estimate_speedup(account)
        return {
            "report": _spelled(page),
            "trace": trace and _spelled(trace.expanduser().resolve()),
            "state": account.diagnosis.state,
            "findings": [msgspec.structs.asdict(finding) for finding in account.diagnosis.findings],
            "warnings": account.warnings,
            "speedup": speedup and speedup._asdict(),
        }

    print_result(flags.json, work, _in_words)


def _spelled(path: Path) -> str:
    """JSON cannot hold a name that is not UTF-8."""
    return bytes(path).decode(errors="backslashreplace")


def _in_words(result: dict[str, Any]) -> str:
    lines = [f"Warning: {warning}" for warning in result["warnings"]]
    if result["speedup"]:
        sentence = "The {num_machines} machines were an estimated {factor:.2f} times as fast as the fastest one alone."
        lines.append(sentence.format(**result["speedup"]))
    return "\n".join([*lines, *(f"Wrote {result[key]}." for key in ("report", "trace") if result[key])])
