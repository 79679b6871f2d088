"""Writes a run's metrics and events to `metrics.jsonl`, `events.jsonl`, the terminal and the trackers."""

import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from atoll.core.bounded_reads import bounded_lines
from atoll.core.files import retry_while_in_use, scratch_beside
from atoll.core.formats import LOG_FORMAT, check_format
from atoll.core.progress import ProgressDisplay
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.telemetry.trackers import Tracker

LogLine = dict[str, Any]


def read_lines(path: Path) -> Iterator[LogLine]:
    if path.exists():
        with path.open("rb") as file:
            yield from parse_lines(bounded_lines(file), path)


def parse_lines(texts: Iterable[bytes], source: object = "Another island's log") -> Iterator[LogLine]:
    """Parses the lines that have a step, and drops their `format`. A kill may have cut the last one short."""
    for text in texts:
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            continue
        if isinstance(line, dict):
            check_format(source, line.pop("format", None), LOG_FORMAT)
            if isinstance(line.get("step"), int):
                yield line


def _mark(line: LogLine) -> int:
    """The line's place in the log, in which a step's evaluation follows the step."""
    is_evaluation = "eval_loss" in line or "eval_reward" in line
    return 2 * line["step"] + (1 if is_evaluation else 0)


def encode_line(values: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in values.items()
    }
    return json.dumps(finite | {"format": LOG_FORMAT}) + "\n"


class RunLogger:
    """Events may come from any thread, and before the run has a folder."""

    def __init__(self, display: ProgressDisplay) -> None:
        self.display = display
        self.on_metrics: Callable[[LogLine], object] = lambda _: None
        self._folder: RunDirectory | None = None
        self._early: list[str] = []
        self._trackers: Sequence[Tracker] = ()
        self._recent: deque[LogLine] = deque(maxlen=4096)

    def open(self, folder: RunDirectory, trackers: Sequence[Tracker]) -> None:
        for log in (folder.metrics, folder.events, folder.samples):
            deque(read_lines(log), maxlen=0)  # A newer format is refused before any log is changed.
        cut_short = folder.events.exists() and folder.events.read_bytes()[-1:] not in (b"", b"\n")
        self._folder = folder
        self._trackers = trackers
        early = "".join(self._early)
        _append(folder.events, f"\n{early}" if cut_short else early)

    def close(self) -> None:
        self._folder = None
        self.display.close()
        for tracker in self._trackers:
            tracker.close()

    def event(self, kind: str, message: str, **details: Any) -> None:
        self.display.say(message)
        line = encode_line({"time": time.time(), "kind": kind, "message": message, **details})
        if folder := self._folder:
            _append(folder.events, line)
        else:
            self._early.append(line)

    def metrics(self, values: LogLine) -> None:
        assert self._folder
        _append(self._folder.metrics, encode_line(values))
        self._recent.append(values)
        for tracker in self._trackers:
            tracker.log(values)
        self.on_metrics(values)

    @property
    def mark(self) -> int:
        """How far the metrics go. It rises with every line."""
        return _mark(self._recent[-1]) if self._recent else 0

    def has_evaluated(self, step: int) -> bool:
        return self.mark > 2 * step

    def since(self, mark: int) -> list[LogLine]:
        """The recent lines after `mark`, oldest first."""
        return list(takewhile(lambda line: _mark(line) > mark, reversed(self._recent)))[::-1]

    def extend(self, lines: Iterable[LogLine]) -> None:
        """Logs those of another island's lines that are new here."""
        for line in lines:
            if _mark(line) > self.mark:
                self.metrics(line)

    def rewind(self, step: int | None, log: bytes | None = None) -> None:
        """Forgets the steps after `step`, or with None all steps. Another island's `log` replaces this one's."""
        assert self._folder
        self._recent.clear()
        logged_step = -1
        path = self._folder.metrics
        lines = read_lines(path) if log is None else parse_lines(log.splitlines())
        with scratch_beside(path) as scratch:
            with scratch.open("w", encoding="utf-8", newline="\n") as file:
                for line in lines:
                    logged_step = line["step"]
                    if step is not None and line["step"] <= step:
                        file.write(encode_line(line))
                        self._recent.append(line)
            retry_while_in_use(scratch.replace, path)
        for tracker in self._trackers:
            tracker.rewind(0 if step is None else step + 1, logged_step)


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.write(text)
