"""The membership protocol, as a state machine with no I/O and no clock.

A generation is a fixed set of islands that train together. An island's history is the last generation whose training
state it shares. Once all reachable islands with the same history are ready, the best connected one proposes the next
generation. An island that sees another history further ahead gives up its own, and copies the state from a donor.

Every decision follows from the latest status of each peer, so messages may be lost, repeated or late.
"""

import re
import secrets
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from atoll.core.seeds import derive
from atoll.net.messages import Member, Phase, Proposal, Status

_IN_GENERATION = (Phase.TRAINING, Phase.DONE)
_WITH_STATE = (Phase.READY, *_IN_GENERATION)

Arrange = Callable[[list[Member]], tuple[list[Member], list[tuple[str, str, str]]]]
"""Given a generation's members by name, it returns them by rank, and the detours."""


def new_id() -> str:
    return secrets.token_hex(6)


def own_history() -> str:
    """A new history, for state that no other island shares. At an equal step it loses to any generation's."""
    return f"-{new_id()}"


def generation_number(generation: str) -> int:
    match = re.match(r"(\d{8})-", generation)
    return int(match[1]) if match else 0


class Membership:
    """One island's view of the fleet. Peers' statuses and the time go in, and its `own` status comes out."""

    def __init__(self, member: Member, min_islands: int, stale_s: float, draw_id: Callable[[], str] = new_id) -> None:
        """No live peer's status is older than `stale_s`."""
        self.member = member
        self.own = Status(min_islands=min_islands)
        self.peers: dict[str, tuple[Member, Status]] = {}
        self.proposal: Proposal | None = None
        self.failure: str | None = None
        """Why the generation of `proposal` cannot go on."""
        self.hold_until = 0.0
        """No generation is proposed before this time, while peers may still be on their way."""
        self.awaits_relay = False
        """No generation is proposed meanwhile, since lost peers are expected back with their relay."""
        self.arrange: Arrange = lambda members: (members, [])
        self._stale_s = stale_s
        self._draw_id = draw_id
        self._serials: dict[str, int] = {}
        self._watched: set[str] = set()
        self._recent_steps: deque[tuple[float, int]] = deque()
        self._is_lagging = False

    # Input from the network.

    def update_peer(self, member: Member, status: Status) -> None:
        if status.serial >= self._serials.get(member.id, 0):
            self._serials[member.id] = status.serial
            self.peers[member.id] = member, status

    def remove_peer(self, peer: str) -> None:
        self.peers.pop(peer, None)

    # Input from this island.

    def set(self, **changes: Any) -> None:
        """Change fields of this island's status."""
        changed = replace(self.own, **changes)
        if changed == self.own:
            return
        counter = changed.status_counter
        if (changed.phase is Phase.READY) != (self.own.phase is Phase.READY):
            counter += 1
        self.own = replace(changed, serial=changed.serial + 1, status_counter=counter)

    def announce_state(self, step: int, history: str, lagging: bool = False) -> None:
        """Between generations, say what state this island has. It is `lagging` while it catches up with a donor."""
        self._is_lagging = lagging
        self.set(step=step, history=history, generation=self.own.generation if history == self.own.history else history)
        if self.own.phase is Phase.LOADING:
            self.set(phase=Phase.BEHIND)

    def leave_generation(self) -> None:
        """Call `announce_state` next."""
        self.proposal = None
        self.failure = None
        self.set(phase=Phase.BEHIND, proposal=None)

    def advance(self, now: float) -> None:
        """Enter a generation, or notice that it has failed. Call it after every input, and as time passes."""
        if not self._recent_steps or self._recent_steps[-1][1] != self.own.step:
            self._recent_steps.append((now, self.own.step))
        while len(self._recent_steps) > 1 and self._recent_steps[1][0] < now - self._stale_s:
            self._recent_steps.popleft()
        same_history = self._peers_with_same_history()
        min_islands = min([self.own.min_islands, *(status.min_islands for status in same_history.values())])
        self.set(num_peers=len(self.peers), min_islands=min_islands)
        if not self.proposal and self.own.phase in (Phase.BEHIND, Phase.READY):
            self.set(phase=Phase.BEHIND if self._is_lagging or self.donor else Phase.READY)
            if self.own.phase is Phase.READY:
                proposal = self._find_invitation() or self._propose(same_history, now)
                if proposal:
                    self._enter(proposal)
        if self.proposal and not self.failure:
            self.failure = self._find_failure(self.proposal)

    # Decisions.

    @property
    def donor(self) -> str | None:
        """An island with another history that is further ahead."""
        ours = set(self._peers_with_same_history())
        if self.proposal:
            ours.update(member.id for member in self.proposal.members)
        others = self._healthy_peers(*_WITH_STATE, Phase.FINISHED)
        ahead = {peer: status for peer, status in others.items() if peer not in ours and self._is_ahead(status)}
        if not ahead:
            return None
        history = max(ahead.values(), key=_history_order).history

        def preference(peer: str) -> tuple[bool, bool, int]:
            is_local = self.peers[peer][0].machine == self.member.machine
            # The last term spreads joiners over the donors.
            return ahead[peer].phase is not Phase.READY, is_local, derive(peer, self.member.id)

        return max((peer for peer in ahead if ahead[peer].history == history), key=preference)

    @property
    def wants_pause(self) -> bool:
        """Whether the generation should end, to let an island in or to give way to another history."""
        if not self.proposal:
            return False
        members = {member.id for member in self.proposal.members} - {self.member.id}
        ready = {peer for peer, status in self._peers_with_same_history().items() if status.phase is Phase.READY}
        has_newcomer = not ready <= members
        # An island that cannot be the next hub may not be able to get the newcomer in.
        return (has_newcomer and members <= self.peers.keys()) or self.donor is not None

    def _healthy_peers(self, *phases: Phase) -> dict[str, Status]:
        return {
            peer: status for peer, (_, status) in self.peers.items() if status.phase in phases and not status.trouble
        }

    def _peers_with_same_history(self) -> dict[str, Status]:
        """A fault can leave some members of a generation with its history, and some just short of it. Both count."""
        ours = {self.own.history, self.own.generation}
        return {
            peer: status
            for peer, status in self._healthy_peers(*_WITH_STATE).items()
            if ours & {status.history, status.generation}
        }

    def _is_ahead(self, other: Status) -> bool:
        # Two sides that both train each see an old step of the other. Against its own old step, at least one yields.
        both_train = self.own.phase is other.phase is Phase.TRAINING
        own_step = self._recent_steps[0][1] if both_train and self._recent_steps else self.own.step
        return _history_order(other) > (own_step, self.own.history)

    def _find_invitation(self) -> Proposal | None:
        """A peer's proposal that names this island with its current status counter."""
        own_entry = (self.member, self.own.status_counter)
        for status in self._healthy_peers(Phase.TRAINING).values():
            proposal = status.proposal
            if proposal and own_entry in zip(proposal.members, proposal.status_counters, strict=True):
                return proposal
        return None

    def _should_propose(self, same_history: dict[str, Status], now: float) -> bool:
        own = self.own
        if self.awaits_relay:
            return False
        if now < self.hold_until or any(status.phase is not Phase.READY for status in same_history.values()):
            return False
        # A side trains on for a step or two while it pauses, so two sides at one step could overtake each other
        # forever. The other side either gets ahead meanwhile, or sees that it is behind and stops.
        if self._healthy_peers(Phase.TRAINING):
            return False
        # The founder may be about to load a checkpoint.
        founder_is_loading = any(self.peers[peer][0].founder for peer in self._healthy_peers(Phase.LOADING))
        if own.min_islands and (1 + len(same_history) < own.min_islands or founder_is_loading):
            return False
        # The best connected island proposes.
        own_priority = (own.num_peers, self.member.id)
        return not any((status.num_peers, peer) > own_priority for peer, status in same_history.items())

    def _propose(self, same_history: dict[str, Status], now: float) -> Proposal | None:
        if not self._should_propose(same_history, now):
            return None
        candidates = {self.member: self.own}
        candidates.update(self.peers[peer] for peer in same_history)
        members, detours = self.arrange(sorted(candidates, key=lambda member: (member.name, member.id)))
        statuses = [candidates[member] for member in members]
        number = 1 + max(generation_number(status.generation) for status in statuses)
        return Proposal(
            generation=f"{number:08d}-{self._draw_id()}",
            step=max(status.step for status in statuses),
            hub=self.member.id,
            members=members,
            status_counters=[status.status_counter for status in statuses],
            detours=detours,
        )

    def _enter(self, proposal: Proposal) -> None:
        self.proposal = proposal
        self._watched = {member.id for member in proposal.members if member.id in self.peers}
        self.set(
            phase=Phase.TRAINING,
            generation=proposal.generation,
            proposal=proposal if proposal.hub == self.member.id else None,
        )

    def _find_failure(self, proposal: Proposal) -> str | None:
        """Why the generation must end. The hub watches the members that are out of reach: when it leaves, all do."""
        phases = {self.own.phase}
        for member, status_counter in zip(proposal.members, proposal.status_counters, strict=True):
            if member.id not in self._watched:
                continue
            if member.id not in self.peers:
                return f"Lost island {member.name}."
            status = self.peers[member.id][1]
            # If this island is stuck too, the cause may be one that all share, and pass.
            if status.trouble and not self.own.trouble:
                return f"Island {member.name} {status.trouble}."
            has_moved_on = status.status_counter > status_counter
            is_inside = status.generation == proposal.generation and status.phase in _IN_GENERATION
            if has_moved_on and not is_inside:
                return f"Island {member.name} left the generation."
            phases.add(status.phase if has_moved_on else Phase.READY)
        if Phase.READY not in phases:
            self.set(proposal=None)
        if proposal.hub == self.member.id and phases == {Phase.DONE}:
            return "The generation is over."
        return None


def _history_order(status: Status) -> tuple[int, str]:
    """Histories begin with their generation's number, so of two at one step the later wins."""
    step = status.step + 1 if status.phase is Phase.FINISHED else status.step
    return step, status.history
