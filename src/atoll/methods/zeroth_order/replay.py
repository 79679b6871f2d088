"""A zeroth-order run's log holds each step's slopes, so its weights can be made again from any earlier ones."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec

from atoll.checkpoint.base import DamagedCheckpoint, Snapshot
from atoll.methods.zeroth_order.executor import ZerothOrder
from atoll.models.weights import open_weights
from atoll.net.membership.state_machine import own_history
from atoll.training.state import TrainState
from atoll.training.telemetry.logger import Line, read_lines, whole_lines
from atoll.training.telemetry.throughput import Totals

_STEPS_AT_ONCE = 64
_WEIGHTS_PER_S, _POOL_S = 2e9, 0.005
"""Cautious figures for one core."""


class LoggedStep(msgspec.Struct):
    step: int
    lr: float
    slopes: list[float]
    time: float
    tokens: int
    bytes_sent: int


def logged_steps(lines: Iterable[Line], after: int, until: int, num_directions: int) -> list[LoggedStep]:
    """As far as they follow each other without a gap or damage."""
    found: list[LoggedStep] = []
    for line in lines:
        if after < line["step"] <= until and "eval_loss" not in line:
            try:
                logged = msgspec.convert(line, LoggedStep)
            except ValueError:  # Also for a key that is not Unicode.
                break
            is_sound = len(logged.slopes) in (0, num_directions) and math.isfinite(logged.lr + sum(logged.slopes))
            if logged.step != after + len(found) + 1 or not is_sound:
                break
            found.append(logged)
    return found


def is_replayable(island: TrainState) -> bool:
    return isinstance(island.learner, ZerothOrder)


def go_on_from_log(island: TrainState, log: Sequence[Line]) -> None:
    """After a resume: take the steps that the `log` had beyond the checkpoint, so that a kill loses none."""
    if not (steps := logged_steps(log, island.step, island.job.steps, island.job.config.zo_directions)):
        return
    _replay(island, steps)
    totals, last = island.totals, steps[-1]
    seconds = max(last.time - steps[0].time, 0.0)
    island.totals = Totals(
        last.tokens, last.bytes_sent, totals.compute_s + seconds * totals.goodput, totals.seconds + seconds
    )
    island.logger.extend(line for line in log if line["step"] <= last.step)
    island.step, island.history, island.finished_at = last.step, own_history(), None


def without_weights_if_sooner(island: TrainState, snapshot: Snapshot, bytes_per_s: float) -> Snapshot:
    """For a follower, which has the model that the run began with."""
    config, replica = island.job.config, island.learner.replica
    replay_s = island.step * config.zo_directions * (replica.layout.size / _WEIGHTS_PER_S + _POOL_S)
    if not is_replayable(island) or config.lora or replay_s > replica.weights.nbytes / bytes_per_s:
        return snapshot
    if len(logged_steps(read_lines(island.folder.metrics), 0, island.step, config.zo_directions)) < island.step:
        return snapshot
    return replace(snapshot, facts=snapshot.facts | {"replays": True}, tensors={**snapshot.tensors, "weights": {}})


def restore(island: TrainState, snapshot: Snapshot) -> bool:
    """As `TrainState.restore`. It says whether the weights had to be made again."""
    if not (snapshot.facts.get("replays") and is_replayable(island)):
        island.restore(snapshot)
        return False
    job, log = island.job, snapshot.tensors.get("log", {}).get("metrics")
    lines = whole_lines(() if log is None else log.numpy().tobytes().splitlines())
    if len(steps := logged_steps(lines, 0, snapshot.step, job.config.zo_directions)) < snapshot.step:
        raise DamagedCheckpoint(
            f"The state of step {snapshot.step} has neither weights nor the slopes of all its steps."
        )
    with open_weights(job.inputs.folder, island.folder.path, job.config.seed, job.config.trust_remote_code) as first:
        island.restore(replace(snapshot, tensors={**snapshot.tensors, "weights": first}))
    _replay(island, steps)
    return True


def _replay(island: TrainState, steps: Sequence[LoggedStep]) -> None:
    assert isinstance(island.learner, ZerothOrder)
    for start in range(0, len(steps), _STEPS_AT_ONCE):
        island.learner.repeat([(each.step, each.lr, each.slopes) for each in steps[start : start + _STEPS_AT_ONCE]])
    if steps:
        message = f"Replayed steps {steps[0].step} to {steps[-1].step} from their slopes."
        island.logger.event("replayed", message, step=steps[-1].step)
