"""Progress on standard error: a live bar on a terminal, and plain lines elsewhere."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.text import Text

from atoll.core.text import printable

_PLAIN_EVERY_S = 5.0


class ProgressDisplay:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, soft_wrap=True)
        self._bar: tuple[Progress, TaskID] | None = None
        self._last_line_at = -_PLAIN_EVERY_S

    def say(self, message: str) -> None:
        self._console.print(Text(printable(message)))

    def step(self, step: int, steps: int, figure: str, tokens_per_s: float, goodput: float, left_s: float) -> None:
        figures = (
            f"{figure}  {tokens_per_s:,.0f} tokens/s  goodput {goodput:.0%}  {timedelta(seconds=round(left_s))} left"
        )
        self.show("step", step, steps, figures)

    def show(self, unit: str, done: int, total: int, figures: str) -> None:
        count = f"{unit} {done}/{total}"
        if self._console.is_terminal:
            if not self._bar:
                columns = (TextColumn("{task.description}"), BarColumn(None), TextColumn("{task.fields[figures]}"))
                progress = Progress(*columns, console=self._console, refresh_per_second=2, redirect_stdout=False)
                self._bar = progress, progress.add_task(count, total=total, figures=figures)
                progress.start()
            progress, task = self._bar
            progress.update(task, description=count, completed=done, figures=figures)
        elif done == total or time.monotonic() - self._last_line_at >= _PLAIN_EVERY_S:
            self._last_line_at = time.monotonic()
            self.say(f"{count}  {figures}")

    def close(self) -> None:
        if self._bar:
            progress, _ = self._bar
            progress.stop()
            self._bar = None
