"""A tiny model sent down the paths that only a large one would take by itself, and faults on those paths."""

import resource
import signal
import time
from dataclasses import replace
from functools import partial

from processes import lines

from atoll.parallel.block_runner import BlockRunner
from atoll.parallel.offload import units, vocabulary_tiles
from atoll.parallel.offload.placement import MemoryDemand
from atoll.training.memory import planner
from atoll.training.work import IslandWork


def force(patch=setattr, **tiers):
    """Any `--memory` now means these tiers. By default all is on disk, and the vocabulary has several tiles."""
    under_ceiling = planner._under_ceiling
    tiers = {"micro_tokens": 128, "round_tokens": 4096, "slots": 2, **tiers}
    patch(planner, "_under_ceiling", lambda *given: (replace(under_ceiling(*given)[0], fits=False), 0))
    patch(planner, "_swapping_pays", lambda *_: True)
    patch(MemoryDemand, "fastest", lambda _, least, *rooms: replace(least, **tiers))
    patch(units, "TILE_ROWS", 100)
    patch(vocabulary_tiles, "CHUNK_TOKENS", 150)


def forced(**tiers):
    """For a `Process` to `prepare`."""
    return partial(force, **tiers)


def shards_do_not_fit():
    size_job = planner.size_job
    planner.size_job = lambda *given, **more: replace(size_job(*given, **more), fits="moments_on_disk" in more)


def _within(step, action):
    learn = IslandWork.learn
    backward_block = BlockRunner.backward_block

    def act_at_first_block(self, activations, index):
        if index == 0:
            action()
        backward_block(self, activations, index)

    def learn_on_cue(self, now, *arguments):
        if now == step:
            BlockRunner.backward_block = act_at_first_block
        return learn(self, now, *arguments)

    IslandWork.learn = learn_on_cue


def killed_in_backward(step):
    """When all blocks but the first have had their gradients, and perhaps their updates."""
    return partial(_within, step, partial(signal.raise_signal, signal.SIGKILL))


def disk_full_in_backward(step):
    return partial(_within, step, partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000)))


def _before(step, action):
    learn = IslandWork.learn
    IslandWork.learn = lambda self, now, *arguments: (now == step and action(), learn(self, now, *arguments))[1]


def before(step, action):
    """With any learner."""
    return partial(_before, step, action)


def killed_before(step):
    return before(step, partial(signal.raise_signal, signal.SIGKILL))


def dawdle_while_alone(run):
    time.sleep(0.5 * (lines(run)[-1]["islands"] == 1))
