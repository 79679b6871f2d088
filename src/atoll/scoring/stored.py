"""A run's `completions/`: what the model wrote at each evaluation, and the summary of before and after."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from atoll.core.bounded_reads import MAX_LINE_BYTES, bounded_lines
from atoll.core.files import write_text
from atoll.core.formats import Versioned, check_format
from atoll.core.owned_files import require_replaceable

FOLDER = "completions"
FORMAT = 1
_OPENING = re.compile(rb'\{\s*"format":')

T = TypeVar("T")


class Completion(Struct, frozen=True, kw_only=True):
    """A line of `step-N.jsonl`."""

    format: int = FORMAT
    prompt: str
    """The last turn of the prompt."""
    references: list[str]
    completion: str
    """What is scored. The reasoning is no part of it."""
    reasoning: str = ""
    is_cut: bool = False
    scores: dict[str, float | None] = {}
    """Each metric's value for this completion alone."""


class MetricChange(Struct, frozen=True):
    before: float | None
    after: float | None
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `after - before`."""


class SampleCompletions(Struct, frozen=True):
    """Of the prompt that `--sample` gives."""

    prompt: str
    before: str | None
    after: str


class RunSummary(Struct, frozen=True, kw_only=True):
    """The contents of `summary.json`."""

    format: int = FORMAT
    step: int
    """The step whose weights the run has exported."""
    last_step: int
    stopped_early: bool = False
    metrics: dict[str, MetricChange] = {}
    num_prompts: int = 0
    sample: SampleCompletions | None = None
    notes: list[str] = []


def format_metric(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:.4f}" if abs(value) < 1.00005 else f"{value:.2f}"


def format_change(change: float) -> str:
    return format_metric(change) if change < 0 else f"+{format_metric(change)}"


def completions_path(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:08d}.jsonl"


def write_completions(run: Path, step: int, completions: Iterable[Completion]) -> None:
    _write(completions_path(run, step), b"".join(msgspec.json.encode(each) + b"\n" for each in completions))


def read_completions(run: Path, step: int) -> list[Completion]:
    """Empty if the file is missing or damaged."""
    path = completions_path(run, step)
    try:
        with path.open("rb") as file:
            return parse_completions(bounded_lines(file), path)
    except OSError:
        return []


def parse_completions(lines: Iterable[bytes], source: object) -> list[Completion]:
    """Empty if a line is damaged, since the rest would give other figures than the whole."""
    try:
        return [_decode(line, Completion, source) for line in lines if line.strip()]
    except (ValueError, RecursionError):
        return []


def paired_completions(run: Path, step: int) -> list[tuple[Completion | None, Completion]]:
    """The completions of `step`, each after the one from before training, if those were of the same prompts."""
    before = read_completions(run, 0)
    after = read_completions(run, step)
    if _samples(before) != _samples(after):
        return [(None, each) for each in after]
    return list(zip(before, after, strict=True))


def write_summary(run: Path, summary: RunSummary) -> None:
    _write(_summary_path(run), msgspec.json.format(msgspec.json.encode(summary)) + b"\n")


def read_summary(run: Path) -> RunSummary | None:
    """None if the file is missing or damaged."""
    path = _summary_path(run)
    try:
        with path.open("rb") as file:
            return _decode(file.read(MAX_LINE_BYTES), RunSummary, path)
    except (OSError, ValueError, RecursionError):
        return None


def _summary_path(run: Path) -> Path:
    return run / FOLDER / "summary.json"


def _samples(completions: list[Completion]) -> list[Any]:
    return [(each.prompt, each.references) for each in completions]


def _decode(text: bytes, kind: type[T], source: object) -> T:
    check_format(source, msgspec.json.decode(text, type=Versioned).format, FORMAT)
    return msgspec.json.decode(text, type=kind)


def _write(path: Path, content: bytes) -> None:
    require_replaceable(path, _OPENING, "--out")
    write_text(path, content.decode())
