"""Runs tests/gpu under pytest, and sums it up in a row for each file or end-to-end test."""

import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness import read_lines

from gpu_check.findings import Kernels, Row
from gpu_check.jobs import kill_group

_TABLE_OF_CASES = "end_to_end"


def run_tests(
    arguments: Sequence[str], folder: Path, logs: Path, kernels: Kernels, *, total_s: float, each_s: float = 120
) -> list[Row]:
    results = logs / "tests.jsonl"
    results.unlink(missing_ok=True)
    log = logs / "tests.log"
    # Only the thread method ends a test that hangs inside the driver. xdist then starts another worker.
    limits = [f"--timeout={each_s}", "--timeout-method=thread", "--max-worker-restart=1000"]
    reporting = ["-p", "gpu_check.report_log", f"--append-results={results}", "--continue-on-collection-errors"]
    with log.open("w") as stream:
        command = [sys.executable, "-m", "pytest", *arguments, *limits, *reporting]
        process = subprocess.Popen(command, cwd=folder, stdout=stream, stderr=stream, start_new_session=True)
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(total_s)
        finally:
            kill_group(process.pid)
            process.wait()

    outcomes: dict[str, str] = {}
    failures = []
    for line in read_lines(results):
        if "collected" in line:
            outcomes = dict.fromkeys(line["collected"], "not run") | outcomes
            continue
        if outcomes.get(line["test"]) != "failed":
            outcomes[line["test"]] = line["outcome"]
        kernels.read(f"{line['output']}\n{line['failure']}")
        if line["failure"]:
            failures.append(f"==== {line['test']}\n{line['failure']}\n")
    (logs / "failures.log").write_text("\n".join(failures))
    if not outcomes:
        last_lines = log.read_text(errors="replace").strip().splitlines()[-2:]
        return [Row("tests", "FAILED", f"pytest ran none. See {log.name}: {' '.join(last_lines)}")]
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for test, outcome in outcomes.items():
        groups[_group_of(test)][test] = outcome
    return [_row(group, groups[group]) for group in sorted(groups)]


def _group_of(test: str) -> str:
    path, _, function = test.partition("[")[0].partition("::")
    name = Path(path).stem.removeprefix("test_")
    if name == _TABLE_OF_CASES and function:
        name = f"{name}: {function.removeprefix('test_')}"
    return name.replace("_", " ")


def _row(group: str, outcomes: dict[str, str]) -> Row:
    counts = Counter(outcomes.values())
    words = {"passed": "passed", "failed": "failed", "skipped": "skipped", "not run": "not reached in time"}
    detail = ", ".join(f"{counts[outcome]} {word}" for outcome, word in words.items() if counts[outcome])
    if counts["failed"]:
        names = [test.rpartition("::")[2] for test, outcome in outcomes.items() if outcome == "failed"]
        return Row(group, "FAILED", f"{detail}. See failures.log: {', '.join(names)}")
    return Row(group, "ok" if counts["passed"] and not counts["not run"] else "not run", detail)
