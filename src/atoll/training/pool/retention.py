"""Which stage checkpoints an island of a pool keeps. It does no I/O."""

from collections import deque
from collections.abc import Iterable

from atoll.training.pool.recovery import Version


class Retention:
    """It lasts for one generation, and never gives up the last version of which the pool has spare copies."""

    def __init__(self, on_disk: Iterable[Version]) -> None:
        self._safe = set(on_disk)
        """Until copies have arrived in this generation, any version may be the one to go back to."""
        self._travelling: Version | None = None
        # An island may die before it has saved the latest.
        self._unsent: deque[Version] = deque(maxlen=2)

    def note_sending(self, version: Version) -> None:
        """All islands have said that their copies of the version before it have arrived."""
        if self._travelling:
            self._safe = {self._travelling}
        self._travelling = version

    def note_unsent(self, version: Version) -> None:
        """Each island saves its own stage, so the version is whole only while all keep their disks."""
        self._unsent.append(version)

    def keeps(self, version: Version) -> bool:
        return version in self._safe or version == self._travelling or version in self._unsent
