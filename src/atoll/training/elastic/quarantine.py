"""An island that has stepped aside tests itself now and then, until it is well again or is needed."""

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
_IDLE_TIMES = 2
_ALONE_S = 2.0
_WORKING = (Phase.READY, Phase.TRAINING, Phase.DONE)


class Quarantine:
    def __init__(self, state: TrainState, fleet: Fleet, telemetry: Telemetry, stop: StopSignal) -> None:
        self._state = state
        self._fleet = fleet
        self._telemetry = telemetry
        self._stop = stop
        self._num_well = 0
        self._trial_at = self._others_at = time.monotonic()

    def goes_on(self) -> bool:
        """Call it between epochs. It may run passes, so gradients change."""
        watch = self._telemetry.monitor
        now = time.monotonic()
        if not watch.aside:
            self._others_at = now
            self._num_well = 0
            return False
        phases = {status.phase for status in self._fleet.statuses.values()}
        if phases.intersection(_WORKING):
            self._others_at = now
        if Phase.FINISHED in phases:
            watch.come_back("fetches the result")
        elif now - self._others_at > _ALONE_S:
            watch.come_back("is back, since no other island trains")
        elif now >= self._trial_at:
            self._num_well = self._num_well + 1 if watch.is_well(self._try()) else 0
            self._trial_at = time.monotonic() + max(TRIAL_EVERY_S, _IDLE_TIMES * (time.monotonic() - now))
            if self._num_well >= _NUM_TRIALS:
                watch.come_back("has recovered, and is taken back")
        return watch.aside is not None

    def _try(self) -> StepEntry:
        learner = self._state.learner
        step_timer = self._telemetry.step_timer
        step = min(self._state.step + 1, self._state.job.steps)
        # As many samples as each of the others has, since the time for a token depends on that.
        num_working = max(sum(status.phase in _WORKING for status in self._fleet.statuses.values()), 1)
        items = learner.source.items(step, num_working)[::num_working]
        step_timer.restart()
        with step_timer.passing(sum(learner.source.costs(step, items))):
            learner.compute_gradients(step, items, ignore, self._stop.check)
        return step_timer.lap(StepEntry(self._fleet.member.name, "", step, 1, 0.0, 0.0), [], 0.0, 0.0, 0.0, 0.0)
