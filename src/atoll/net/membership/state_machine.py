"""Who trains with whom. No I/O and no clock: statuses and the time come in, and this island's status goes out.

Every decision follows from the latest status of each peer, so messages may be lost, repeated or late. Islands that
share a history are *level*. Once all those in sight are ready, the best connected one proposes the next epoch. Any
island that sees another history further ahead gives up its own and follows that one.
"""

import re
import secrets
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from atoll.core.seeds import derive
from atoll.net.messages import Member, Phase, Proposal, Status

_IN_EPOCH = (Phase.TRAINING, Phase.DONE)
_WITH_STATE = (Phase.READY, *_IN_EPOCH)

Arrange = Callable[[list[Member]], tuple[list[Member], list[tuple[str, str, str]]]]
"""Given an epoch's members by name, it returns them by rank, and the detours."""


def new_id() -> str:
    return secrets.token_hex(6)


def own_history() -> str:
    """For state that no other island shares. At an equal step it loses to any epoch's."""
    return f"-{new_id()}"


def epoch_number(epoch: str) -> int:
    return int(match[1]) if (match := re.match(r"(\d{8})-", epoch)) else 0


class Membership:
    def __init__(self, member: Member, needs: int, stale_s: float, draw_id: Callable[[], str] = new_id) -> None:
        """No live peer's status is older than `stale_s`."""
        self.member = member
        self.own = Status(needs=needs)
        self.peers: dict[str, tuple[Member, Status]] = {}
        self.plan: Proposal | None = None
        self.broken: str | None = None
        """Why the epoch of `plan` cannot go on."""
        self.hold_until = 0.0
        """No epoch is proposed before this time, while peers may still be on their way."""
        self.arrange: Arrange = lambda members: (members, [])
        self._stale_s = stale_s
        self._draw_id = draw_id
        self._serials: dict[str, int] = {}
        self._watched: set[str] = set()
        self._steps: deque[tuple[float, int]] = deque()
        self._lagging = False

    # What the network says.

    def hear(self, member: Member, status: Status) -> None:
        if status.serial >= self._serials.get(member.id, 0):
            self._serials[member.id] = status.serial
            self.peers[member.id] = member, status

    def lose(self, peer: str) -> None:
        self.peers.pop(peer, None)

    # What this island says.

    def set(self, **changes: Any) -> None:
        if (changed := replace(self.own, **changes)) != self.own:
            turns = (changed.phase is Phase.READY) != (self.own.phase is Phase.READY)
            self.own = replace(changed, serial=changed.serial + 1, turn=changed.turn + turns)

    def rest(self, step: int, history: str, lagging: bool = False) -> None:
        """Say what state this island has, between epochs. It is `lagging` while it catches up with a donor."""
        self._lagging = lagging
        self.set(step=step, history=history, epoch=self.own.epoch if history == self.own.history else history)
        if self.own.phase is Phase.LOADING:
            self.set(phase=Phase.BEHIND)

    def leave_epoch(self) -> None:
        """`rest` comes next."""
        self.plan = None
        self.broken = None
        self.set(phase=Phase.BEHIND, plan=None)

    def advance(self, now: float) -> None:
        """Draw the conclusions, after any of the calls above and as time passes."""
        if not self._steps or self._steps[-1][1] != self.own.step:
            self._steps.append((now, self.own.step))
        while len(self._steps) > 1 and self._steps[1][0] < now - self._stale_s:
            self._steps.popleft()
        company = self._company()
        self.set(reach=len(self.peers), needs=min([self.own.needs, *(status.needs for status in company.values())]))
        if not self.plan and self.own.phase in (Phase.BEHIND, Phase.READY):
            self.set(phase=Phase.BEHIND if self._lagging or self.donor else Phase.READY)
            if self.own.phase is Phase.READY and (plan := self._invitation() or self._proposal(company, now)):
                self._enter(plan)
        if self.plan and not self.broken:
            self.broken = self._watch(self.plan)

    # What follows from it.

    @property
    def donor(self) -> str | None:
        """An island with another history that is further ahead."""
        ours = {*self._company(), *(member.id for member in (self.plan.members if self.plan else ()))}
        others = self._live(*_WITH_STATE, Phase.FINISHED)
        ahead = {peer: status for peer, status in others.items() if peer not in ours and self._is_ahead(status)}
        if not ahead:
            return None
        history = max(ahead.values(), key=_standing).history

        def preference(peer: str) -> tuple[bool, bool, int]:
            near = self.peers[peer][0].machine == self.member.machine
            # The last term spreads joiners over the donors.
            return ahead[peer].phase is not Phase.READY, near, derive(peer, self.member.id)

        return max((peer for peer in ahead if ahead[peer].history == history), key=preference)

    @property
    def wants_pause(self) -> bool:
        """Whether the epoch should end, to let an island in or to give way to another history."""
        if not self.plan:
            return False
        members = {member.id for member in self.plan.members} - {self.member.id}
        waiting = any(s.phase is Phase.READY and peer not in members for peer, s in self._company().items())
        # An island that cannot be the next hub may not be able to get the newcomer in.
        return (waiting and members <= self.peers.keys()) or self.donor is not None

    def _live(self, *phases: Phase) -> dict[str, Status]:
        return {
            peer: status for peer, (_, status) in self.peers.items() if status.phase in phases and not status.trouble
        }

    def _company(self) -> dict[str, Status]:
        """The level peers. A fault can leave some members of an epoch with its history, and some just short of it."""
        ours = {self.own.history, self.own.epoch}
        return {peer: s for peer, s in self._live(*_WITH_STATE).items() if ours & {s.history, s.epoch}}

    def _is_ahead(self, other: Status) -> bool:
        # Two sides that both train each see an old step of the other. Against its own old step, at least one yields.
        racing = self.own.phase is other.phase is Phase.TRAINING
        return _standing(other) > (self._steps[0][1] if racing and self._steps else self.own.step, self.own.history)

    def _invitation(self) -> Proposal | None:
        seat = self.member, self.own.turn
        plans = (status.plan for status in self._live(Phase.TRAINING).values() if status.plan)
        return next((plan for plan in plans if seat in zip(plan.members, plan.turns, strict=True)), None)

    def _proposal(self, company: dict[str, Status], now: float) -> Proposal | None:
        own = self.own
        me = self.member.id
        if now < self.hold_until or any(status.phase is not Phase.READY for status in company.values()):
            return None
        # A side trains on for a step or two while it pauses, so two level ones could overtake each other for ever.
        # The other side either gets ahead meanwhile, or sees that it is behind and stops.
        if self._live(Phase.TRAINING):
            return None
        # The founder may be about to load a checkpoint.
        founder_loads = any(self.peers[peer][0].founder for peer in self._live(Phase.LOADING))
        if own.needs and (1 + len(company) < own.needs or founder_loads):
            return None
        if any((status.reach, peer) > (own.reach, me) for peer, status in company.items()):
            return None
        seats = dict([(self.member, own), *map(self.peers.__getitem__, company)])
        members, detours = self.arrange(sorted(seats, key=lambda member: (member.name, member.id)))
        statuses = [seats[member] for member in members]
        number = 1 + max(epoch_number(status.epoch) for status in statuses)
        step = max(status.step for status in statuses)
        return Proposal(
            f"{number:08d}-{self._draw_id()}", step, me, members, [status.turn for status in statuses], detours
        )

    def _enter(self, plan: Proposal) -> None:
        self.plan = plan
        self._watched = {member.id for member in plan.members if member.id in self.peers}
        self.set(phase=Phase.TRAINING, epoch=plan.epoch, plan=plan if plan.hub == self.member.id else None)

    def _watch(self, plan: Proposal) -> str | None:
        """Members out of sight are the hub's to watch: when it leaves the epoch, so do all."""
        phases = {self.own.phase}
        for member, turn in zip(plan.members, plan.turns, strict=True):
            if member.id not in self._watched:
                continue
            if member.id not in self.peers:
                return f"Lost island {member.name}."
            status = self.peers[member.id][1]
            # If this island is stuck too, the cause may be one that all share, and pass.
            if status.trouble and not self.own.trouble:
                return f"Island {member.name} {status.trouble}."
            if status.turn > turn and not (status.epoch == plan.epoch and status.phase in _IN_EPOCH):
                return f"Island {member.name} left the epoch."
            phases.add(status.phase if status.turn > turn else Phase.READY)
        if Phase.READY not in phases:
            self.set(plan=None)
        return "The epoch is over." if plan.hub == self.member.id and phases == {Phase.DONE} else None


def _standing(status: Status) -> tuple[int, str]:
    """Histories begin with their epoch's number, so of two at one step the later wins."""
    return status.step + (status.phase is Phase.FINISHED), status.history
