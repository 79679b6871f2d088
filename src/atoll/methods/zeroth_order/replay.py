"""A zeroth-order run's log holds each step's slopes, so its weights can be rebuilt from any earlier ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import msgspec

from atoll.checkpoint.base import DamagedCheckpoint, Snapshot
from atoll.methods.zeroth_order.executor import ZerothOrderParams
from atoll.models.loading.weights import open_weights
from atoll.net.membership.state_machine import own_history
from atoll.training.elastic.replay import Replay
from atoll.training.telemetry.logger import LogLine, parse_lines, read_lines
from atoll.training.telemetry.throughput import Totals

_STEPS_AT_ONCE = 64
# Cautious estimates of what replaying one direction costs on one core.
_WEIGHTS_PER_S = 2e9
_OVERHEAD_S = 0.005


class LoggedStep(msgspec.Struct):
    step: int
    lr: float
    slopes: list[float]
    time: float
    tokens: int
    bytes_sent: int


def logged_steps(lines: Iterable[LogLine], after: int, until: int, num_directions: int) -> list[LoggedStep]:
    """The logged steps in (`after`, `until`], up to the first gap or damaged line."""
    found: list[LoggedStep] = []
    for line in lines:
        if after < line["step"] <= until and "eval_loss" not in line:
            try:
                logged = msgspec.convert(line, LoggedStep)
            except ValueError:  # Also for a key that is not Unicode.
                break
            is_valid = len(logged.slopes) in (0, num_directions) and math.isfinite(logged.lr + sum(logged.slopes))
            if logged.step != after + len(found) + 1 or not is_valid:
                break
            found.append(logged)
    return found


class SlopeReplay(Replay):
    def resume(self, restore_checkpoint: Callable[[], None]) -> None:
        """Also take the steps that the log had beyond the checkpoint, so that a kill loses none."""
        state = self._state
        log = list(read_lines(state.folder.metrics))
        restore_checkpoint()
        steps = logged_steps(log, state.step, state.job.steps, state.job.config.zo_directions)
        if not steps:
            return
        self._replay(steps)
        totals = state.totals
        last = steps[-1]
        seconds = max(last.time - steps[0].time, 0.0)
        compute_s = totals.compute_s + seconds * totals.goodput
        state.totals = Totals(last.tokens, last.bytes_sent, compute_s, totals.seconds + seconds)
        state.logger.extend(line for line in log if line["step"] <= last.step)
        state.step = last.step
        state.history = own_history()
        state.finished_at = None

    def for_follower(self, snapshot: Snapshot, bytes_per_s: float) -> Snapshot:
        """Without the weights, if the joining island can rebuild them sooner from the base model."""
        state = self._state
        config = state.job.config
        replica = state.learner.replica
        replay_s = state.step * config.zo_directions * (replica.layout.size / _WEIGHTS_PER_S + _OVERHEAD_S)
        if config.lora or replay_s > replica.weights.nbytes / bytes_per_s:
            return snapshot
        if len(logged_steps(read_lines(state.folder.metrics), 0, state.step, config.zo_directions)) < state.step:
            return snapshot
        return replace(
            snapshot, metadata=snapshot.metadata | {"replays": True}, tensors={**snapshot.tensors, "weights": {}}
        )

    def restore(self, snapshot: Snapshot) -> bool:
        if not snapshot.metadata.get("replays"):
            return super().restore(snapshot)
        state = self._state
        config = state.job.config
        log = snapshot.tensors.get("log", {}).get("metrics")
        lines = parse_lines(() if log is None else log.numpy().tobytes().splitlines())
        steps = logged_steps(lines, 0, snapshot.step, config.zo_directions)
        if len(steps) < snapshot.step:
            raise DamagedCheckpoint(
                f"The state of step {snapshot.step} has neither weights nor the slopes of all its steps."
            )
        with open_weights(state.job.inputs.folder, state.folder.path, config.seed, config.trust_remote_code) as first:
            state.restore(replace(snapshot, tensors={**snapshot.tensors, "weights": first}))
        self._replay(steps)
        return True

    def _replay(self, steps: Sequence[LoggedStep]) -> None:
        params = self._state.learner.optimizer.params
        assert isinstance(params, ZerothOrderParams)
        for start in range(0, len(steps), _STEPS_AT_ONCE):
            params.apply_slopes(
                [(logged.step, logged.lr, logged.slopes) for logged in steps[start : start + _STEPS_AT_ONCE]]
            )
        if steps:
            message = f"Replayed steps {steps[0].step} to {steps[-1].step} from their slopes."
            self._state.logger.event("replayed", message, step=steps[-1].step)
