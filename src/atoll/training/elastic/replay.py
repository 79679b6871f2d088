"""Restores a state by repeating logged updates. Only zeroth-order training logs them, so this default repeats none."""

from collections.abc import Callable

from atoll.checkpoint.base import Snapshot
from atoll.training.state import TrainState


class Replay:
    def __init__(self, state: TrainState) -> None:
        self._state = state

    def resume(self, restore_checkpoint: Callable[[], None]) -> None:
        """Go as far as the run's own folder allows."""
        restore_checkpoint()

    def for_follower(self, snapshot: Snapshot, bytes_per_s: float) -> Snapshot:
        """What to send over a link of that speed."""
        return snapshot

    def restore(self, snapshot: Snapshot) -> bool:
        """As `TrainState.restore`. True if the snapshot had no weights, and they were made again."""
        self._state.restore(snapshot)
        return False
