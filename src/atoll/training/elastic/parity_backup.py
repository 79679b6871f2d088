"""`--snapshot-every`: what an island has learned on its own survives it, as parity in the others' memory.

When one is lost, the others go back to the last snapshot, rebuild its weights, and take them into their own. The
fleet's mean is then what it was at that step, so nothing that any row taught is lost.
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
class _Generation:
    members: Sequence[Member]
    snapshot: Snapshot
    parity: Parity


class ParityBackup:
    """It keeps two generations, since the newer may not have reached everybody. They last for one epoch."""

    def __init__(self, island: TrainState) -> None:
        self._island = island
        self._generations: deque[_Generation] = deque(maxlen=2)

    @property
    def whole_steps(self) -> list[int]:
        return [generation.snapshot.step for generation in self._generations if generation.parity.is_whole()]

    def fold(self) -> None:
        """Free the memory of the blocks that have arrived, or all of it once the islands are equal again."""
        if self._island.in_flight.policy.shared is None:
            self.clear()
        for generation in self._generations:
            generation.parity.is_whole()

    def keep(self, link: Link, members: Sequence[Member]) -> None:
        """All members call it at one step, with no message in flight."""
        replica = self._island.learner.replica
        live = self._island.snapshot()
        parity = Parity(link, replica.weights)
        own = replica.layout.views(parity.own)
        tensors = {
            group: {name: own[name] if name in own else t.to("cpu", copy=True) for name, t in named.items()}
            for group, named in live.tensors.items()
        }
        self._generations.append(_Generation(members, replace(live, tensors=tensors), parity))

    def recover(self, link: Link, members: Sequence[Member], whole_steps: Sequence[list[int]]) -> bool:
        """At the start of an epoch, with each member's `whole_steps`. It says whether the state has changed."""
        island = self._island
        if not self._generations or not (lost := [m.name for m in self._generations[0].members if m not in members]):
            return False
        common = set.intersection(*map(set, whole_steps))
        if len(lost) > 1 or not common:
            message = f"Parity cannot rebuild {' and '.join(lost)}. The run goes on without what was not yet sent."
            island.logger.event("warning", message)
            return False
        generation = next(g for g in self._generations if g.snapshot.step == max(common))
        try:
            weights = generation.parity.rebuild(
                link, [members.index(m) if m in members else None for m in generation.members]
            )
        except DamagedCheckpoint as error:
            island.logger.event("warning", f"{error} The run goes on without it.")
            return False
        claim = island.claim
        island.restore(generation.snapshot)
        island.rewound_from = claim  # The lost island may come back, and must not seem to be ahead.
        island.learner.replica.weights.lerp_(weights.to(island.device), 1 / len(generation.members))
        message = f"Rebuilt island {lost[0]} from parity, and went back to step {island.step}."
        island.logger.event("rebuilt", message, island=lost[0], step=island.step)
        return True

    def clear(self) -> None:
        self._generations.clear()
