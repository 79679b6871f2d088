"""What a run tells: `metrics.jsonl`, `events.jsonl`, the terminal and the trackers."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from atoll.core.files import scratch_beside
from atoll.training.folder import RunFolder
from atoll.training.progress import Display
from atoll.training.trackers import Tracker


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a log. A kill may have cut the last one short."""
    if path.exists():
        with path.open("rb") as file:
            for line in file:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue


def _as_line(values: dict[str, Any]) -> str:
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}
    return json.dumps(finite) + "\n"


class Journal:
    """Events may come from any thread, and before the run has a folder."""

    def __init__(self, display: Display) -> None:
        self.display = display
        self._folder: RunFolder | None = None
        self._early: list[str] = []
        self._trackers: Sequence[Tracker] = ()

    def open(self, folder: RunFolder, trackers: Sequence[Tracker]) -> None:
        cut_short = folder.events.exists() and folder.events.read_bytes()[-1:] not in (b"", b"\n")
        self._folder, self._trackers = folder, trackers
        _append(folder.events, "\n" * cut_short + "".join(self._early))

    def close(self) -> None:
        self._folder = None
        self.display.close()
        for tracker in self._trackers:
            tracker.close()

    def event(self, kind: str, message: str, **details: Any) -> None:
        self.display.say(message)
        line = _as_line({"time": time.time(), "kind": kind, "message": message, **details})
        if folder := self._folder:
            _append(folder.events, line)
        else:
            self._early.append(line)

    def metrics(self, values: dict[str, Any]) -> None:
        assert self._folder
        _append(self._folder.metrics, _as_line(values))
        for tracker in self._trackers:
            tracker.log(values)

    def rewind(self, step: int | None) -> None:
        """Forget the steps after `step`, which are about to be taken again. None forgets everything."""
        assert self._folder
        with scratch_beside(path := self._folder.metrics) as scratch:
            with scratch.open("w", encoding="utf-8") as file:
                file.writelines(
                    _as_line(line) for line in read_lines(path) if step is not None and line["step"] <= step
                )
            scratch.replace(path)


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(text)
