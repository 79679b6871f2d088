"""Progress on standard error: a live bar on a terminal, and plain lines elsewhere."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.text import Text

from atoll.core.text import printable

_PLAIN_EVERY_S = 5.0


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, soft_wrap=True)
        self._bar: tuple[Progress, TaskID] | None = None
        self._shown = -_PLAIN_EVERY_S

    def say(self, message: str) -> None:
        self._console.print(Text(printable(message)))

    def step(self, step: int, steps: int, loss: float, tokens_per_s: float, goodput: float, left_s: float) -> None:
        count = f"step {step}/{steps}"
        figures = (
            f"loss {loss:.4f}  {tokens_per_s:,.0f} tokens/s  goodput {goodput:.0%}  "
            f"{timedelta(seconds=round(left_s))} left"
        )
        if self._console.is_terminal:
            if not self._bar:
                columns = (TextColumn("{task.description}"), BarColumn(None), TextColumn("{task.fields[figures]}"))
                progress = Progress(*columns, console=self._console, refresh_per_second=2, redirect_stdout=False)
                self._bar = progress, progress.add_task(count, total=steps, figures=figures)
                progress.start()
            self._bar[0].update(self._bar[1], description=count, completed=step, figures=figures)
        elif step == steps or time.monotonic() - self._shown >= _PLAIN_EVERY_S:
            self._shown = time.monotonic()
            self.say(f"{count}  {figures}")

    def close(self) -> None:
        if self._bar:
            self._bar[0].stop()
            self._bar = None
