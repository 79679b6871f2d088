"""An island's processes from start to end, as the first one sees them."""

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
from atoll.training.executors.sharded.launched_ranks import started_world
from atoll.training.executors.sharded.local_ranks import local_world
from atoll.training.executors.sharded.rank_info import launched_rank
from atoll.training.executors.sharded.world import World
from atoll.training.launch.launcher import Launcher
from atoll.training.result import TrainResult

R = TypeVar("R", bound=TrainResult | None)


def lead(config: TrainConfig, launcher: Launcher, work: Callable[[World | None], R]) -> R:
    """Do the `work` with the island's other processes at hand, if it has any."""
    degrees = check_options(config)
    use_threads(config.threads, config.islands * degrees.size)
    if degrees.size == 1:
        launcher.stop.aborts_compiling = True
        return work(None)
    if not (seat := launched_rank(config)):
        with local_world(config, degrees, launcher.index) as world:
            world.is_stop_overdue = lambda: launcher.stop.is_overdue
            return work(world)
    with started_world(config, seat, launcher.stop) as world:
        world.is_stop_overdue = lambda: launcher.stop.is_overdue
        try:
            result = work(world)
        except BaseException as error:
            exit_code = error.exit_code if isinstance(error, AtollError | SignalInterrupt) else 1
            cause = "Stopped" if isinstance(error, SignalInterrupt) else describe_failure(error)
            _end(world, commands.Shutdown(error=f"{cause}.", exit_code=exit_code))
            raise
        _end(world, commands.Shutdown(asdict(result) if isinstance(result, TrainResult) else None))
        return result


def _end(world: World, end: commands.Shutdown) -> None:
    for rank in world.others if world.is_idle else ():
        with suppress(RuntimeError):
            world.tell(rank, end)
