"""Cues for the islands of a pool. Each function is for a `Process` to `prepare`."""

import math
import signal
import time
from dataclasses import replace
from functools import partial

from atoll.core.errors import PeerLost
from atoll.net.files import fetcher
from atoll.training.executors.pooled.base import StageTiers
from atoll.training.executors.pooled.runner import StageRunner
from atoll.training.launch.launcher import Launcher
from atoll.training.learner import Learner
from atoll.training.pool import checkpoints, regroup, waiting
from atoll.training.pool.exchange import PoolExchange
from atoll.training.pool.memory import StageMemory
from atoll.training.pool.moves import StateMover

EXACT = {"pool": True, "pool_codec": "fp32", "sync": "exact"}


def stage_on_disk():
    StageMemory.tiers = lambda *_: StageTiers("disk", "disk", recompute=True)


def _signal_in_backward(step, number):
    learn = Learner.compute_gradients
    backward = StageRunner.backward

    def signal_once(self, *arguments):
        StageRunner.backward = backward
        Learner.compute_gradients = learn
        signal.raise_signal(number)
        backward(self, *arguments)

    def learn_on_cue(self, now, *arguments):
        if now == step:
            StageRunner.backward = signal_once
        return learn(self, now, *arguments)

    Learner.compute_gradients = learn_on_cue


def signal_in_backward(step, number):
    """In the middle of the step, with micro-batches under way on every stage."""
    return partial(_signal_in_backward, step, number)


def _killed_while_moving():
    run = StateMover.run

    def die_after_one(self, moves, *arguments):
        run(self, moves[:1], *arguments)
        if moves:
            signal.raise_signal(signal.SIGKILL)

    StateMover.run = die_after_one


def killed_while_moving():
    """When the first of the units that change their island has arrived."""
    return _killed_while_moving


def _holds_at_most(share, can_offload):
    offer = regroup.Regrouping._offer

    def smaller_offer(self, memory):
        own = offer(self, memory)
        own.smallest_costs = own.costs
        total = own.costs.ends_bytes + sum(own.costs.block_bytes)
        own.machine = replace(own.machine, memory_bytes=share * total, offloads=can_offload)
        return own

    regroup.Regrouping._offer = smaller_offer


def holds_at_most(share, can_offload=False):
    """Of the model, as a machine would whose memory is small beside it."""
    return partial(_holds_at_most, share, can_offload)


def _waits_for_returns(seconds):
    lost_work = waiting.lost_work

    def longer(*arguments):
        num_steps, _ = lost_work(*arguments)
        return num_steps, seconds if num_steps else 0.0

    waiting.lost_work = longer


def waits_for_returns(seconds=300.0):
    """As if the steps that a loss would repeat had taken that long."""
    return partial(_waits_for_returns, seconds)


def _pause_until_joined(step, num_islands):
    learn = Learner.compute_gradients

    def learn_slowly(self, now, *arguments):
        if now >= step and self.optimizer.params.executor.ring.link.size < num_islands:
            time.sleep(0.3)
        return learn(self, now, *arguments)

    Learner.compute_gradients = learn_slowly


def slow_until(num_islands, from_step=1):
    """So that the run does not end before the pool has that many islands."""
    return partial(_pause_until_joined, from_step, num_islands)


def links_too_slow_for_copies():
    checkpoints._QUICK_S = -1.0


def lingers():
    """A finished island stays for as long as the test does."""
    Launcher.must_stay = lambda _: True


def _has_no_copy_of(folder):
    has_content = fetcher._has_content
    fetcher._has_content = lambda path, info: not path.is_relative_to(folder) and has_content(path, info)


def has_no_copy_of(folder):
    """As on another machine, where the first one's model folder does not exist."""
    return partial(_has_no_copy_of, folder)


def _misses_vote(step):
    vote = PoolExchange._vote

    def vote_and_fail(self, now, *arguments):
        vote(self, now, *arguments)
        if now == step:
            PoolExchange._vote = vote
            self._state.executor.params.pool_norm = math.nan
            time.sleep(0.3)
            raise PeerLost("The link broke.")

    PoolExchange._vote = vote_and_fail


def misses_vote(step):
    """The other islands get this one's vote, and it does not get theirs."""
    return partial(_misses_vote, step)
