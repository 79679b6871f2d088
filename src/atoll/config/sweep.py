"""The runs that `--sweep` stands for."""

import dataclasses
import itertools
import math
import re
from typing import Any

from atoll.config.options import flag, make
from atoll.config.sections import OPTIMIZER_DEFAULTS
from atoll.config.train import TrainConfig, check_new_run
from atoll.core.errors import UserError

SWEPT = ("lr", "weight_decay", "clip", "warmup", "schedule", "min_lr", *OPTIMIZER_DEFAULTS)
MAX_RUNS = 64
_HOW_TO_WRITE = "Write it as lr=1e-4,3e-4, or for every combination as 'lr=1e-4,3e-4 weight-decay=0,0.1'."


def variants(config: TrainConfig) -> dict[str, TrainConfig]:
    """Each run's config by its name, such as lr=0.001,clip=1. Without a sweep there is one run, with an empty name."""
    if not config.sweep:
        return {"": config}
    grid = _parse_grid(config.sweep)
    count = math.prod(map(len, grid.values()))
    if not 1 < count <= MAX_RUNS:
        instead = f", not {count}" if grid else ""
        raise UserError(f"--sweep must give from 2 to {MAX_RUNS} runs{instead}. {_HOW_TO_WRITE}")
    runs = {}
    common = dataclasses.asdict(config) | {"sweep": None}
    for values in itertools.product(*grid.values()):
        run = make(TrainConfig, common | dict(zip(grid, values, strict=True)))
        name = ",".join(f"{option}={_short(getattr(run, option))}" for option in grid)
        runs[name] = run
    if len(runs) < count:
        raise UserError(f"--sweep {config.sweep} gives one run twice.")
    return runs


def checked_variants(config: TrainConfig) -> dict[str, TrainConfig]:
    """As `variants`, for the island that starts the runs. Their features must combine, also with the sweep."""
    runs = variants(config)
    for run in runs.values():
        check_new_run(dataclasses.replace(run, sweep=config.sweep))
    return runs


def _parse_grid(sweep: str) -> dict[str, list[str]]:
    """The values of each swept option."""
    # Brackets and quotes come from a TOML table or a Python dict.
    words = re.findall(r"=|[^\s,;=\[\]()'\"]+", sweep)
    grid: dict[str, list[str]] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if following == "=":
            option = word.lower().lstrip("-").replace("-", "_")
            if option not in SWEPT or option in grid:
                twice = " twice" if option in grid else ""
                names = ", ".join(flag(name).removeprefix("--") for name in SWEPT)
                raise UserError(f"--sweep cannot vary {word[:80]}{twice}. It takes {names}.")
            grid[option] = []
        elif not grid:
            break
        elif word != "=":
            grid[option].append(word)
    return grid


def _short(value: Any) -> str:
    return str(value).removesuffix(".0")
