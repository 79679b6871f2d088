"""The values of `--metric`."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from atoll.core.user_functions import function_name, names_function

BUILT_IN_METRICS = ("exact", "numeric", "chrf")
_REMOTE = "remote:"
"""Starts a joiner's name for a function of the machine that started the run. It never leads to any code."""
_MAX_METRICS = 64


def metric_name(spec: str) -> str:
    """The metric's key in logs and results."""
    return spec.removeprefix(_REMOTE) if is_remote(spec) else function_name(spec)


def is_remote(spec: str) -> bool:
    return spec.startswith(_REMOTE)


def without_code(specs: Sequence[str]) -> tuple[str, ...]:
    """The same metrics for another machine, which knows a user's function only by its name."""
    return tuple(spec if spec in BUILT_IN_METRICS else _REMOTE + metric_name(spec) for spec in specs)


def _as_metrics(value: Any) -> tuple[str, ...]:
    specs = []
    for item in value if isinstance(value, list | tuple) else [value]:
        text = os.fspath(item) if isinstance(item, os.PathLike) else item
        if not isinstance(text, str):
            raise ValueError("give the name of a metric, or a list of them")
        specs += _split(text)
    if not 0 < len(specs) <= _MAX_METRICS:
        raise ValueError(f"give from 1 to {_MAX_METRICS} metrics")
    for spec in specs:
        if not (spec in BUILT_IN_METRICS or is_remote(spec) or names_function(spec)):
            raise ValueError(f"a metric is {', '.join(BUILT_IN_METRICS)} or FILE.py:FUNCTION")
        if spec not in BUILT_IN_METRICS and metric_name(spec) in BUILT_IN_METRICS:
            raise ValueError(f"{metric_name(spec)} is the name of a built-in metric, so rename the function")
    if len(set(map(metric_name, specs))) < len(specs):
        raise ValueError("results are keyed by name, so no two metrics may have the same one")
    return tuple(specs)


def _split(text: str) -> list[str]:
    """At the commas between metrics, and not at those within a file's name."""
    specs = [""]
    for part in text.split(","):
        last = specs[-1]
        if last.lower() in BUILT_IN_METRICS or re.search(r":\w+$", last):
            specs.append(part.strip())
        else:
            specs[-1] = f"{last},{part}" if last else part.strip()
    return [spec.lower() if spec.lower() in BUILT_IN_METRICS else spec for spec in specs]


Metrics = Annotated[tuple[str, ...], BeforeValidator(_as_metrics)]
