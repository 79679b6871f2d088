"""Rank 0's part in setting up and shutting down an island's ranks."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import TypeVar

from atoll.config.train import TrainConfig
from atoll.core.device import use_threads
from atoll.core.errors import AtollError, describe_failure
from atoll.core.signals import SignalInterrupt
from atoll.training.executors.sharded import commands
from atoll.training.executors.sharded.flags import check_options
from atoll.training.executors.sharded.launched_ranks import launched_world
from atoll.training.executors.sharded.local_ranks import local_world
from atoll.training.executors.sharded.rank_info import launched_rank
from atoll.training.executors.sharded.world import World
from atoll.training.launch.launcher import Launcher
from atoll.training.result import TrainResult

R = TypeVar("R", bound=TrainResult | None)


def run_as_rank_zero(config: TrainConfig, launcher: Launcher, work: Callable[[World | None], R]) -> R:
    """Call `work` with the island's `World`, or with None if the island has a single rank."""
    degrees = check_options(config)
    use_threads(config.threads, config.islands * degrees.size)
    if degrees.size == 1:
        launcher.stop.aborts_compiling = True
        return work(None)
    rank_info = launched_rank(config)
    if rank_info is None:
        with local_world(config, degrees, launcher.index) as world:
            world.is_stop_overdue = lambda: launcher.stop.is_overdue
            return work(world)
    with launched_world(config, rank_info, launcher.stop) as world:
        world.is_stop_overdue = lambda: launcher.stop.is_overdue
        try:
            result = work(world)
        except BaseException as error:
            exit_code = error.exit_code if isinstance(error, AtollError | SignalInterrupt) else 1
            cause = "Stopped" if isinstance(error, SignalInterrupt) else describe_failure(error)
            _shut_down(world, commands.Shutdown(error=f"{cause}.", exit_code=exit_code))
            raise
        _shut_down(world, commands.Shutdown(asdict(result) if isinstance(result, TrainResult) else None))
        return result


def _shut_down(world: World, shutdown: commands.Shutdown) -> None:
    if not world.is_idle:  # The other ranks are in the middle of a command, and would not read it.
        return
    for rank in world.others:
        with suppress(RuntimeError):
            world.send_message(rank, shutdown)
