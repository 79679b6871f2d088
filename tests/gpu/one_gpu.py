"""Several ranks or islands on one GPU, over NCCL. Each function is a step for a `Process` to `prepare`.

NCCL refuses two ranks with the same GPU on the same host, and takes a host's identity from `NCCL_HOSTID`. atoll tells
GPUs apart in the same way. With an identity for each process, a real NCCL connects them by sockets. That shows the
order of the calls and the handling of faults, but nothing of speed or of NVLink.
"""

import os

from atoll.training.executors.sharded import local_ranks
from atoll.training.launch.launcher import Launcher

_MAX_RANKS = 64


def share_gpu():
    """For this process, and for the ranks that `--layout` forks from it."""
    _take_own_host_id()
    os.register_at_fork(after_in_child=_take_own_host_id)
    local_ranks.num_accelerators = lambda _name: _MAX_RANKS


def as_local_island():
    """Islands that are started one by one, so that each can have its own cues, count as those of one `--islands`."""
    initialize = Launcher.__init__

    def initialize_on_one_machine(launcher, *arguments):
        initialize(launcher, *arguments)
        launcher.machine = "one-machine"

    Launcher.__init__ = initialize_on_one_machine


def _take_own_host_id():
    os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
