"""Quarantine: a slow island stays out of training and times trial steps, until it has recovered or is needed."""

import time

from atoll.diagnose.entries import StepEntry
from atoll.net.membership.fleet import Fleet
from atoll.net.messages import Phase
from atoll.training.executors.base import ignore
from atoll.training.state import TrainState
from atoll.training.stop import StopSignal
from atoll.training.telemetry.telemetry import Telemetry

TRIAL_EVERY_S = 0.5
_NUM_TRIALS = 3
_IDLE_FACTOR = 2
_ALONE_S = 2.0
_WORKING = (Phase.READY, Phase.TRAINING, Phase.DONE)


class Quarantine:
    def __init__(self, state: TrainState, fleet: Fleet, telemetry: Telemetry, stop: StopSignal) -> None:
        self._state = state
        self._fleet = fleet
        self._telemetry = telemetry
        self._stop = stop
        self._num_healthy_trials = 0
        now = time.monotonic()
        self._next_trial_at = now
        self._others_seen_at = now

    def update(self) -> bool:
        """Whether the island stays in quarantine. Call it between generations: a trial step overwrites gradients."""
        monitor = self._telemetry.monitor
        now = time.monotonic()
        if not monitor.aside:
            self._others_seen_at = now
            self._num_healthy_trials = 0
            return False
        phases = {status.phase for status in self._fleet.statuses.values()}
        if phases.intersection(_WORKING):
            self._others_seen_at = now
        if Phase.FINISHED in phases:
            monitor.come_back("fetches the result")
        elif now - self._others_seen_at > _ALONE_S:
            monitor.come_back("is back, since no other island trains")
        elif now >= self._next_trial_at:
            self._num_healthy_trials = self._num_healthy_trials + 1 if monitor.is_healthy(self._run_trial()) else 0
            self._next_trial_at = time.monotonic() + max(TRIAL_EVERY_S, _IDLE_FACTOR * (time.monotonic() - now))
            if self._num_healthy_trials >= _NUM_TRIALS:
                monitor.come_back("has recovered, and is taken back")
        return monitor.aside is not None

    def _run_trial(self) -> StepEntry:
        learner = self._state.learner
        step_timer = self._telemetry.step_timer
        step = min(self._state.step + 1, self._state.job.steps)
        # As many samples as each of the others has, since the time for a token depends on that.
        num_working = max(sum(status.phase in _WORKING for status in self._fleet.statuses.values()), 1)
        items = learner.source.items(step, num_working)[::num_working]
        step_timer.restart()
        with step_timer.time_forward_backward(sum(learner.source.costs(step, items))):
            learner.compute_gradients(step, items, ignore, self._stop.check)
        entry = StepEntry(self._fleet.member.name, "", step, 1, 0.0, 0.0)
        return step_timer.finish_step(entry, [], 0.0, 0.0, 0.0, 0.0)
