"""Cues for the processes of a pool. A tiny model is far smaller than the noise in a process's own memory."""

import time
from functools import partial

from atoll.parallel.pool.placement import PoolMachine
from atoll.serving.pool import measure, member, split


def _hold(percent):
    measure.available_bytes = lambda *_: percent
    split.Splitter._as_placed = lambda self, machine: PoolMachine(
        machine.report.memory_bytes / 100 * self.needed_bytes, 1.0
    )


def holds(percent):
    """The machine has room for this share of the model, and the speed of all others."""
    return partial(_hold, percent)


def _delay(seconds):
    pass_on = member.PoolMember._pass_on
    member.PoolMember._pass_on = lambda *arguments: (time.sleep(seconds), pass_on(*arguments))[1]


def slow_stage(seconds):
    """Each step takes this much longer on the machine, unless that has the first stage."""
    return partial(_delay, seconds)


def _fail(max_tokens):
    pass_on = member.PoolMember._pass_on

    def fail_or_pass_on(self, step, *arguments):
        if step.size[0] > max_tokens:
            raise RuntimeError("out of memory")
        pass_on(self, step, *arguments)

    member.PoolMember._pass_on = fail_or_pass_on


def fails_on_long_steps(max_tokens):
    return partial(_fail, max_tokens)
