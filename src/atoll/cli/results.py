"""Printing a verb's result, as JSON or in words."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import msgspec

from atoll.core.errors import AtollError
from atoll.core.output import best_effort
from atoll.core.text import printable
from atoll.scoring.stored import format_change, format_metric


def results_in_words(result: dict[str, Any], measure: str) -> list[str]:
    """`measure` is loss or reward. Each step has another batch, so only the held-out figures are compared."""
    lines = []
    if result[measure] is not None:
        lines.append(f"Training {measure} in the last step: {result[measure]:.4f}.")
    before = result[f"first_eval_{measure}"]
    after = result[f"eval_{measure}"]
    if before is not None:
        lines.append(
            f"Held-out {measure}: {before:.4f} before, {'unknown' if after is None else f'{after:.4f}'} after."
        )
    elif after is not None:
        lines.append(f"Held-out {measure} after training: {after:.4f}.")
    return lines


def metrics_in_words(result: dict[str, Any]) -> list[str]:
    lines = []
    for name, after in result["metrics"].items():
        before = result["first_metrics"][name]
        heading = f"{name} on {result['num_prompts']:,} held-out prompts:"
        if before is None or after is None:
            lines.append(f"{heading} {format_metric(after)} after training.")
            continue
        change = format_change(after - before)
        interval = interval_in_words(result["metric_intervals"].get(name))
        figures = f"{format_metric(before)} before, {format_metric(after)} after"
        lines.append(f"{heading} {figures}, a change of {change}{interval}.")
    return lines


def interval_in_words(interval: list[float] | None) -> str:
    if not interval:
        return ""
    low, high = map(format_metric, interval)
    return f" (95% confidence interval {low} to {high})"


def best_checkpoint(result: dict[str, Any], key: str, label: str) -> list[str]:
    """A line that is yet to be formatted with `result`, if an earlier checkpoint evaluated better than the last."""
    if result["best_step"] in (None, result["steps"], result.get("model_step")):
        return []
    metric = next(iter(result.get("metrics", ())), None)
    best = f"{metric} was best" if metric else f"{label} was best, {result[f'best_{key}']:.4f},"
    return [f"{best} at step {{best_step}}. To use that checkpoint: atoll export {{best_checkpoint}} --out FOLDER"]


def upload_in_words(result: dict[str, Any]) -> list[str]:
    return [f"Uploaded it to {result['hub_url']}"] if result["hub_url"] else []


def print_result(
    as_json: bool,
    work: Callable[[], dict[str, Any]],
    in_words: Callable[[dict[str, Any]], str],
    is_saved: bool = False,
) -> None:
    """If the work's result `is_saved` in files, the command succeeds even though nobody reads its summary."""
    # Whatever a library prints must not end up beside the result.
    with redirect_stdout(sys.stderr):
        result = work()
    text = msgspec.json.encode(result).decode() if as_json else printable(in_words(result))
    try:
        print(text, file=best_effort(sys.stdout) if is_saved and not as_json else sys.stdout, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would try the rest again when it exits.
        if not isinstance(error, BrokenPipeError):
            raise AtollError(f"The work is done, but its result cannot be printed: {error.strerror}.") from None
        if not is_saved:
            raise
