"""This island among the others: `Membership` and `Liveness`, run on real connections and a real clock."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

import torch
from msgspec.structs import replace

from atoll.core.errors import PeerLost, Stopped, describe_failure
from atoll.net import messages as m
from atoll.net.collectives.connect import make_link
from atoll.net.collectives.group_link import GroupLink
from atoll.net.collectives.link import Link, SoloLink
from atoll.net.collectives.pipes import serve_pipe
from atoll.net.files.stream import StreamReceiver
from atoll.net.membership.connections import PeerConnections
from atoll.net.membership.join_service import JoinService
from atoll.net.membership.liveness import Liveness, ProgressBeat
from atoll.net.membership.state_machine import Arrange, Membership
from atoll.net.membership.telemetry_sender import TelemetrySender
from atoll.net.messages import Phase
from atoll.net.transport.channel import Channel
from atoll.net.transport.listener import OnEvent
from atoll.net.waiting import Check, result, start

GATHER_S = 1.0
"""How long the others are given to find an island that has just started or woken, before it may train alone."""
_FROZEN_S = 1.2
Trouble = Literal["failed", "stuck", "frozen", "silent", "closed"]


class Fleet:
    """One thread trains and calls the public methods. Heartbeats and decisions go on beside it."""

    def __init__(
        self, member: m.Member, mesh: PeerConnections, desk: JoinService, needs: int, timeout_s: float, report: OnEvent
    ) -> None:
        self.member = member
        self.mesh = mesh
        self.telemetry_sender = TelemetrySender(mesh)
        self.on_follower: Callable[[Channel, str], None] = self.turn_away
        self.on_stuck: Callable[[str], None] = lambda _: None
        """Called when the others have gone on without this island, and it still does not move."""
        self.on_sound: Callable[[Channel, m.BandwidthRequest], None] = lambda connection, _: connection.close()
        self.on_trouble: Callable[[Trouble, m.Member, str, int, str], None] = lambda *_: None
        """It is given what befell whom, that island's last epoch and step, and a clause that tells of it."""
        self.is_aside = False
        """Whether this island stays behind on purpose."""
        self.over = False
        """Whether an island has finished the run and gone."""
        mesh.failure_timeout_s = timeout_s
        self._desk = desk
        self._on_event = report
        self._changed = threading.Condition()
        self._state = Membership(member, needs, stale_s=timeout_s)
        self._liveness = Liveness(timeout_s)
        self._pulse = ProgressBeat(timeout_s, time.monotonic())
        self._beat_s = min(0.25, timeout_s / 10)
        self._trainer = threading.get_ident()
        self._sent = self._state.own
        self._link: GroupLink | None = None
        self._names: dict[str, str] = {}
        self._closed = threading.Event()

    def open(self, run: str, gather: bool) -> Self:
        """With `gather`, the run may be going on elsewhere."""
        self._state.hold_until = time.monotonic() + GATHER_S * gather
        self.mesh.open(self.member, run, self)
        threading.Thread(target=self._keep_time, name="atoll-heartbeat", daemon=True).start()
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        orderly = isinstance(error, Stopped | KeyboardInterrupt)
        with self._deciding() as state:
            if state.own.phase is not Phase.FINISHED:
                state.set(
                    phase=Phase.GONE, trouble=f"failed: {describe_failure(error)}" if error and not orderly else ""
                )
            else:
                state.set(trouble="has finished")  # Its goodbye, which also says that the run is over.
        self._closed.set()
        with self._changed:
            # They hang up once they have read that. Closing on unread data would reset the connection, and lose it.
            self._changed.wait_for(lambda: not self._names, timeout=1.0)
        self.mesh.close()

    def arrange_with(self, arrange: Arrange) -> None:
        """For the epochs that this island proposes."""
        self._state.arrange = arrange

    def dispatch(self) -> None:
        """Send what has been posted with the courier. From one thread."""
        self.telemetry_sender.send(list(self._names))

    def pulse(self, warming_up: bool = False) -> None:
        """Say that the training moves, or waits for a good reason."""
        self._pulse.beat(time.monotonic(), warming_up)

    def rest(self, step: int, history: str, lagging: bool = False) -> None:
        with self._deciding() as state:
            if not state.plan:
                state.rest(step, history, lagging)

    def reached(self, step: int, history: str) -> None:
        """Within an epoch."""
        with self._deciding() as state:
            state.set(step=step, history=history, needs=0 if history == state.own.epoch else state.own.needs)

    def wait_for_nobody(self) -> None:
        """Let this island start an epoch alone."""
        with self._deciding() as state:
            state.set(needs=min(state.own.needs, 1))

    def wait(self, timeout_s: float) -> None:
        """Until an epoch begins, or any news comes."""
        with self._changed:
            if not self._state.plan:
                self._changed.wait(timeout_s)
        self.pulse()

    @property
    def plan(self) -> m.Proposal | None:
        return self._state.plan

    @property
    def donor(self) -> m.Member | None:
        with self._changed:
            return self._state.peers[peer][0] if (peer := self._state.donor) else None

    @property
    def wants_pause(self) -> bool:
        with self._changed:
            return self._state.wants_pause

    @property
    def statuses(self) -> dict[str, m.Status]:
        """Of the peers that are alive and well."""
        with self._changed:
            return {peer: status for peer, (_, status) in self._state.peers.items() if not status.trouble}

    @property
    def peers(self) -> list[m.Member]:
        with self._changed:
            return [member for member, _ in self._state.peers.values()]

    @property
    def has_company_elsewhere(self) -> bool:
        with self._changed:
            return any(member.machine != self.member.machine for member, _ in self._state.peers.values())

    def check(self) -> None:
        """Raises `PeerLost` if the epoch cannot go on."""
        self.pulse()
        if self._state.broken:
            raise PeerLost(self._state.broken)

    def break_epoch(self, reason: str) -> None:
        """From any thread: every wait for the epoch's other members raises `PeerLost`."""
        with self._deciding() as state:
            if state.plan:
                state.broken = state.broken or reason

    def connect(self, device: torch.device) -> Link:
        """The link of `plan`. `end_epoch` must follow, even if this raises `PeerLost`."""
        plan = self._state.plan
        assert plan
        self._pulse.num_islands = len(plan.members)
        if len(plan.members) == 1:
            return SoloLink()
        link = make_link(plan, self.member, self.mesh, device, self.check, self.pulse)
        with self._deciding():
            self._link = link
        return link

    def follow(self, donor: m.Member, check: Check) -> StreamReceiver:
        """Ask for an island's state. Raises `OSError`."""

        def still_there() -> None:
            check()
            if donor.id not in self.statuses:
                raise ConnectionError("the island has gone, or is stuck")

        connection = result(start(lambda: self.mesh.connect(donor.id, m.FollowRequest(self.member.id))), still_there)
        return StreamReceiver(connection, still_there)

    def wind_down(self) -> None:
        """After the epoch's last exchange, wait until all have had it. gloo counts a send as done in a buffer."""
        with self._deciding() as state:
            state.set(phase=Phase.DONE)
        with self._changed:
            while not self._changed.wait_for(lambda: state.broken, self._beat_s):
                self.pulse()

    def end_epoch(self, step: int, history: str, staying: bool) -> None:
        """When this returns, nothing writes to the tensors of failed collectives any more."""
        with self._deciding() as state:
            link = self._link
            self._link = None
            state.leave_epoch()
            state.rest(step, history, lagging=not staying)
        if link:
            link.close()

    def finish(self, step: int, history: str) -> None:
        with self._deciding() as state:
            state.leave_epoch()
            state.set(phase=Phase.FINISHED, step=step, history=history)

    # What follows runs on other threads.

    def met(self, member: m.Member, host: str) -> None:
        with self._changed:
            known = member.id in self._names
            self._names[member.id] = member.name
            self._liveness.hear(member.id, time.monotonic())
            self.mesh.tell(self._state.own, [member.id])
        if not known:
            self._report("joined", f"Island {member.name} connected from {host}.", island=member.name, address=host)

    def heard(self, member: m.Member, status: m.Status) -> None:
        with self._deciding() as state:
            if member.id not in self._names:
                return
            before = state.peers.get(member.id, (member, m.Status()))[1]
            self._liveness.hear(member.id, time.monotonic())
            if status.phase is Phase.FINISHED and status.trouble:
                self.over = True
                self._part(member.id, None)
            elif status.phase is Phase.GONE:
                kind = "lost" if status.trouble else "left"
                if status.trouble:
                    self._witness("failed", member.id, status.trouble)
                self._part(member.id, kind, f"Island {member.name} {status.trouble or 'left'}.")
            else:
                state.hear(member, status)
                if status.trouble and not before.trouble:
                    self._witness("stuck", member.id, status.trouble)
                    self._report("stuck", f"Island {member.name} {status.trouble}.", island=member.name)

    def read(self, member: m.Member, bulletin: m.TelemetryMessage, unread_s: float) -> None:
        self.telemetry_sender.receive(member.id, bulletin, unread_s, self._short_sighted())

    def parted(self, member: m.Member, why: str) -> None:
        with self._deciding():
            self._witness("closed", member.id, f"vanished without a word: {why}")
            self._part(member.id, "lost", f"Lost island {member.name}: {why}.")

    def serve(self, connection: Channel, purpose: m.IslandMessage) -> None:
        match purpose:
            case m.PipeRequest():
                serve_pipe(connection, purpose, self.member, self.mesh)
            case m.FollowRequest():
                self.on_follower(connection, purpose.sender)
            case m.BandwidthRequest():
                self.on_sound(connection, purpose)
            case _:
                self._desk.serve(connection, purpose, self._names_in_use, self.mesh.live_addresses)

    @staticmethod
    def turn_away(connection: Channel, _follower: str) -> None:
        connection.close()

    def _report(self, kind: str, message: str, **details: object) -> None:
        with suppress(OSError):  # A full disk must not stop the heartbeats. The training thread will meet it too.
            self._on_event(kind, message, **details)

    def _witness(self, what: Trouble, peer: str, text: str) -> None:
        """Only of those that have taken part, and still would. One that has been left behind accuses nobody."""
        member, status = self._state.peers.get(peer, (self.member, m.Status()))
        own = self._state.own
        is_over = status.phase is Phase.FINISHED or self._closed.is_set()
        if status.epoch and (status.epoch <= own.epoch or self.is_aside) and not is_over:
            # The step that it has told of may be a heartbeat old.
            in_step = what == "closed" and (status.epoch, status.phase) == (own.epoch, Phase.TRAINING)
            step = max(status.step, own.step * in_step)
            self.on_trouble(what, member, status.epoch, step, text)

    def _short_sighted(self) -> list[str]:
        """If this island is the hub: the members that are not in touch with all the others."""
        with self._changed:
            if not (plan := self.plan) or plan.hub != self.member.id:
                return []
            return [peer for peer, (_, status) in self._state.peers.items() if status.reach < len(self._state.peers)]

    def _names_in_use(self) -> set[str]:
        with self._changed:
            return {self.member.name, *self._names.values()}

    def _part(self, peer: str, kind: str | None, message: str = "") -> None:
        name = self._names.pop(peer, None)
        self._state.lose(peer)
        self._liveness.forget(peer)
        self.telemetry_sender.forget(peer)
        self.mesh.drop(peer)
        if name and kind and not self._closed.is_set():
            self._report(kind, message, island=name, step=self._state.own.step)

    @contextmanager
    def _deciding(self) -> Iterator[Membership]:
        """Change the state in this block. What follows from that is then done and sent."""
        with self._changed:
            yield (state := self._state)
            state.advance(time.monotonic())
            if state.broken and self._link:
                self._link.fail(state.broken)
            # A new step alone can wait for the next heartbeat.
            if replace(state.own, serial=self._sent.serial, step=self._sent.step) != self._sent:
                self._send()
            self._changed.notify_all()

    def _send(self) -> None:
        self._sent = self._state.own
        self.mesh.tell(self._sent)

    def _keep_time(self) -> None:
        while not self._closed.is_set():
            self.mesh.redial()
            self.mesh.cut_stalled_connections(self._liveness.timeout_s)
            with self._deciding() as state:
                if self._closed.is_set() or state.own.phase is Phase.GONE:
                    return
                self._look(state, time.monotonic())
                self._send()
            self._sleep()

    def _sleep(self) -> None:
        start = time.monotonic()
        cpu_s = time.process_time()
        own = self._state.own
        self._closed.wait(self._beat_s)
        # A long call that holds the GIL would also delay this thread, but it would use a core.
        gap_s = time.monotonic() - start - self._beat_s
        epoch = own.epoch or self._state.own.epoch  # The first may have begun during this sleep.
        if gap_s > _FROZEN_S and time.process_time() - cpu_s < gap_s / 2 and epoch:
            text = f"was frozen for {gap_s:.1f} s: none of its threads ran"
            self.on_trouble("frozen", self.member, epoch, max(own.step, self._state.own.step), text)

    def _look(self, state: Membership, now: float) -> None:
        if self._liveness.overslept(now):
            self._pulse.last = now
            if self._names:
                state.hold_until = now + GATHER_S
        for peer, silent_s in self._liveness.silent(now, self.mesh.quiet_s).items():
            cause = f"silent for {silent_s:.1f} s, so it is frozen or cut off"
            self._witness("silent", peer, f"was {cause}")
            self._part(peer, "lost", f"Lost island {self._names[peer]}: {cause}.")
        if not state.plan:
            self._pulse.last = now  # Outside an epoch, nobody waits for this island.
        stuck_s = self._pulse.stuck_s(now)
        if not stuck_s and state.own.phase is not Phase.FINISHED:
            state.set(trouble="")
        elif stuck_s and not state.own.trouble:
            state.set(trouble=f"has made no progress for {stuck_s:.0f} s, in {self._whereabouts()}")
            self.on_trouble("stuck", self.member, state.own.epoch, state.own.step, state.own.trouble)
            self._report("stuck", f"This island {state.own.trouble}.", island=self.member.name)
        elif stuck_s and state.broken:
            self.on_stuck(state.own.trouble)

    def _whereabouts(self) -> str:
        frames = traceback.extract_stack(sys._current_frames()[self._trainer], limit=3)
        return ", called from ".join(f"{f.name} ({Path(f.filename).name}:{f.lineno})" for f in reversed(frames))
