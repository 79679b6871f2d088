"""`--snapshot-every`: what an island has learned on its own survives it, as parity in the others' memory.

When one is lost, the others go back to the last snapshot, rebuild its weights, and take them into their own. The
fleet's mean is then what it was at that step, so nothing that any sample taught is lost.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from atoll.checkpoint.base import DamagedCheckpoint, Snapshot
from atoll.checkpoint.parity import Parity
from atoll.net.collectives.link import Link
from atoll.net.messages import Member
from atoll.training.state import TrainState


@dataclass(frozen=True)
class _Backup:
    members: Sequence[Member]
    snapshot: Snapshot
    parity: Parity


class ParityBackup:
    """Keeps two backups, since the newer may not have reached every island. They last for one generation."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._backups: deque[_Backup] = deque(maxlen=2)

    @property
    def complete_steps(self) -> list[int]:
        return [backup.snapshot.step for backup in self._backups if backup.parity.is_whole()]

    def fold(self) -> None:
        """Free the memory of the blocks that have arrived, or all of it once the islands are equal again."""
        if self._state.in_flight.policy.shared is None:
            self.clear()
        for backup in self._backups:
            backup.parity.is_whole()

    def keep(self, link: Link, members: Sequence[Member]) -> None:
        """All members call it at one step, with no message in flight."""
        replica = self._state.learner.replica
        live_snapshot = self._state.snapshot()
        parity = Parity(link, replica.weights)
        own = replica.layout.views(parity.own)
        tensors = {
            group: {name: own[name] if name in own else tensor.to("cpu", copy=True) for name, tensor in named.items()}
            for group, named in live_snapshot.tensors.items()
        }
        self._backups.append(_Backup(members, replace(live_snapshot, tensors=tensors), parity))

    def recover(self, link: Link, members: Sequence[Member], complete_steps: Sequence[list[int]]) -> bool:
        """At the start of a generation, with each member's `complete_steps`. It says whether the state has changed."""
        state = self._state
        if not self._backups:
            return False
        lost = [member.name for member in self._backups[0].members if member not in members]
        if not lost:
            return False
        common = set.intersection(*map(set, complete_steps))
        if len(lost) > 1 or not common:
            message = f"Parity cannot rebuild {' and '.join(lost)}. The run goes on without what was not yet sent."
            state.logger.event("warning", message)
            return False
        backup = next(backup for backup in self._backups if backup.snapshot.step == max(common))
        ranks = [members.index(member) if member in members else None for member in backup.members]
        try:
            weights = backup.parity.rebuild(link, ranks)
        except DamagedCheckpoint as error:
            state.logger.event("warning", f"{error} The run goes on without it.")
            return False
        claim = state.claim
        state.restore(backup.snapshot)
        state.rewound_from = claim  # The lost island may come back, and must not seem to be ahead.
        own_weights = state.learner.replica.weights
        own_weights.lerp_(weights.to(own_weights.device), 1 / len(backup.members))
        message = f"Rebuilt island {lost[0]} from parity, and went back to step {state.step}."
        state.logger.event("rebuilt", message, island=lost[0], step=state.step)
        return True

    def clear(self) -> None:
        self._backups.clear()
