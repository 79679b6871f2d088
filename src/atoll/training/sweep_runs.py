"""The runs that `--sweep` stands for."""

import dataclasses
import itertools
import math
import re
from typing import Any

from atoll.config.options import flag, make
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError

SWEPT = ("lr", "weight_decay", "clip", "warmup", "schedule")
MAX_RUNS = 64
_FORM = "Write it as lr=1e-4,3e-4, or for every combination as 'lr=1e-4,3e-4 weight-decay=0,0.1'."


def variants(config: TrainConfig) -> dict[str, TrainConfig]:
    """By name, such as lr=0.001,clip=1. Without a sweep there is one, with no name."""
    if not config.sweep:
        return {"": config}
    # Brackets and quotes come from a TOML table or a Python dict.
    words = re.findall(r"=|[^\s,;=\[\]()'\"]+", config.sweep)
    axes: dict[str, list[str]] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if following == "=":
            if (key := word.lower().lstrip("-").replace("-", "_")) not in SWEPT or key in axes:
                names = ", ".join(flag(key)[2:] for key in SWEPT)
                raise UserError(f"--sweep cannot vary {word[:80]}{' twice' * (key in axes)}. It takes {names}.")
            axes[key] = []
        elif word != "=" and axes:
            axes[key].append(word)
        elif not axes:
            break
    if not 1 < (count := math.prod(map(len, axes.values()))) <= MAX_RUNS:
        raise UserError(f"--sweep must give from 2 to {MAX_RUNS} runs{f', not {count}' * bool(axes)}. {_FORM}")
    found = {}
    common = dataclasses.asdict(config) | {"sweep": None}
    for values in itertools.product(*axes.values()):
        run = make(TrainConfig, common | dict(zip(axes, values, strict=True)))
        found[",".join(f"{key}={_short(getattr(run, key))}" for key in axes)] = run
    if len(found) < count:
        raise UserError(f"--sweep {config.sweep} gives one run twice.")
    return found


def _short(value: Any) -> str:
    return str(value).removesuffix(".0")
