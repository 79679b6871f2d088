"""An island whose processes torchrun or Slurm has started, each with the same command."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from atoll.config.train import TrainConfig
from atoll.core.device import pick_device, use_threads
from atoll.core.errors import AtollError, ProcessLost, UserError
from atoll.training.executors.sharded.rank_info import RankInfo
from atoll.training.executors.sharded.watchdog import Watchdog, blame, confess, is_lost_peer
from atoll.training.executors.sharded.worker import serve
from atoll.training.executors.sharded.world import World
from atoll.training.result import TrainResult
from atoll.training.stop import StopSignal


@contextmanager
def started_world(config: TrainConfig, seat: RankInfo, stop: StopSignal) -> Iterator[World]:
    os.environ.setdefault("MASTER_PORT", "29500")
    if 0 < (count := torch.cuda.device_count()) <= seat.local_rank and count > 1:
        raise UserError(f"This machine has only {count} devices. Start one process for each.")
    try:
        shared: Any = next(dist.rendezvous("env://", seat.rank, seat.size))[0]
        # torchrun keeps its store when it starts the processes again.
        store = dist.PrefixStore(prefix := f"atoll/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
        world = World(seat, store, pick_device(seat.local_rank), is_local=False)
    except (RuntimeError, ValueError) as error:
        raise AtollError(
            f"The island's processes cannot meet: {str(error).splitlines()[0]} Check MASTER_ADDR and MASTER_PORT, and "
            "name the interface between the machines in GLOO_SOCKET_IFNAME."
        ) from error

    def explain(error: RuntimeError) -> None:
        if is_lost_peer(error):
            raise ProcessLost(blame(store) or "A process has gone") from error

    world.explain = explain
    use_threads(config.threads, len(world.neighbours))
    with ExitStack() as stack:
        stack.callback(world.close)
        stack.callback(Watchdog(dist.PrefixStore(prefix, shared.clone()), seat, 10 * config.failure_timeout, stop).end)
        try:
            yield world
        except Exception as error:
            if not isinstance(error, ProcessLost) and (seat.rank or not world.is_idle):
                confess(store, seat.rank, error)
            raise


def assist(config: TrainConfig, seat: RankInfo) -> TrainResult:
    """`train` on a process other than the first. It ends as the first does."""
    stop = StopSignal()
    with stop.listening(), started_world(config, seat, stop) as world, world.at_work():
        end = serve(world, config)
    if end.result is None:
        error = AtollError(end.error)
        error.exit_code = end.exit_code
        raise error
    return TrainResult(**end.result)
