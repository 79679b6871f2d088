"""Splits a sweep's log and checkpoint into those of its runs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import mean

from atoll.checkpoint.base import Snapshot
from atoll.training.telemetry.logger import LogLine

_LAST_SHARE = 0.1


def lines_of_run(name: str, names: Sequence[str], lines: Iterable[LogLine]) -> list[LogLine]:
    """One run's lines, with the steps and tokens counted as that run alone would have counted them."""
    own = []
    tokens = 0
    sweep_tokens = 0
    for line in lines:
        step = -(-line["step"] // len(names))
        if "eval_losses" in line:
            of_metrics = line.get("metrics_by_run", {}).get(name, {})
            of_objective = line.get("objective_metrics_by_run", {}).get(name, {})
            own.append({"step": step, "eval_loss": line["eval_losses"].get(name), **of_objective, **of_metrics})
        elif "tokens" in line:
            if line.get("run") == name:
                tokens += line["tokens"] - sweep_tokens
                own.append(line | {"step": step, "tokens": tokens})
            sweep_tokens = line["tokens"]
    return own


def final_loss(lines: Sequence[LogLine]) -> float:
    """The last held-out loss after training, or else the mean of the last tenth of the steps. Infinite if unknown."""
    losses = [line["loss"] for line in lines if "loss" in line]
    held_out = [line["eval_loss"] for line in lines if "eval_loss" in line and line["step"]]
    last = held_out[-1:] or losses[-math.ceil(_LAST_SHARE * len(losses)) :]
    return mean(last) if last and None not in last else math.inf


def best_run(names: Sequence[str], lines: Sequence[LogLine]) -> str:
    return min(names, key=lambda name: final_score(lines_of_run(name, names, lines)))


def final_score(lines: Sequence[LogLine]) -> tuple[float, float]:
    """Lower is better. The first `--metric` of the last evaluation decides, and then the loss."""
    last = next((line for line in reversed(lines) if "eval_loss" in line), {})
    value = next(iter(last.get("eval_metrics", {}).values()), None)
    return math.inf if value is None else -value, final_loss(lines)


def snapshot_of_run(index: int, snapshot: Snapshot) -> Snapshot:
    """The snapshot with the weights of run number `index` alone."""
    prefix = f"{index}/weights/"
    weights = dict(snapshot.tensors["weights"])
    for name, tensor in snapshot.tensors.get("sweep", {}).items():
        if name.startswith(prefix):
            weights[name.removeprefix(prefix)] = tensor
    return replace(snapshot, tensors={"weights": weights})
