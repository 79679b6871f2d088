"""Writes the report's page and trace. After a crash, each file is the old one or the new one."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from atoll.core.errors import UserError, describe_failure
from atoll.core.files import flush, retry_while_in_use, scratch_beside
from atoll.core.owned_files import require_replaceable
from atoll.diagnose.report import page, trace
from atoll.diagnose.report.run_summary import ReportedRun, read_run_summary

PAGE = "report.html"
_PAGE_OPENING = re.compile(rb"<!DOCTYPE html>\n<html [^>]*><head>(<meta [^>]*>)*<title>[^<]*: atoll report</title>")
_TRACE_OPENING = re.compile(rb'\{"displayTimeUnit":"ms","traceEvents":\[\n[^\n]*"args":\{"name":"Findings"\}\}')
_RUN_FILES = ("run.json", "fleet.json", "config.toml", "metrics.jsonl", "events.jsonl", "samples.jsonl")


def write_report(run: Path, out: Path | None = None, trace_out: Path | None = None) -> tuple[ReportedRun, Path]:
    """Returns what was read, and where the page is."""
    try:
        summary = read_run_summary(run)
    except OSError as error:
        raise UserError(f"Cannot read {run}: {error.strerror}. Give a run's folder that you may read.") from None
    run = run.expanduser()
    target = _resolve_output(run, out, "--out") if out else run / PAGE
    if trace_out:
        trace_out = _resolve_output(run, trace_out, "--trace")
        if trace_out == target.resolve():
            raise UserError(f"The page and the trace would both be {trace_out}. Give --trace another file.")
    require_replaceable(target, _PAGE_OPENING, "--out")
    if trace_out:
        require_replaceable(trace_out, _TRACE_OPENING, "--trace")
    _write_atomically(target, [page.render(summary).encode()], "--out")
    if trace_out:
        _write_atomically(trace_out, trace.encode(summary.diagnosis), "--trace")
    return summary, target


def write_final_page(run: Path, log_event: Callable[[str, str], None]) -> None:
    """Writes the page at the end of a run. A failure only warns, so that the run's own result or error is not lost."""
    try:
        require_replaceable(run / PAGE, _PAGE_OPENING, "atoll report --out")
        _write_atomically(run / PAGE, [page.render(read_run_summary(run)).encode()], "atoll report --out")
        kind = "reported"
        message = f"Wrote {run / PAGE}."
    except Exception as error:
        kind = "warning"
        message = f"The report was not written. {describe_failure(error)}."
    with suppress(OSError):
        log_event(kind, message)


def _resolve_output(run: Path, given: Path, flag: str) -> Path:
    """Follows links and refuses devices, since a rename would replace them and not write to them."""
    try:
        path = given.expanduser().resolve()
        is_special = given.expanduser().exists() and not path.is_file()
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot write {flag} {given}: {error}. Give another file.") from None
    if is_special:
        raise UserError(f"{flag} {given} is a folder or a device. Give the name of a file.")
    if path.parent == run.resolve() and path.name in _RUN_FILES:
        raise UserError(f"{flag} {given} would overwrite a file of the run. Give another name.")
    return path


def _write_atomically(path: Path, chunks: Iterable[bytes], flag: str) -> None:
    try:
        with scratch_beside(path) as scratch:
            with scratch.open("wb") as file:
                file.writelines(chunks)
            flush(scratch)
            retry_while_in_use(scratch.replace, path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give {flag} a file in another folder.") from None
