"""An island whose ranks torchrun or Slurm has started, each with the same command."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from atoll.config.train import TrainConfig
from atoll.core.device import pick_device, use_threads
from atoll.core.errors import AtollError, ProcessLost
from atoll.training.executors.sharded.devices import prepare_devices
from atoll.training.executors.sharded.rank_info import RankInfo
from atoll.training.executors.sharded.watchdog import Watchdog, is_lost_peer, read_failure, record_failure
from atoll.training.executors.sharded.worker import run_worker
from atoll.training.executors.sharded.world import World
from atoll.training.result import TrainResult
from atoll.training.stop import StopSignal


@contextmanager
def launched_world(config: TrainConfig, rank_info: RankInfo, stop: StopSignal) -> Iterator[World]:
    os.environ.setdefault("MASTER_PORT", "29500")
    prepare_devices(config)
    # torchrun keeps its store when it restarts the ranks.
    prefix = f"atoll/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    try:
        root_store: Any = next(dist.rendezvous("env://", rank_info.rank, rank_info.size))[0]
        store = dist.PrefixStore(prefix, root_store)
        world = World(rank_info, store, pick_device(config.device, rank_info.local_rank), is_local=False)
    except (RuntimeError, ValueError) as error:
        raise AtollError(
            f"The island's processes cannot meet: {str(error).splitlines()[0]} Check MASTER_ADDR and MASTER_PORT, and "
            "name the interface between the machines in GLOO_SOCKET_IFNAME."
        ) from error

    def raise_if_rank_lost(error: RuntimeError) -> None:
        if is_lost_peer(error):
            raise ProcessLost(read_failure(store) or "A rank has gone") from error

    world.raise_if_rank_lost = raise_if_rank_lost
    use_threads(config.threads, len(world.same_machine_ranks))
    with ExitStack() as stack:
        stack.callback(world.close)
        watchdog_store = dist.PrefixStore(prefix, root_store.clone())
        watchdog = Watchdog(watchdog_store, rank_info, 10 * config.failure_timeout, stop)
        stack.callback(watchdog.close)
        try:
            yield world
        except Exception as error:
            # Between commands, rank 0 sends its error to the others in a `Shutdown`.
            sends_shutdown = rank_info.rank == 0 and world.is_idle
            if not isinstance(error, ProcessLost) and not sends_shutdown:
                record_failure(store, rank_info.rank, error)
            raise


def run_as_worker_rank(config: TrainConfig, rank_info: RankInfo) -> TrainResult:
    """Run `train` on a rank other than 0. It ends with rank 0's result or error."""
    stop = StopSignal()
    with stop.listening(), launched_world(config, rank_info, stop) as world, world.running_command():
        shutdown = run_worker(world, config)
    if shutdown.result is None:
        error = AtollError(shutdown.error)
        error.exit_code = shutdown.exit_code
        raise error
    return TrainResult(**shutdown.result)
