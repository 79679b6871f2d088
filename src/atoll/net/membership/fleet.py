"""Runs the membership protocol and the failure detector on real connections and a real clock."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

import torch
from msgspec.structs import replace

from atoll.core.errors import PeerLost, ProcessLost, Stopped, describe_failure
from atoll.net import messages as m
from atoll.net.collectives.connect import NcclFailed, make_link
from atoll.net.collectives.group_link import GroupLink
from atoll.net.collectives.link import Link, SoloLink
from atoll.net.collectives.nccl import ABORT_S
from atoll.net.collectives.pipes import serve_pipe
from atoll.net.files.stream import StreamReceiver
from atoll.net.membership.connections import PeerConnections
from atoll.net.membership.join_service import JoinService
from atoll.net.membership.liveness import Liveness, ProgressWatchdog
from atoll.net.membership.state_machine import Arrange, Membership
from atoll.net.membership.telemetry_sender import TelemetrySender
from atoll.net.messages import Phase
from atoll.net.relay.outage import RelayOutage
from atoll.net.transport.channel import Channel
from atoll.net.transport.listener import OnEvent
from atoll.net.waiting import Check, result, start

GATHER_S = 1.0
"""How long the others are given to find an island that has just started or woken, before it may train alone."""
_FROZEN_S = 1.2
_MAX_NCCL_FAILURES = 2
"""In a row. A single one may come from a member that died while connecting."""
Trouble = Literal["failed", "stuck", "frozen", "silent", "closed"]


class Fleet:
    """This island's handle on the others: who is there, when a generation begins, and the link for its collectives.

    The training thread calls the public methods. Heartbeats and peers' messages are handled on other threads.
    """

    def __init__(
        self,
        member: m.Member,
        connections: PeerConnections,
        join_service: JoinService,
        min_islands: int,
        timeout_s: float,
        on_event: OnEvent,
    ) -> None:
        self.member = member
        self.connections = connections
        self.telemetry_sender = TelemetrySender(connections)
        self.on_follower: Callable[[Channel, str], None] = self.refuse_follower
        self.on_stuck: Callable[[str], None] = lambda _: None
        """Called when the others have gone on without this island and it still does not move, or its GPU hangs."""
        self.on_bandwidth_request: Callable[[Channel, m.BandwidthRequest], None] = _refuse_bandwidth_test
        self.on_trouble: Callable[[Trouble, m.Member, str, int, str], None] = lambda *_: None
        """Called with the kind of trouble, the island, its last generation and step, and a description."""
        self.is_quarantined = False
        """Whether this island stays out of training on purpose."""
        self.run_is_over = False
        """Whether an island has finished the run and gone."""
        connections.failure_timeout_s = timeout_s
        self._join_service = join_service
        self._on_event = on_event
        self._changed = threading.Condition()
        self._membership = Membership(member, min_islands, stale_s=timeout_s)
        self._liveness = Liveness(timeout_s)
        self._relay_outage = RelayOutage()
        self._relayed_peers: set[str] = set()
        self._watchdog = ProgressWatchdog(timeout_s, time.monotonic())
        self._heartbeat_s = min(0.25, timeout_s / 10)
        self._training_thread = threading.get_ident()
        self._sent_status = self._membership.own
        self._links: list[GroupLink] = []
        self._num_nccl_failures = 0
        self._peer_names: dict[str, str] = {}
        self._closed = threading.Event()

    def open(self, run: str, gather: bool) -> Self:
        """With `gather`, the run may be going on elsewhere, so its islands get time to find this one."""
        self._membership.hold_until = time.monotonic() + (GATHER_S if gather else 0.0)
        self.connections.open(self.member, run, self)
        threading.Thread(target=self._run_heartbeats, name="atoll-heartbeat", daemon=True).start()
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        is_orderly = isinstance(error, Stopped | KeyboardInterrupt)
        with self._updating() as membership:
            if membership.own.phase is Phase.FINISHED:
                membership.set(trouble="has finished")  # Its goodbye, which also says that the run is over.
            else:
                trouble = f"failed: {describe_failure(error)}" if error and not is_orderly else ""
                membership.set(phase=Phase.GONE, trouble=trouble)
        self._closed.set()
        with self._changed:
            # They hang up once they have read that. Closing on unread data would reset the connection, and lose it.
            self._changed.wait_for(lambda: not self._peer_names, timeout=1.0)
        self.connections.close()
        self._drop_callbacks()

    def _drop_callbacks(self) -> None:
        """They refer to the training state, whose memory the export needs while this object still exists."""
        self.on_bandwidth_request = _refuse_bandwidth_test
        self.on_trouble = lambda *_: None
        self.telemetry_sender.on_lines = lambda _: None
        self.arrange_with(lambda members: (members, []))

    def arrange_with(self, arrange: Arrange) -> None:
        """Set the ring order and the detours of the generations that this island proposes."""
        self._membership.arrange = arrange

    def flush_telemetry(self) -> None:
        """Send the telemetry that is queued. Only one thread may call it."""
        self.telemetry_sender.send(list(self._peer_names))

    def pulse(self, warming_up: bool = False) -> None:
        """Tell the watchdog that training makes progress, or waits for a good reason."""
        self._watchdog.beat(time.monotonic(), warming_up)

    def announce_state(self, step: int, history: str, lagging: bool = False) -> None:
        """Between generations, say what state this island has. It joins none while it is `lagging`."""
        with self._updating() as membership:
            if not membership.proposal:
                membership.announce_state(step, history, lagging)

    def announce_progress(self, step: int, history: str) -> None:
        """Within a generation, say how far this island has come."""
        with self._updating() as membership:
            membership.set(
                step=step,
                history=history,
                min_islands=0 if history == membership.own.generation else membership.own.min_islands,
            )

    def allow_training_alone(self) -> None:
        """Stop waiting for other islands before the first step."""
        with self._updating() as membership:
            membership.set(min_islands=min(membership.own.min_islands, 1))

    def wait(self, timeout_s: float) -> None:
        """Block until a generation begins, or any status arrives."""
        with self._changed:
            if not self._membership.proposal:
                self._changed.wait(timeout_s)
        self.pulse()

    @property
    def proposal(self) -> m.Proposal | None:
        """The current generation, if this island is in one."""
        return self._membership.proposal

    @property
    def donor(self) -> m.Member | None:
        with self._changed:
            peer = self._membership.donor
            return self._membership.peers[peer][0] if peer else None

    @property
    def wants_pause(self) -> bool:
        with self._changed:
            return self._membership.wants_pause

    @property
    def statuses(self) -> dict[str, m.Status]:
        """The status of each healthy peer, by id."""
        with self._changed:
            return {peer: status for peer, (_, status) in self._membership.peers.items() if not status.trouble}

    @property
    def peers(self) -> list[m.Member]:
        with self._changed:
            return [member for member, _ in self._membership.peers.values()]

    @property
    def has_remote_peers(self) -> bool:
        with self._changed:
            return any(member.machine != self.member.machine for member, _ in self._membership.peers.values())

    def check(self) -> None:
        """Raises `PeerLost` if the generation cannot go on."""
        self.pulse()
        if self._membership.failure:
            raise PeerLost(self._membership.failure)

    def abort_generation(self, reason: str) -> None:
        """From any thread: every wait for the generation's other members raises `PeerLost`."""
        with self._updating() as membership:
            if membership.proposal:
                membership.failure = membership.failure or reason

    def connect(self, device: torch.device) -> Link:
        """The current generation's link. `end_generation` must follow, even if this raises `PeerLost`.

        `device` holds this island's gradients.
        """
        proposal = self._membership.proposal
        assert proposal
        self._watchdog.num_islands = len(proposal.members)
        if len(proposal.members) == 1:
            return SoloLink()
        allows_nccl = self._num_nccl_failures < _MAX_NCCL_FAILURES
        try:
            link = make_link(proposal, self.member, self.connections, device, allows_nccl, self.check, self.pulse)
        except NcclFailed:
            self._num_nccl_failures += 1
            if self._num_nccl_failures == _MAX_NCCL_FAILURES:
                self._report("warning", "NCCL does not work here, so the islands use gloo, which is slower.")
            raise
        if allows_nccl:
            self._num_nccl_failures = 0
        with self._updating():
            self._links.append(link)
        return link

    def connect_subgroup(self, ranks: Sequence[int], device: torch.device) -> Link:
        """After `connect`: a link among these members, of which this island is one. It ends with the generation."""
        proposal = self._membership.proposal
        assert proposal
        if len(ranks) == 1:
            return SoloLink()
        allows_nccl = self._num_nccl_failures < _MAX_NCCL_FAILURES
        link = make_link(proposal, self.member, self.connections, device, allows_nccl, self.check, self.pulse, ranks)
        with self._updating():
            self._links.append(link)
        return link

    def request_state(self, donor: m.Member, check: Check) -> StreamReceiver:
        """Ask for an island's state. Raises `OSError`."""

        def check_donor() -> None:
            check()
            if donor.id not in self.statuses:
                raise ConnectionError("the island has gone, or is stuck")

        connecting = start(lambda: self.connections.connect(donor.id, m.FollowRequest(self.member.id)))
        connection = result(connecting, check_donor)
        return StreamReceiver(connection, check_donor)

    def dial_files(self, peer: str) -> Channel:
        """A new connection to the `FileServer` of the island with this id. Raises `OSError`."""
        return self.connections.connect(peer, m.OpenFiles())

    def wind_down(self) -> None:
        """Wait until all members have completed the last exchange. To gloo, a send is done once it is buffered."""
        with self._updating() as membership:
            membership.set(phase=Phase.DONE)
        with self._changed:
            while not self._changed.wait_for(lambda: membership.failure, self._heartbeat_s):
                self.pulse()

    def end_generation(self, step: int, history: str, staying: bool) -> None:
        """When this returns, nothing writes to the tensors of failed collectives any more."""
        with self._updating() as membership:
            links = self._links
            self._links = []
            membership.leave_generation()
            membership.announce_state(step, history, lagging=not staying)
        for link in links:
            link.close()
        if not all(link.frees_device_within(ABORT_S) for link in links):
            # Only the end of this process will free the GPU.
            problem = "is stuck in NCCL, which does not abort its collectives"
            self.on_stuck(problem)
            raise ProcessLost(f"This island {problem}")

    def finish(self, step: int, history: str) -> None:
        with self._updating() as membership:
            membership.leave_generation()
            membership.set(phase=Phase.FINISHED, step=step, history=history)

    # The methods below run on other threads.

    def on_connect(self, member: m.Member, host: str) -> None:
        with self._changed:
            is_known = member.id in self._peer_names
            self._peer_names[member.id] = member.name
            if self.connections.is_relayed(member.id):
                self._relayed_peers.add(member.id)
            else:
                self._relayed_peers.discard(member.id)
            self._liveness.hear(member.id, time.monotonic())
            self.connections.broadcast(self._membership.own, [member.id])
        if not is_known:
            self._report("joined", f"Island {member.name} connected from {host}.", island=member.name, address=host)

    def on_status(self, member: m.Member, status: m.Status) -> None:
        with self._updating() as membership:
            if member.id not in self._peer_names:
                return
            _, before = membership.peers.get(member.id, (member, m.Status()))
            self._liveness.hear(member.id, time.monotonic())
            self._relay_outage.regain(member.id)
            if status.phase is Phase.FINISHED and status.trouble:
                self.run_is_over = True
                self._remove_peer(member.id, None)
            elif status.phase is Phase.GONE:
                kind = "lost" if status.trouble else "left"
                if status.trouble:
                    self._report_trouble("failed", member.id, status.trouble)
                self._remove_peer(member.id, kind, f"Island {member.name} {status.trouble or 'left'}.")
            else:
                membership.update_peer(member, status)
                if status.trouble and not before.trouble:
                    self._report_trouble("stuck", member.id, status.trouble)
                    self._report("stuck", f"Island {member.name} {status.trouble}.", island=member.name)

    def on_telemetry(self, member: m.Member, message: m.TelemetryMessage, unread_s: float) -> None:
        self.telemetry_sender.receive(member.id, message, unread_s, self._partly_connected_peers())

    def on_disconnect(self, member: m.Member, reason: str) -> None:
        with self._updating():
            self._report_trouble("closed", member.id, f"vanished without a word: {reason}")
            self._lose_peer(member.id, f"Lost island {member.name}: {reason}.")

    def serve(self, connection: Channel, request: m.IslandMessage) -> None:
        match request:
            case m.PipeRequest():
                serve_pipe(connection, request, self.member, self.connections)
            case m.FollowRequest():
                self.on_follower(connection, request.sender)
            case m.BandwidthRequest():
                self.on_bandwidth_request(connection, request)
            case _:
                own_addresses = self.connections.own_addresses if connection.is_relayed else []
                addresses = own_addresses + self.connections.live_addresses
                self._join_service.serve(connection, request, self._names_in_use, addresses)

    @staticmethod
    def refuse_follower(connection: Channel, _follower: str) -> None:
        connection.close()

    def _report(self, kind: str, message: str, **details: object) -> None:
        with suppress(OSError):  # A full disk must not stop the heartbeats. The training thread will meet it too.
            self._on_event(kind, message, **details)

    def _report_trouble(self, what: Trouble, peer: str, text: str) -> None:
        """Only about peers that have trained, and still would. An island that was left behind reports nobody."""
        member, status = self._membership.peers.get(peer, (self.member, m.Status()))
        own = self._membership.own
        is_over = status.phase is Phase.FINISHED or self._closed.is_set()
        if status.generation and (status.generation <= own.generation or self.is_quarantined) and not is_over:
            step = status.step
            if what == "closed" and status.generation == own.generation and status.phase is Phase.TRAINING:
                step = max(step, own.step)  # The step in its status may be a heartbeat old.
            if what in ("closed", "silent") and peer in self._relayed_peers:
                text += ". It was connected through the relay, which may be what failed"
            self.on_trouble(what, member, status.generation, step, text)

    def _partly_connected_peers(self) -> list[str]:
        """If this island is the hub: the members that are not connected to all the others."""
        with self._changed:
            proposal = self._membership.proposal
            if not proposal or proposal.hub != self.member.id:
                return []
            return [
                peer
                for peer, (_, status) in self._membership.peers.items()
                if status.num_peers < len(self._membership.peers)
            ]

    def _names_in_use(self) -> set[str]:
        with self._changed:
            return {self.member.name, *self._peer_names.values()}

    def _lose_peer(self, peer: str, message: str) -> None:
        """It has gone without a word, so the cause may be the relay."""
        if peer in self._relayed_peers:
            self._relay_outage.lose(peer, time.monotonic())
        self._remove_peer(peer, "lost", message)

    def _remove_peer(self, peer: str, kind: str | None, message: str = "") -> None:
        self._relayed_peers.discard(peer)
        name = self._peer_names.pop(peer, None)
        self._membership.remove_peer(peer)
        self._liveness.forget(peer)
        self.telemetry_sender.forget(peer)
        self.connections.drop(peer)
        if name and kind and not self._closed.is_set():
            self._report(kind, message, island=name, step=self._membership.own.step)

    @contextmanager
    def _updating(self) -> Iterator[Membership]:
        """Change the membership in this block, under the lock. Its consequences are then applied and sent."""
        with self._changed:
            membership = self._membership
            yield membership
            now = time.monotonic()
            membership.awaits_relay = self._relay_outage.should_wait(self.connections.relay_contact, now)
            membership.advance(now)
            if membership.failure:
                for link in self._links:
                    link.fail(membership.failure)
            # A new step alone can wait for the next heartbeat.
            sent = self._sent_status
            if replace(membership.own, serial=sent.serial, step=sent.step) != sent:
                self._send_status()
            self._changed.notify_all()

    def _send_status(self) -> None:
        self._sent_status = self._membership.own
        self.connections.broadcast(self._sent_status)

    def _run_heartbeats(self) -> None:
        while not self._closed.is_set():
            self.connections.redial()
            self.connections.cut_stalled_connections(self._liveness.timeout_s)
            with self._updating() as membership:
                if self._closed.is_set() or membership.own.phase is Phase.GONE:
                    return
                self._check_liveness(membership, time.monotonic())
                self._send_status()
            self._sleep()

    def _sleep(self) -> None:
        started = time.monotonic()
        cpu_started = time.process_time()
        own = self._membership.own
        self._closed.wait(self._heartbeat_s)
        # A long call that holds the GIL would also delay this thread, but it would use a core.
        gap_s = time.monotonic() - started - self._heartbeat_s
        generation = own.generation or self._membership.own.generation  # The first may have begun during this sleep.
        if gap_s > _FROZEN_S and time.process_time() - cpu_started < gap_s / 2 and generation:
            text = f"was frozen for {gap_s:.1f} s: none of its threads ran"
            self.on_trouble("frozen", self.member, generation, max(own.step, self._membership.own.step), text)

    def _check_liveness(self, membership: Membership, now: float) -> None:
        if self._liveness.overslept(now):
            self._watchdog.last_progress = now
            if self._peer_names:
                membership.hold_until = now + GATHER_S
        for peer, silent_s in self._liveness.silent(now, self.connections.quiet_s).items():
            cause = f"silent for {silent_s:.1f} s, so it is frozen or cut off"
            self._report_trouble("silent", peer, f"was {cause}")
            self._lose_peer(peer, f"Lost island {self._peer_names[peer]}: {cause}.")
        if not membership.proposal:
            self._watchdog.last_progress = now  # Outside a generation, nobody waits for this island.
        stuck_s = self._watchdog.stuck_s(now)
        if not stuck_s and membership.own.phase is not Phase.FINISHED:
            membership.set(trouble="")
        elif stuck_s and not membership.own.trouble:
            membership.set(trouble=f"has made no progress for {stuck_s:.0f} s, in {self._training_stack()}")
            self.on_trouble(
                "stuck", self.member, membership.own.generation, membership.own.step, membership.own.trouble
            )
            self._report("stuck", f"This island {membership.own.trouble}.", island=self.member.name)
        elif stuck_s and membership.failure:
            self.on_stuck(membership.own.trouble)

    def _training_stack(self) -> str:
        frames = traceback.extract_stack(sys._current_frames()[self._training_thread], limit=3)
        places = [f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})" for frame in reversed(frames)]
        return ", called from ".join(places)


def _refuse_bandwidth_test(connection: Channel, _request: m.BandwidthRequest) -> None:
    connection.close()
