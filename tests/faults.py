"""Faults on cue. Each public function gives something for a `Process` to `prepare`."""

import resource
import signal
import time
from functools import partial

from processes import until

from atoll.checkpoint import folder
from atoll.training import job
from atoll.training.learner import Backprop


def _cue(steps, action):
    learn = Backprop.learn

    def learn_on_cue(self, step, *arguments):
        if step in steps:
            action(self)
        return learn(self, step, *arguments)

    Backprop.learn = learn_on_cue


def at(steps, action):
    """For `prepare`: call `action(learner)` as each of these steps begins."""
    return partial(_cue, steps, action)


def _signal_self(numbers, _learner):
    for number in numbers:
        signal.raise_signal(number)


def signal_at(step, *numbers):
    return at([step], partial(_signal_self, numbers))


def _hold(path, _learner):
    until(path.exists)


def hold_at(step, path):
    """Do not begin `step` until `path` exists."""
    return at([step], partial(_hold, path))


def _poison(learner):
    weight = learner._scorer.model.model.norm.weight

    def once(gradient):
        hook.remove()
        return gradient * float("nan")

    hook = weight.register_hook(once)


def nan_at(steps):
    return at(steps, _poison)


def _die_while_saving(_learner):
    folder.sha256 = lambda path: signal.raise_signal(signal.SIGKILL)


def killed_saving(step):
    """The first file of the next checkpoint is written, and nothing after it."""
    return at([step], _die_while_saving)


def _limit_files(_learner):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def disk_full_at(step):
    """The system refuses to write any file beyond the size of a log."""
    return at([step], _limit_files)


def hide_model_path():
    """As if the model lay on another machine: joiners are told a path that leads nowhere."""
    job._absolute = lambda name: f"/nowhere{name}"


def _nap(seconds, _learner):
    time.sleep(seconds)


def slow_steps(seconds):
    """Steps as long as a real model's, without the computing."""
    return at(range(10**6), partial(_nap, seconds))
