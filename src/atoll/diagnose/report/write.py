"""Writing the page and the trace. After a crash, each file is the old one or the new."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from atoll.core.errors import UserError, describe_failure
from atoll.core.files import flush, scratch_beside
from atoll.core.owned_files import require_replaceable
from atoll.diagnose.report import page, trace
from atoll.diagnose.report.run_summary import RunSummary, read_account

PAGE = "report.html"
_PAGE_OPENING = re.compile(rb"<!DOCTYPE html>\n<html [^>]*><head>(<meta [^>]*>)*<title>[^<]*: atoll report</title>")
_TRACE_OPENING = re.compile(rb'\{"displayTimeUnit":"ms","traceEvents":\[\n[^\n]*"args":\{"name":"Findings"\}\}')
_READ = ("run.json", "fleet.json", "config.toml", "metrics.jsonl", "events.jsonl", "samples.jsonl")


def write_report(run: Path, out: Path | None = None, trace_out: Path | None = None) -> tuple[RunSummary, Path]:
    """Returns what was read, and where the page is."""
    try:
        account = read_account(run)
    except OSError as error:
        raise UserError(f"Cannot read {run}: {error.strerror}. Give a run's folder that you may read.") from None
    run = run.expanduser()
    target = _checked(run, out, "--out") if out else run / PAGE
    if trace_out and (trace_out := _checked(run, trace_out, "--trace")) == target.resolve():
        raise UserError(f"The page and the trace would both be {trace_out}. Give --trace another file.")
    require_replaceable(target, _PAGE_OPENING, "--out")
    if trace_out:
        require_replaceable(trace_out, _TRACE_OPENING, "--trace")
    _write(target, [page.render(account).encode()], "--out")
    if trace_out:
        _write(trace_out, trace.encode(account.diagnosis), "--trace")
    return account, target


def leave_page(run: Path, tell: Callable[[str, str], None]) -> None:
    """At the end of a run, whose result or error must not be lost to a failure here. `tell` takes an event."""
    try:
        require_replaceable(run / PAGE, _PAGE_OPENING, "atoll report --out")
        _write(run / PAGE, [page.render(read_account(run)).encode()], "atoll report --out")
        event = "reported", f"Wrote {run / PAGE}."
    except Exception as error:
        event = "warning", f"The report was not written. {describe_failure(error)}."
    with suppress(OSError):
        tell(*event)


def _checked(run: Path, given: Path, flag: str) -> Path:
    """A rename would replace a link or a device, and not write to it."""
    try:
        path = given.expanduser().resolve()
        is_no_file = given.expanduser().exists() and not path.is_file()
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot write {flag} {given}: {error}. Give another file.") from None
    if is_no_file:
        raise UserError(f"{flag} {given} is a folder or a device. Give the name of a file.")
    if path.parent == run.resolve() and path.name in _READ:
        raise UserError(f"{flag} {given} would overwrite a file of the run. Give another name.")
    return path


def _write(path: Path, pieces: Iterable[bytes], flag: str) -> None:
    try:
        with scratch_beside(path) as scratch:
            with scratch.open("wb") as file:
                file.writelines(pieces)
            flush(scratch)
            scratch.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give {flag} a file in another folder.") from None
