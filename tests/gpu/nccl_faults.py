"""Faults around NCCL. Each public function is, or gives, a step for a `Process` to `prepare`."""

import os
import signal
import threading
from functools import partial

import torch.distributed as dist

from atoll.net.collectives import connect
from atoll.net.collectives.nccl import AbortableGroup
from atoll.net.membership import fleet
from atoll.parallel.group import RankGroup
from atoll.parallel.pipeline.runner import PipelineRunner


def connect_lazily():
    """Leave it to NCCL to connect a layout's groups at their first use."""
    RankGroup.connect = lambda *_: None


def kill_second_rank_in_its_step():
    run = PipelineRunner.run

    def run_or_die(*arguments):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return run(*arguments)

    PipelineRunner.run = run_or_die


def _note_launches(path):
    launch = AbortableGroup.launch

    def launch_and_note(group, collective):
        has_completed = launch(group, collective)
        with path.open("a") as file:
            file.write("launched\n")
        return has_completed

    AbortableGroup.launch = launch_and_note


def note_launches(path):
    """Add a line to `path` for each collective that the island queues in NCCL."""
    path.touch()
    return partial(_note_launches, path)


def hang_in_abort():
    AbortableGroup.abort = lambda _: threading.Event().wait()
    fleet.ABORT_S = 0.2


def fail_to_connect():
    def refuse(*_):
        raise dist.DistBackendError("NCCL error: unhandled system error")

    connect.nccl_group = refuse
