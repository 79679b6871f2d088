"""An island with all that works beside its training."""

from dataclasses import dataclass

from atoll.net.fleet import Fleet
from atoll.training.feed import Feeds
from atoll.training.island import Island
from atoll.training.keeper import Keeper
from atoll.training.memory import Memory
from atoll.training.recorder import Recorder
from atoll.training.stop import Stop
from atoll.training.stopwatch import Stopwatch
from atoll.training.watch import Watch


@dataclass
class Station:
    island: Island
    fleet: Fleet
    keeper: Keeper
    feeds: Feeds
    memory: Memory
    stop: Stop
    recorder: Recorder
    stopwatch: Stopwatch
    watch: Watch
    clock: float | None = None
    """Where the last epoch's clock stopped, unless this island has been out of the training since."""
